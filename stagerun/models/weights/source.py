"""Where a model comes from: its config, tokenizer and safetensors files, in a folder, a bucket or the hub."""

import contextlib
import hashlib
import json
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from transformers import MODEL_FOR_MASKED_LM_MAPPING, AutoConfig, AutoTokenizer, GenerationConfig

from stagerun.common.errors import JobError
from stagerun.data.chat.defaults import renders_as_trained, with_defaults, without_defaults
from stagerun.models import classifier, wrappers
from stagerun.models.classifier import Classifier
from stagerun.models.embedding.embedder import Embedder
from stagerun.models.embedding.folder import MODULES
from stagerun.models.families.base import family_of
from stagerun.models.quantization.formats import as_plain
from stagerun.models.quantization.settings import MODELOPT_FILE, Quantization, quantization_of
from stagerun.models.weights.export.training import Training
from stagerun.models.weights.mistral_regex import fix_mistral_regex
from stagerun.spec.model_format import format_of
from stagerun.spec.origin import ADAPTER_CONFIG, holds_adapter
from stagerun.storage.digests import sampled_digest, short_hash
from stagerun.storage.hub import Commits, Repo, refusal

ADAPTER_WEIGHTS = "adapter_model.safetensors"
_ADAPTER_FILES = ("adapter_config.json", ADAPTER_WEIGHTS)
# transformers has these architectures. The code that comes with them is for its older releases.
_NATIVE_TYPES = {"kimi_k2": "deepseek_v3", "kimi_k25": "kimi_k25"}
VALUES_AT_ONCE = 2**24
"""Larger tensors are read in slices."""
_WEIGHTS, _INDEX = "model.safetensors", "model.safetensors.index.json"


@contextlib.contextmanager
def _reading(part: str, repo: Repo) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, SafetensorError) as error:
        what = f"{part} of {repo.name}"
        if why := refusal(error, repo.name):
            raise JobError(why) from None
        if "trust_remote_code" in str(error):
            raise JobError(
                f"Reading {what} would run its own code. To allow that, set model.remote_code=true."
            ) from None
        cause = str(error).strip().partition("\n")[0].rstrip()
        if part == "the tokenizer" and cause.endswith(":"):
            cause = "its files are missing, or need a package such as sentencepiece or tiktoken."
        raise JobError(f"Cannot read {what}: {cause} {repo.why_offline or ''}".rstrip()) from None


@dataclass(frozen=True)
class StoredTensor:
    """Downloads its file and reads its bytes only once it is indexed."""

    repo: Repo
    file: str
    key: str

    def __getitem__(self, index: Any) -> torch.Tensor:
        with _reading(self.file, self.repo), _open(self.repo, self.file) as tensors:
            shape = torch.Size(tensors.get_slice(self.key).get_shape())
            if shape.numel() <= 4 * VALUES_AT_ONCE:
                return tensors.get_tensor(self.key)[index]
        # safetensors' own memory is not aligned as torch's, and copying a large table would double it.
        return self.copied_to(torch.empty(shape, dtype=next(self.slices()).dtype))[index]

    def slices(self) -> Iterator[torch.Tensor]:
        """Along its first axis."""
        shape = self.shape
        count = max(1, VALUES_AT_ONCE // shape[1:].numel())
        for start in range(0, shape[0], count):
            # Only a mapped file can be read in part. Closing it gives its pages back.
            with (
                _reading(self.file, self.repo),
                safe_open(self.repo.get(self.file), framework="pt") as tensors,
            ):
                rows = tensors.get_slice(self.key)[start : min(shape[0], start + count)]
            yield rows

    def copied_to(self, room: torch.Tensor) -> torch.Tensor:
        start = 0
        for rows in self.slices():
            room[start : (start := start + len(rows))] = rows
        return room

    @property
    def is_16_bit(self) -> bool:
        with _reading(self.file, self.repo), _open(self.repo, self.file) as tensors:
            return tensors.get_slice(self.key).get_dtype() in ("BF16", "F16")

    @property
    def shape(self) -> torch.Size:
        with _reading(self.file, self.repo), _open(self.repo, self.file) as tensors:
            return torch.Size(tensors.get_slice(self.key).get_shape())


def _open(repo: Repo, file: str) -> Any:
    # A mapped file would count towards the rank's memory, and could change under a long run.
    return safe_open(repo.get(file), framework="pt", backend="pread")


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
        self._given_repo = self.repo
        """The adapter's, if there is one."""
        self.adapter: str | None = None
        """The folder or hub name that was given, if that holds an adapter. `name` is then its base."""
        self.adapter_config: dict[str, Any] = {}
        self.chat_template = chat_template
        self._remote_code = remote_code
        with _reading("the config", self.repo):
            if holds_adapter(name, self.repo.has):
                self.adapter_config = json.loads(self.repo.get(ADAPTER_CONFIG).read_bytes())
                self.adapter, self.name = name, base or self.adapter_config["base_model_name_or_path"]
                if not self.name or (Path(self.name).is_absolute() and not Path(self.name).is_dir()):
                    raise JobError(
                        f"{name} is an adapter of {self.name}, which is not here. Name its base as "
                        "base_model_name_or_path in its adapter_config.json."
                    )
                self.repo = commits.open(self.name, None if base else self.adapter_config.get("revision"))
        with _reading("the config", self.repo):
            self.config = self._read_config()
        self.format = format_of(name, revision, lambda of, _, file: self._repo_of(of).find(file))
        """How it was prompted when it was tuned, if that is recorded."""
        self.exported_format = self.format
        """What an export records. Training replaces it."""
        self.classifier = Classifier.in_config(self.config)
        """What it is as a classifier, if it has a pooled head."""
        if self.adapter:
            self.classifier = self._classifier_of_adapter() or self.classifier
        self.embedder: Embedder | None = None
        """For a job that embeds: how it makes its vectors."""
        self._checked_shards: set[str] = set()
        self.config.architectures = None
        self.language_config = self.config
        self.given: dict[str, Any] = {}
        """Tensors that take the place of stored ones. `[...]` reads one."""
        self.config_changes: dict[str, Any] = {}
        self.new_tokens: list[int] = []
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
        """Before it becomes a classifier."""
        self.config_changes[key] = value
        setattr(self.config.get_text_config(), key, value)
        if key in vars(self.config):
            setattr(self.config, key, value)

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
        """Whether a token sees those after it."""
        text = self.config.get_text_config()
        if type(text) in MODEL_FOR_MASKED_LM_MAPPING:
            return not (getattr(text, "is_decoder", False) or getattr(text, "causal", False))
        both_ways = getattr(text, "use_bidirectional_attention", None) in (True, "all")
        return both_ways or getattr(text, "is_causal", True) is False

    @property
    def has_towers(self) -> bool:
        """Whether an export needs stored tensors that no job holds."""
        return wrappers.is_wrapper(self.config) and not self.classifier

    def repo_with(self, file: str) -> Repo:
        """The adapter's, if it has that file, and otherwise the model's."""
        return self._given_repo if self._given_repo.find(file) else self.repo

    def stored_tokenizer(self) -> Any:
        """As its files have it, with none of a job's changes."""
        repo = self.repo_with("tokenizer_config.json")
        with _reading("the tokenizer", repo):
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

    def save_format(self, folder: Path) -> None:
        """A whole model's folder has its config.json already."""
        if recorded := self.exported_format:
            is_whole = (folder / "config.json").exists()
            recorded.model_copy(update={"quantize": "none"} if is_whole else {}).save(folder)

    @cached_property
    def generation_config(self) -> Any:
        """With the fields that transformers does not know. Older models have theirs in config.json."""
        found = self._given_repo.find("generation_config.json") or self.repo.find("generation_config.json")
        with _reading("the generation config", self.repo):
            if not found:
                config = GenerationConfig.from_model_config(self.stored_config())
                if config.eos_token_id is None:
                    config.eos_token_id = getattr(self.config.get_text_config(), "eos_token_id", None)
                return config
            config = GenerationConfig.from_pretrained(found.parent)
            vars(config).update(_without(json.loads(found.read_bytes()), *vars(config)))
            return config

    @property
    def digest(self) -> str:
        """Tells this model from another without reading all its weights, or downloading any."""
        config = self.stored_config()
        folder = Path(self.name)
        weights = (
            sorted(map(sampled_digest, folder.glob("model*.safetensors")))
            if folder.is_dir()
            else self.repo.fingerprint or self.name
        )
        if self.adapter:
            config["adapter"] = [sampled_digest(Path(self.adapter_file(name))) for name in _ADAPTER_FILES]
        if self.embedder and self.embedder.identity:
            config["embedder"] = self.embedder.identity
        is_described_beside = self.adapter and self._given_repo.has("config.json")
        if self.classifier and (self.classifier.has_separate_outputs or is_described_beside):
            config["classifier"] = self.classifier.to_json()
        return hashlib.sha256(json.dumps([config, weights], sort_keys=True).encode()).hexdigest()

    def weights_digest(self, hash_files: Callable[[list[Path]], list[str]], download: bool = False) -> str:
        """Unlike `digest`, of every byte. A commit or a fingerprint stands for files that are elsewhere."""
        parts: list[Any] = [json.dumps(self.stored_config(), sort_keys=True)]
        names = []
        if (pin := self.repo.commit or self.repo.fingerprint) and not download:
            parts.append(pin)
        else:
            parts.append(sorted(self._files_of_tensors.items()))
            names = sorted(set(self._files_of_tensors.values()))
        files = [self.repo.get(name) for name in names]
        if self.adapter:
            files += [self._given_repo.get(name) for name in _ADAPTER_FILES]
        with _reading("the weights", self.repo):
            return short_hash([*parts, hash_files(files)])

    @property
    def end_token(self) -> int:
        if self.tokenizer.eos_token_id is None:
            raise JobError(f"The tokenizer of {self.name} has no end token. Set eos_token in its config.")
        return self.tokenizer.eos_token_id

    @property
    def end_tokens(self) -> frozenset[int]:
        """All that end a reply."""
        listed = self.generation_config.eos_token_id
        tokens = [*(listed if isinstance(listed, list) else [listed]), self.tokenizer.eos_token_id]
        return frozenset(token for token in tokens if token is not None and token >= 0)

    @property
    def max_positions(self) -> int | None:
        """Rotary positions have no end. A table of positions has."""
        text = self.config.get_text_config()
        rows = getattr(text, "max_position_embeddings", None)
        if getattr(text, "rope_parameters", None) or not rows:
            return None
        # RoBERTa counts positions on from its padding token.
        is_offset = "roberta" in text.model_type or text.model_type in ("camembert", "data2vec-text")
        return rows - (text.pad_token_id or 0) - 1 if is_offset else rows

    @cached_property
    def tensors(self) -> dict[str, Any]:
        stored = {key: StoredTensor(self.repo, file, key) for key, file in self._files_of_tensors.items()}
        return family_of(self.config).restacked(as_plain(self.name, stored, self.quantization))

    def unlisted_tensors(self) -> dict[str, str]:
        """Those that the index leaves out, each with its shard. It opens each downloaded shard once."""
        unlisted: dict[str, str] = {}
        for name in sorted(self._shards - self._checked_shards):
            if self.repo.at_hand(name):
                self._checked_shards.add(name)
                with _reading(name, self.repo), _open(self.repo, name) as file:
                    unlisted |= dict.fromkeys(sorted(set(file.keys()) - self._files_of_tensors.keys()), name)
        return unlisted

    def adapter_file(self, name: str) -> str:
        return str(self._given_repo.get(name))

    def adapter_tensors(self) -> dict[str, StoredTensor]:
        repo = self._given_repo
        if not repo.find(ADAPTER_WEIGHTS):
            raise repo.lacks(ADAPTER_WEIGHTS, "Save it again with peft's save_pretrained.")
        with _reading("the adapter", repo), _open(repo, ADAPTER_WEIGHTS) as file:
            return {key: StoredTensor(repo, ADAPTER_WEIGHTS, key) for key in file.keys()}  # noqa: SIM118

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

    def stored_config(self) -> dict[str, Any]:
        with _reading("the config", self.repo):
            config = json.loads(self.repo.get("config.json").read_bytes())
        for note in ("transformers_version", "_name_or_path"):
            config.pop(note, None)
        return config

    @cached_property
    def _files_of_tensors(self) -> dict[str, str]:
        with _reading("the weights", self.repo):
            if self.repo.find(_WEIGHTS):
                with _open(self.repo, _WEIGHTS) as single:
                    return dict.fromkeys(single.keys(), _WEIGHTS)
            if index := self.repo.find(_INDEX):
                return json.loads(index.read_bytes())["weight_map"]
        raise self.repo.lacks(_WEIGHTS, "Save it again with save_pretrained.")

    @cached_property
    def _shards(self) -> set[str]:
        return set(self._files_of_tensors.values()) - {_WEIGHTS}

    def _repo_of(self, name: str) -> Repo:
        return self._given_repo if name == (self.adapter or self.name) else self.repo

    def _modelopt_file(self) -> dict[str, Any]:
        with _reading(MODELOPT_FILE, self.repo):
            return json.loads(file.read_bytes()) if (file := self.repo.find(MODELOPT_FILE)) else {}

    def _classifier_of_adapter(self) -> Classifier | None:
        repo = self._given_repo
        if found := repo.find(classifier.FILE):
            return Classifier.from_json(json.loads(found.read_bytes()))
        head = self.adapter_tensors().get(f"base_model.model.{classifier.HEAD}")
        if head is None:
            return None
        # peft stores no labels. Some trainers save the model's config beside the adapter.
        described = [self.classifier]
        if found := repo.find("config.json"):
            with _reading("the config", repo):
                config = AutoConfig.from_pretrained(found.parent, trust_remote_code=self._remote_code)
            described.insert(0, Classifier.described_by(config))
        fitting = (it for it in described if it and len(it.labels) == head.shape[0])
        return next(fitting, None) or Classifier.unnamed(head.shape[0], self.config)

    def _read_config(self) -> Any:
        file, repo, stored = self.repo.get("config.json"), self.repo, self.stored_config()
        if native := _NATIVE_TYPES.get(stored.get("model_type", "")):
            return AutoConfig.for_model(native, **_without(stored, "model_type", "auto_map"))
        if not (self._remote_code and repo.commit):
            return AutoConfig.from_pretrained(
                repo.location(), trust_remote_code=self._remote_code, **repo.options
            )
        # Given a hub name, transformers would later build the model from the newest commit's code.
        for name in repo.listing or ():
            if name.endswith(".py"):
                repo.get(name)
        return AutoConfig.from_pretrained(file.parent, trust_remote_code=True)


def _without(config: dict[str, Any], *keys: str) -> dict[str, Any]:
    return {key: value for key, value in config.items() if key not in keys}
