"""Reads modules.json and the configs beside it. It needs no torch, so it also runs before the queue."""

import json
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import Any

from stagerun.common.errors import JobError
from stagerun.models.config_fields import unknown_field
from stagerun.storage.hub import Repo

MODULES, _SETTINGS = "modules.json", "config_sentence_transformers.json"
WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
_TRANSFORMER_CONFIGS = tuple(
    f"sentence_{name}_config.json" for name in ("bert", "roberta", "camembert", "xlm-roberta")
)
# sentence-transformers' name for a mode, its older flag, and our name. Modes concatenate in this order.
_MODES = (
    ("cls", "pooling_mode_cls_token", "first"),
    ("max", "pooling_mode_max_tokens", "max"),
    ("mean", "pooling_mode_mean_tokens", "mean"),
    ("mean_sqrt_len_tokens", "pooling_mode_mean_sqrt_len_tokens", "mean_sqrt_len"),
    ("weightedmean", "pooling_mode_weightedmean_tokens", "weighted_mean"),
    ("lasttoken", "pooling_mode_lasttoken", "last"),
)
_POOLING_FIELDS = ("embedding_dimension", "word_embedding_dimension", "pooling_mode", "include_prompt")
_FEATURE_NAMES = ("module_input_name", "module_output_name")
_LAYER_FIELDS = {
    "Dense": ("in_features", "out_features", "bias", "activation_function", "use_residual", *_FEATURE_NAMES),
    "Dropout": ("dropout",),
    "LayerNorm": ("dimension",),
    "Normalize": _FEATURE_NAMES,
}
_ACTIVATIONS = ("Identity", "Tanh", "ReLU", "GELU", "SiLU", "Sigmoid", "LeakyReLU", "ELU", "Mish", "Softplus")
_SETTINGS_FIELDS = ("model_type", "prompts", "default_prompt_name", "truncate_dim")
_HARMLESS_SETTINGS = ("__version__", "requirements", "similarity_fn_name", "keep_in_fp32_modules")
_USUAL_TRANSFORMER = {"transformer_task": "feature-extraction", "module_output_name": "token_embeddings"}
_USUAL_CALL = {"method": "forward", "method_output_name": "last_hidden_state"}
_ARGUMENTS = (
    "model_args",
    "tokenizer_args",
    "config_args",
    "model_kwargs",
    "processor_kwargs",
    "config_kwargs",
)
_HARMLESS_ARGUMENTS = ("trust_remote_code", "attn_implementation", "dtype", "torch_dtype", "padding_side")
_TRANSFORMER_FIELDS = ("max_seq_length", "do_lower_case", "modality_config", "unpad_inputs", "backend")


@dataclass(frozen=True)
class Layer:
    """A module that follows the pooling."""

    kind: str
    path: str
    config: Mapping[str, Any]


@dataclass(frozen=True)
class Folder:
    """The defaults describe a model that has no modules.json."""

    repo: Repo | None = None
    modes: tuple[str, ...] = ("mean",)
    include_prompt: bool = True
    layers: tuple[Layer, ...] = ()
    prompts: Mapping[str, str] = field(default_factory=dict)
    default_prompt_name: str | None = None
    truncate_dim: int | None = None
    max_seq_length: int | None = None
    do_lower_case: bool = False
    uses_chat_template: bool = False


def read_folder(repo: Repo) -> Folder:
    if not repo.find(MODULES):
        return Folder()
    try:
        return _Reader(repo).read()
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise JobError(f"The sentence-transformers files of {repo.name} are malformed: {error!r}.") from None


def module_types(repo: Repo) -> list[str]:
    return [str(module.get("type")) for module in _modules(repo)]


def file_names(repo: Repo) -> list[str]:
    """Every file that sentence-transformers would look for, whether or not we support it."""
    paths = [str(module["path"]) for module in _modules(repo) if module.get("path")]
    own = [f"{path}/{name}" for path in paths for name in ("config.json", *WEIGHT_FILES)]
    return [MODULES, _SETTINGS, *_TRANSFORMER_CONFIGS, *own] if repo.find(MODULES) else []


def _modules(repo: Repo) -> list[dict[str, Any]]:
    modules = _json(repo, MODULES) or []
    if not (isinstance(modules, list) and all(isinstance(module, dict) for module in modules)):
        raise JobError(f"The {MODULES} of {repo.name} is no list of modules.")
    for path in (PurePosixPath(str(module.get("path"))) for module in modules):
        if path.is_absolute() or ".." in path.parts:
            raise JobError(f"The {MODULES} of {repo.name} names {path}, which is outside the model's folder.")
    return modules


def _json(repo: Repo, name: str) -> Any:
    file = repo.find(name)
    try:
        return json.loads(file.read_bytes()) if file else {}
    except ValueError as error:
        raise JobError(f"The {name} of {repo.name} is malformed JSON: {error}.") from None


@dataclass(frozen=True)
class _Reader:
    repo: Repo

    def read(self) -> Folder:
        modules = _modules(self.repo)
        kinds = [self._kind(module) for module in modules]
        if kinds[:2] != ["Transformer", "Pooling"] or not _LAYER_FIELDS.keys() >= set(kinds[2:]):
            raise self._refusal(MODULES, f"the modules {', '.join(kinds)} in that order")
        if modules[0]["path"]:
            raise self._refusal(MODULES, f"its Transformer in {modules[0]['path']}")
        layers = tuple(map(self._layer, kinds[2:], (module["path"] for module in modules[2:])))
        return Folder(
            self.repo,
            layers=layers,
            **self._pooling(modules[1]["path"]),
            **self._settings(),
            **self._transformer(),
        )

    def _kind(self, module: dict[str, Any]) -> str:
        self._require_known(MODULES, module, ("idx", "name", "path", "type"))
        # The classes have moved between the package's modules, and kept their names.
        package, *_, kind = module["type"].split(".")
        if package != "sentence_transformers" or kind not in ("Transformer", "Pooling", *_LAYER_FIELDS):
            raise self._refusal(MODULES, f"the module {module['type']}")
        return kind

    def _pooling(self, path: str) -> dict[str, Any]:
        self.repo.get(file := f"{path}/config.json")
        config = self._config(file, (*_POOLING_FIELDS, *(flag for _, flag, _ in _MODES)))
        modes = config.get("pooling_mode") or [mode for mode, flag, _ in _MODES if config.get(flag)] or "mean"
        modes, ours = [modes] if isinstance(modes, str) else modes, {mode: own for mode, _, own in _MODES}
        for mode in sorted(set(modes) - ours.keys()):
            raise self._refusal(file, f"the pooling mode {mode}")
        return {"modes": tuple(map(ours.get, modes)), "include_prompt": config.get("include_prompt", True)}

    def _layer(self, kind: str, path: str) -> Layer:
        config = self._config(file := f"{path}/config.json", _LAYER_FIELDS[kind])
        for name in _FEATURE_NAMES:
            if (feature := config.pop(name, None)) not in (None, "sentence_embedding"):
                raise self._refusal(file, f"{name}={feature}")
        if kind in ("Dense", "LayerNorm"):
            self.repo.get(file)
        if kind == "Dense":
            activation = config.get("activation_function", "torch.nn.Tanh")
            config["activation_function"] = name = activation.rpartition(".")[2]
            if not activation.startswith("torch.nn.") or name not in _ACTIVATIONS:
                raise self._refusal(file, f"the activation function {activation}")
        return Layer(kind, path, config)

    def _settings(self) -> dict[str, Any]:
        config = self._config(_SETTINGS, _SETTINGS_FIELDS + _HARMLESS_SETTINGS)
        if (model_type := config.get("model_type", "SentenceTransformer")) != "SentenceTransformer":
            raise self._refusal(_SETTINGS, f"the model_type {model_type}")
        prompts = {name: text or "" for name, text in (config.get("prompts") or {}).items()}
        return {"prompts": prompts} | {
            key: config.get(key) for key in ("default_prompt_name", "truncate_dim")
        }

    def _transformer(self) -> dict[str, Any]:
        file = next(filter(self.repo.find, _TRANSFORMER_CONFIGS), _TRANSFORMER_CONFIGS[0])
        config = self._config(file, (*_TRANSFORMER_FIELDS, *_USUAL_TRANSFORMER, *_ARGUMENTS))
        length = config.get("max_seq_length")
        for name in _ARGUMENTS:
            arguments = dict(config.get(name) or {})
            if name in ("tokenizer_args", "processor_kwargs"):
                length = arguments.pop("model_max_length", length)
            self._require_known(file, arguments, _HARMLESS_ARGUMENTS)
        modalities = config.get("modality_config") or {"text": _USUAL_CALL}
        # With a message modality, sentence-transformers makes every text a user's message.
        call = modalities.get("message") or modalities["text"]
        self._require_known(file, call, (*_USUAL_CALL, "format"))
        for given, usual in ((config, _USUAL_TRANSFORMER), (call, _USUAL_CALL)):
            for name in (name for name in usual if given.get(name, usual[name]) != usual[name]):
                raise self._refusal(file, f"{name}={given[name]}")
        return {
            # A tokenizer with no limit states 1e30.
            "max_seq_length": length if length and length < 2**31 else None,
            "do_lower_case": bool(config.get("do_lower_case")),
            "uses_chat_template": "message" in modalities,
        }

    def _config(self, file: str, known: Collection[str]) -> dict[str, Any]:
        self._require_known(file, config := _json(self.repo, file), known)
        return dict(config)

    def _require_known(self, file: str, config: Mapping[str, Any], known: Collection[str]) -> None:
        if name := unknown_field(config, known):
            raise self._refusal(file, f"the field {name}")

    def _refusal(self, file: str, what: str) -> JobError:
        return JobError(
            f"The {file} of {self.repo.name} has {what}, which is not supported, so its vectors would be "
            "wrong. Run this model with sentence-transformers. For its plain pooled hidden states, use a "
            f"copy without {MODULES}."
        )
