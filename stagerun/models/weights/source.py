"""Where a model comes from: its config, tokenizer and safetensors files, in a folder, a bucket or the hub."""

import hashlib
import json
import sys
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoTokenizer

from stagerun.common.errors import JobError
from stagerun.data.chat.defaults import renders_as_trained, with_defaults, without_defaults
from stagerun.data.images.processor import Processor
from stagerun.models import classifier, wrappers
from stagerun.models.classifier import Classifier
from stagerun.models.embedding.embedder import Embedder
from stagerun.models.embedding.folder import MODULES
from stagerun.models.families.base import family_of
from stagerun.models.quantization.formats import as_plain
from stagerun.models.quantization.settings import MODELOPT_FILE, Quantization, quantization_of
from stagerun.models.weights import configs
from stagerun.models.weights.export.training import Training
from stagerun.models.weights.files import StoredTensor, WeightFiles, reading, tensors_in
from stagerun.models.weights.mistral_regex import fix_mistral_regex
from stagerun.models.weights.processor import FILES as PROCESSOR_FILES
from stagerun.models.weights.processor import open_processor
from stagerun.spec.model_format import format_of
from stagerun.spec.origin import ADAPTER_CONFIG, holds_adapter
from stagerun.storage.digests import sampled_digest, short_hash
from stagerun.storage.hub import Commits, Repo

ADAPTER_WEIGHTS = "adapter_model.safetensors"
_ADAPTER_FILES = ("adapter_config.json", ADAPTER_WEIGHTS)


class ModelSource:
    def __init__(
        self,
        name: str,
        chat_template: str | None = None,
        remote_code: bool = False,
        revision: str | None = None,
        commits: Commits | None = None,
        base: str | None = None,
    ) -> None:
        """`base` takes the place of the model that an adapter names."""
        commits = commits or Commits()
        self.name, self.repo = name, commits.open(name, revision)
        if revision and not self.repo.commit:
            raise JobError(f"{name} is a folder, so it has no revisions. Remove model.revision.")
        self.given_repo = self.repo
        """The repository that the job names: the adapter's if there is one, and otherwise `repo`."""
        self.adapter: str | None = None
        """The folder or hub name that was given, if that holds an adapter. `name` is then its base."""
        self.adapter_config: dict[str, Any] = {}
        self.chat_template = chat_template
        self._remote_code = remote_code
        with reading("the config", self.repo):
            if holds_adapter(name, self.repo.has):
                self.adapter_config = json.loads(self.repo.get(ADAPTER_CONFIG).read_bytes())
                self.adapter, self.name = name, base or self.adapter_config["base_model_name_or_path"]
                if not self.name or (Path(self.name).is_absolute() and not Path(self.name).is_dir()):
                    raise JobError(
                        f"{name} is an adapter of {self.name}, which is not here. Name its base as "
                        "base_model_name_or_path in its adapter_config.json."
                    )
                self.repo = commits.open(self.name, None if base else self.adapter_config.get("revision"))
        self.config = configs.read_config(self.repo, remote_code)
        self.files = WeightFiles(self.repo)
        self.format = format_of(name, revision, lambda of, _, file: self._repo_of(of).find(file))
        """How it was prompted when it was tuned, if that is recorded."""
        self.exported_format = self.format
        """The prompt format that an export records. Training sets it."""
        self.classifier = Classifier.in_config(self.config)
        """Its labels and pooling, if it has a classifier's head."""
        if self.adapter:
            self.classifier = self._classifier_of_adapter() or self.classifier
        self.embedder: Embedder | None = None
        """For a job that embeds: how it makes its vectors."""
        self.config.architectures = None
        self.language_config = self.config
        self.given: dict[str, Any] = {}
        """Tensors that replace the stored ones. Indexing one with `[...]` reads it."""
        self.config_changes: dict[str, Any] = {}
        self.new_tokens: list[int] = []
        self.processor: Processor | None = None
        """Only for a job with images."""
        self.training: Training | None = None
        """For an export's model card: the run that it comes from."""
        self.input_prefix = ""
        """An embedding model's prompt, which goes before each row's text."""
        self.max_input_tokens: int | None = None
        """An embedding model's limit, special tokens included. Longer rows are truncated."""
        own_code = remote_code and "AutoModelForCausalLM" in getattr(self.config, "auto_map", {})
        if not (own_code or wrappers.language_class(self.config)) or self.config.is_encoder_decoder:
            raise JobError(
                f"{name} is a {self.config.model_type} model. Choose a decoder-only language model, or to "
                "embed, an encoder that docs/embeddings.md lists."
            )
        for config in (self.config.get_text_config(), self.config):
            vars(config).pop("quantization_config", None)

    def change_config(self, key: str, value: Any) -> None:
        """Call it before `become`, which copies the config."""
        self.config_changes[key] = value
        setattr(self.config.get_text_config(), key, value)
        if key in vars(self.config):
            setattr(self.config, key, value)

    def use_images(self, most_pixels: int | None) -> None:
        """From here on, models are built with their vision tower, and chats get the processor's template."""
        if self.processor:
            return
        repo = self.given_repo if any(map(self.given_repo.find, PROCESSOR_FILES)) else self.repo
        self.processor = open_processor(repo, self.config, self._remote_code, most_pixels)
        self.config.stagerun_images = self.language_config.stagerun_images = True
        if (template := self.processor.own.chat_template) and not self.chat_template:
            self.tokenizer.chat_template = (
                without_defaults(template, self.format) if self.format else template
            )

    def become(self, wanted: Classifier) -> None:
        self.classifier, self.config = wanted, wanted.configured(self.language_config)

    @cached_property
    def quantization(self) -> Quantization | None:
        """How its weights are stored. `config` is that of the plain model."""
        config = json.loads(self.repo.get("config.json").read_bytes())
        return quantization_of(self.name, config, self._modelopt_file)

    @property
    def embedding_repo(self) -> Repo:
        """Where sentence-transformers' files would be. An adapter without them follows its base."""
        return self.repo_with(MODULES)

    @property
    def is_encoder(self) -> bool:
        return configs.is_encoder(self.config)

    @property
    def has_towers(self) -> bool:
        """Whether an export needs stored tensors that no job holds."""
        return wrappers.is_wrapper(self.config) and not self.classifier

    def repo_with(self, file: str) -> Repo:
        """The adapter's repository if it has that file, and otherwise the model's."""
        return self.given_repo if self.given_repo.find(file) else self.repo

    def stored_tokenizer(self) -> Any:
        """The tokenizer as stored, without the job's new tokens or chat template."""
        repo = self.repo_with("tokenizer_config.json")
        with reading("the tokenizer", repo):
            # Where mistral-common is installed, the default is a class with no template, offsets or backend.
            tokenizer = AutoTokenizer.from_pretrained(
                repo.location(), trust_remote_code=self._remote_code, mistral_format=False, **repo.options
            )
        if len(tokenizer) <= len(tokenizer.all_special_ids):
            raise repo.lacks("tokenizer files", "Add them with tokenizer.save_pretrained.")
        return tokenizer

    @cached_property
    def tokenizer(self) -> Any:
        tokenizer = self.stored_tokenizer()
        fix_mistral_regex(tokenizer, json.loads(self.repo.get("config.json").read_bytes()))
        if self.format:
            tokenizer.chat_template = without_defaults(tokenizer.chat_template, self.format)
        tokenizer.chat_template = self.chat_template or tokenizer.chat_template
        return tokenizer

    @cached_property
    def exported_template(self) -> Any:
        """The chat template, with the system message and the arguments of training as its defaults."""
        template, recorded = self.tokenizer.chat_template, self.exported_format
        if not recorded or (changed := with_defaults(template, recorded)) == template:
            return template
        if renders_as_trained(self.tokenizer, recorded):
            return changed
        print(
            "Warning: the exported chat template cannot hold data.system and data.chat_template_kwargs. "
            "stagerun's jobs still take them. In other tools, send them with each request.",
            file=sys.stderr,
        )
        return template

    @cached_property
    def generation_config(self) -> Any:
        file = self.given_repo.find("generation_config.json") or self.repo.find("generation_config.json")
        with reading("the generation config", self.repo):
            return configs.read_generation_config(file, self.repo, self.config)

    @property
    def digest(self) -> str:
        """Tells this model from another without reading all its weights, or downloading any."""
        config = configs.stored_config(self.repo)
        folder = Path(self.name)
        weights = (
            sorted(map(sampled_digest, folder.glob("model*.safetensors")))
            if folder.is_dir()
            else self.repo.fingerprint or self.name
        )
        if self.adapter:
            config["adapter"] = [sampled_digest(self.given_repo.get(name)) for name in _ADAPTER_FILES]
        if self.embedder and self.embedder.identity:
            config["embedder"] = self.embedder.identity
        is_described_beside = self.adapter and self.given_repo.has("config.json")
        if self.classifier and (self.classifier.has_separate_outputs or is_described_beside):
            config["classifier"] = self.classifier.to_json()
        return hashlib.sha256(json.dumps([config, weights], sort_keys=True).encode()).hexdigest()

    @cached_property
    def tokens_digest(self) -> str:
        return short_hash(sorted(self.tokenizer.get_vocab().items()))

    def weights_digest(self, hash_files: Callable[[list[Path]], list[str]], download: bool = False) -> str:
        """Covers every byte, unlike `digest`. A commit or a fingerprint stands for remote files."""
        parts: list[Any] = [json.dumps(configs.stored_config(self.repo), sort_keys=True)]
        names = []
        if (pin := self.repo.commit or self.repo.fingerprint) and not download:
            parts.append(pin)
        else:
            parts.append(sorted((key, it.file) for key, it in self.files.tensors.items()))
            names = sorted({it.file for it in self.files.tensors.values()})
        files = [self.repo.get(name) for name in names]
        if self.adapter:
            files += [self.given_repo.get(name) for name in _ADAPTER_FILES]
        with reading("the weights", self.repo):
            return short_hash([*parts, hash_files(files)])

    @property
    def end_token(self) -> int:
        if self.tokenizer.eos_token_id is None:
            raise JobError(f"The tokenizer of {self.name} has no end token. Set eos_token in its config.")
        return self.tokenizer.eos_token_id

    @property
    def end_tokens(self) -> frozenset[int]:
        """Every token that ends a completion."""
        listed = self.generation_config.eos_token_id
        tokens = [*(listed if isinstance(listed, list) else [listed]), self.tokenizer.eos_token_id]
        return frozenset(token for token in tokens if token is not None and token >= 0)

    @property
    def max_positions(self) -> int | None:
        return configs.max_positions(self.config)

    @cached_property
    def tensors(self) -> dict[str, Any]:
        """By key. A quantized weight appears as one tensor, under the name that it would have if plain."""
        return family_of(self.config).restacked(as_plain(self.name, self.files.tensors, self.quantization))

    def adapter_tensors(self) -> dict[str, StoredTensor]:
        repo = self.given_repo
        if not repo.find(ADAPTER_WEIGHTS):
            raise repo.lacks(ADAPTER_WEIGHTS, "Save it again with peft's save_pretrained.")
        return tensors_in(repo, ADAPTER_WEIGHTS, "the adapter")

    def stored_dtype(self) -> torch.dtype:
        """What `from_pretrained` would choose."""
        for config in (self.config, self.config.get_text_config()):
            if config.dtype is not None and config.dtype.itemsize > 1:
                return config.dtype
        if self.quantization:
            return torch.bfloat16
        return next(tensor for key in self.tensors.values() if (tensor := key[...]).is_floating_point()).dtype

    @property
    def stored_size(self) -> int:
        """The bytes of a plain weight, by the config alone."""
        dtype = self.config.dtype or self.config.get_text_config().dtype
        return max(2, dtype.itemsize) if dtype else 2 if self.quantization else 4

    def _repo_of(self, name: str) -> Repo:
        return self.given_repo if name == (self.adapter or self.name) else self.repo

    def _modelopt_file(self) -> dict[str, Any]:
        with reading(MODELOPT_FILE, self.repo):
            return json.loads(file.read_bytes()) if (file := self.repo.find(MODELOPT_FILE)) else {}

    def _classifier_of_adapter(self) -> Classifier | None:
        repo = self.given_repo
        if found := repo.find(classifier.FILE):
            return Classifier.from_json(json.loads(found.read_bytes()))
        head = self.adapter_tensors().get(f"base_model.model.{classifier.HEAD}")
        if head is None:
            return None
        # peft stores no labels. Some trainers save the model's config beside the adapter.
        described = [self.classifier]
        if found := repo.find("config.json"):
            with reading("the config", repo):
                config = AutoConfig.from_pretrained(found.parent, trust_remote_code=self._remote_code)
            described.insert(0, Classifier.described_by(config))
        fitting = (it for it in described if it and len(it.labels) == head.shape[0])
        return next(fitting, None) or Classifier.unnamed(head.shape[0], self.config)
