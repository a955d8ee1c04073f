"""Where a model comes from: its config, tokenizer and safetensors files, in a folder or on the hub."""

import contextlib
import hashlib
import json
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig, AutoTokenizer, GenerationConfig
from transformers.utils import cached_file

from stagerun.digests import sampled_digest
from stagerun.errors import JobError
from stagerun.models import awq, classifier
from stagerun.models.classifier import Classifier

_ADAPTER_FILES = ("adapter_config.json", "adapter_model.safetensors")
_MAY_BE_MISSING = {"_raise_exceptions_for_missing_entries": False}


@contextlib.contextmanager
def _reading(what: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, SafetensorError) as error:
        if "trust_remote_code" in str(error):
            raise JobError(
                f"Reading {what} would run its own code. To allow that, set model.remote_code=true."
            ) from None
        raise JobError(f"Cannot read {what}: {str(error).strip().splitlines()[0]}") from None


@dataclass(frozen=True)
class StoredTensor:
    """Downloads its file and reads its bytes only once it is indexed."""

    model: str
    file: str
    key: str

    def __getitem__(self, index: Any) -> torch.Tensor:
        with _reading(f"{self.file} of {self.model}"), _open(self.model, self.file) as tensors:
            return tensors.get_tensor(self.key)[index]


def _open(model: str, file: str) -> Any:
    # A mapped file would count towards the rank's memory, and could change under a long run.
    return safe_open(cached_file(model, file), framework="pt", backend="pread")


class Source:
    def __init__(self, name: str, chat_template: str | None = None, remote_code: bool = False) -> None:
        self.name = name
        self.adapter: str | None = None
        """The folder or hub name that was given, if that holds an adapter. `name` is then its base."""
        self._chat_template = chat_template
        self._remote_code = remote_code
        with _reading(f"the config of {name}"):
            if not self._find("config.json") and (found := self._find("adapter_config.json")):
                self.adapter, self.name = (
                    name,
                    json.loads(Path(found).read_bytes())["base_model_name_or_path"],
                )
        with _reading(f"the config of {self.name}"):
            self.config = AutoConfig.from_pretrained(self.name, trust_remote_code=remote_code)
        self.classifier = Classifier.in_config(self.config)
        """What it is as a classifier, if it has a pooled head."""
        if self.adapter and (found := cached_file(self.adapter, classifier.FILE, **_MAY_BE_MISSING)):
            self.classifier = Classifier.from_json(json.loads(Path(found).read_bytes()))
        self.config.architectures = None
        self.language_config = self.config
        self.given: dict[str, torch.Tensor] = {}
        """Tensors that take the place of stored ones."""
        own_code = remote_code and "AutoModelForCausalLM" in getattr(self.config, "auto_map", {})
        if (
            not (own_code or type(self.config) in MODEL_FOR_CAUSAL_LM_MAPPING)
            or self.config.is_encoder_decoder
        ):
            raise JobError(
                f"{name} is a {self.config.model_type} model. Choose a decoder-only language model."
            )
        self.awq_group: int | None = None
        """How many inputs share a scale, if it is an AWQ checkpoint. Its config is then the plain model's."""
        for config in (self.config.get_text_config(), self.config):
            if quantization := vars(config).pop("quantization_config", None):
                self.awq_group = awq.group_size(self.name, quantization)

    def become(self, wanted: Classifier) -> None:
        self.classifier, self.config = wanted, wanted.configured(self.language_config)

    @cached_property
    def tokenizer(self) -> Any:
        with _reading(f"the tokenizer of {self.name}"):
            has_own = self.adapter and cached_file(self.adapter, "tokenizer_config.json", **_MAY_BE_MISSING)
            origin = self.adapter if has_own else self.name
            tokenizer = AutoTokenizer.from_pretrained(origin, trust_remote_code=self._remote_code)
        if len(tokenizer) <= len(tokenizer.all_special_ids):
            raise JobError(f"{self.name} has no tokenizer files. Add them with tokenizer.save_pretrained.")
        tokenizer.chat_template = self._chat_template or tokenizer.chat_template
        return tokenizer

    @cached_property
    def generation_config(self) -> Any:
        return GenerationConfig.from_pretrained(self.name) if self._find("generation_config.json") else None

    @property
    def digest(self) -> str:
        """Tells this model from another without reading all its weights, or downloading any."""
        config = json.loads(Path(str(self._find("config.json"))).read_bytes())
        for note in ("transformers_version", "_name_or_path"):
            config.pop(note, None)
        folder = Path(self.name)
        weights = (
            sorted(map(sampled_digest, folder.glob("model*.safetensors"))) if folder.is_dir() else self.name
        )
        if self.adapter:
            config["adapter"] = [sampled_digest(Path(self.adapter_file(name))) for name in _ADAPTER_FILES]
        return hashlib.sha256(json.dumps([config, weights], sort_keys=True).encode()).hexdigest()

    @property
    def end_token(self) -> int:
        if self.tokenizer.eos_token_id is None:
            raise JobError(f"The tokenizer of {self.name} has no end token. Set eos_token in its config.")
        return self.tokenizer.eos_token_id

    @property
    def end_tokens(self) -> frozenset[int]:
        """All that end a reply."""
        listed = (self.generation_config or self.config.get_text_config()).eos_token_id
        tokens = [*(listed if isinstance(listed, list) else [listed]), self.tokenizer.eos_token_id]
        return frozenset(token for token in tokens if token is not None)

    @property
    def max_positions(self) -> int | None:
        """Rotary positions have no end. A table of positions has."""
        text = self.config.get_text_config()
        return (
            None if getattr(text, "rope_parameters", None) else getattr(text, "max_position_embeddings", None)
        )

    @cached_property
    def tensors(self) -> dict[str, Any]:
        with _reading(f"the weights of {self.name}"):
            if self._find("model.safetensors"):
                with _open(self.name, "model.safetensors") as single:
                    files = dict.fromkeys(single.keys(), "model.safetensors")
            elif index := self._find("model.safetensors.index.json"):
                with open(index, "rb") as listing:
                    files = json.load(listing)["weight_map"]
            else:
                raise JobError(f"{self.name} has no model.safetensors. Save it again with save_pretrained.")
        stored = {key: StoredTensor(self.name, file, key) for key, file in files.items()}
        return awq.as_plain(self.name, stored, self.awq_group) if self.awq_group else stored

    def adapter_file(self, name: str) -> str:
        with _reading(f"{name} of {self.adapter}"):
            return cached_file(self.adapter, name)

    def stored_dtype(self) -> torch.dtype:
        """What `from_pretrained` would choose."""
        if self.config.dtype is not None:
            return self.config.dtype
        return next(tensor for key in self.tensors.values() if (tensor := key[...]).is_floating_point()).dtype

    def _find(self, file: str) -> str | None:
        return cached_file(self.name, file, **_MAY_BE_MISSING)
