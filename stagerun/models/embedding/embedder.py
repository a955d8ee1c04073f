"""How a row becomes a vector: as the model's folder says, except where a key says otherwise."""

import hashlib
from dataclasses import asdict
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import torch
import torch.nn.functional as F
from safetensors import SafetensorError
from safetensors.torch import load_file
from tokenizers import normalizers
from torch import Tensor, nn

from stagerun.common.errors import JobError
from stagerun.models import pooling
from stagerun.models.embedding.folder import WEIGHT_FILES, Folder, Layer


class _Dense(nn.Module):
    """Its tensors have the names that sentence-transformers stores."""

    def __init__(self, config: Any) -> None:
        super().__init__()
        inputs, outputs = config["in_features"], config["out_features"]
        self.linear = nn.Linear(inputs, outputs, config.get("bias", True))
        self.activation = getattr(nn, config["activation_function"])()
        self.residual: nn.Module | None = None
        if config.get("use_residual"):
            self.residual = nn.Identity() if inputs == outputs else nn.Linear(inputs, outputs, bias=False)

    def forward(self, vectors: Tensor) -> Tensor:
        output = self.activation(self.linear(vectors))
        return output + self.residual(vectors) if self.residual else output


class _LayerNorm(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(config["dimension"])

    def forward(self, vectors: Tensor) -> Tensor:
        return self.norm(vectors)


class _Normalize(nn.Module):
    def forward(self, vectors: Tensor) -> Tensor:
        return F.normalize(vectors)


class Embedder:
    def __init__(self, folder: Folder, keys: Any, tokenizer: Any, config: Any) -> None:
        """`keys` are the job's infer.*, and `config` is the text model's. It may change the tokenizer."""
        self._folder, self._keys = folder, keys
        if folder.do_lower_case:
            _lower_case(tokenizer)
        self.prompt = self._prompt()
        self.max_tokens: int | None = keys.max_seq_length or folder.max_seq_length
        if folder.repo and not self.max_tokens:
            positions = getattr(config, "max_position_embeddings", None) or tokenizer.model_max_length
            # A tokenizer with no limit states 1e30.
            self.max_tokens = limit if (limit := min(tokenizer.model_max_length, positions)) < 2**31 else None
        modes = (keys.pooling,) if keys.pooling else folder.modes
        leaves_prompt_out = self.prompt and not (folder.include_prompt or folder.uses_chat_template)
        self.pooling = pooling.described(
            modes, _length_of(self.prompt, tokenizer) if leaves_prompt_out else 0
        )
        layers = [layer for layer in folder.layers if layer.kind != "Dropout"]
        while keys.normalize is False and layers and layers[-1].kind == "Normalize":
            layers.pop()
        self._files: list[Path] = []
        self._layers = nn.Sequential(*map(self._loaded, layers)).requires_grad_(False)
        self._require_fit(layers, len(modes) * getattr(config, "word_embed_proj_dim", config.hidden_size))

    def __call__(self, pooled: Tensor) -> Tensor:
        vectors = self._layers.to(pooled.device)(pooled)
        vectors = vectors[:, : self._keys.dimensions or self._folder.truncate_dim]
        return F.normalize(vectors) if self._keys.normalize else vectors

    @property
    def identity(self) -> list[Any] | None:
        """Everything in the folder that affects the vectors, for a digest. None with no modules.json."""
        if not self._folder.repo:
            return None
        said = {name: value for name, value in vars(self._folder).items() if name not in ("repo", "layers")}
        layers = list(map(asdict, self._folder.layers))
        weights = [hashlib.sha256(file.read_bytes()).hexdigest() for file in self._files]
        return [said, layers, self.max_tokens, weights]

    def _prompt(self) -> str:
        keys, prompts = self._keys, self._folder.prompts
        if keys.prompt:
            return keys.prompt
        name = keys.prompt_name or self._folder.default_prompt_name
        if name not in (*prompts, None, "none"):
            raise JobError(
                f"The model has no prompt named {name!r}. It has {', '.join(prompts) or 'none'}. "
                "Set infer.prompt_name to one of those or to none, or give the text as infer.prompt."
            )
        return prompts.get(name, "") if name else ""

    def _loaded(self, layer: Layer) -> nn.Module:
        if layer.kind == "Normalize":
            return _Normalize()
        repo, names = self._folder.repo, [f"{layer.path}/{name}" for name in WEIGHT_FILES]
        assert repo
        file = next(filter(None, map(repo.find, names)), None) or repo.get(names[0])
        self._files.append(file)
        try:
            module = {"Dense": _Dense, "LayerNorm": _LayerNorm}[layer.kind](layer.config)
            is_pickle = file.suffix == ".bin"
            module.load_state_dict(
                torch.load(file, "cpu", weights_only=True) if is_pickle else load_file(file)
            )
        except (RuntimeError, KeyError, TypeError, SafetensorError, UnpicklingError) as error:
            cause = " ".join(str(error).split())
            raise JobError(f"Cannot load {layer.path} of {repo.name}: {cause:.400}") from None
        return module

    def _require_fit(self, layers: list[Layer], width: int) -> None:
        for layer in layers:
            wanted = layer.config.get("in_features") or layer.config.get("dimension") or width
            if wanted != width:
                advice = "Unset infer.pooling." if self._keys.pooling else "Check its config.json."
                raise JobError(f"The model's {layer.path} takes {wanted} numbers, and gets {width}. {advice}")
            width = layer.config.get("out_features", width)


def _length_of(prompt: str, tokenizer: Any) -> int:
    """The prompt's tokens, with the start token. The end token is left out, since it follows the text."""
    tokens = tokenizer(prompt).input_ids
    return len(tokens) - (tokens[-1] in tokenizer.all_special_ids)


def _lower_case(tokenizer: Any) -> None:
    if not tokenizer.is_fast:
        raise JobError("The model asks for do_lower_case, which needs a tokenizer.json. Add one to it.")
    backend = tokenizer.backend_tokenizer
    rest = [] if backend.normalizer is None else [backend.normalizer]
    backend.normalizer = normalizers.Sequence([normalizers.Lowercase(), *rest])
