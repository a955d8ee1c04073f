"""What a config.json says about quantization. It needs no torch, so a job is refused before the queue."""

import contextlib
import fnmatch
import re
from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass, replace
from typing import Any

from stagerun.common.errors import JobError
from stagerun.models.config_fields import unknown_field
from stagerun.models.quantization.known_fields import FIELDS, GROUP_FIELDS, WEIGHT_FIELDS

ADVICE = (
    "Use the model that it was made from, if need be with model.quantize=nf4, or a copy in FP8, MXFP4, "
    "NVFP4, GPTQ, AWQ, compressed-tensors or bitsandbytes 4-bit."
)
MODELOPT_FILE = "hf_quant_config.json"
WHOLE = -1
"""As a side of a block: all the rows, or all the inputs."""
BITSANDBYTES_BLOCK = 64

_COMPRESSED_FORMATS = (
    "int-quantized",
    "float-quantized",
    "naive-quantized",
    "pack-quantized",
    "nvfp4-pack-quantized",
    "mxfp4-pack-quantized",
    "mxfp8-quantized",
)
_SKIP_LISTS = (
    "modules_to_not_convert",
    "ignored_layers",
    "ignore",
    "exclude_modules",
    "llm_int8_skip_modules",
)
# Those lists use the checkpoint's names, and checkpoints begin them in these ways.
_BEFORE_LAYERS = ("model.", "model.language_model.", "language_model.model.", "backbone.")


class _Unsupported(Exception):
    """Its message completes "The model is quantized with METHOD, but with ..."."""


@dataclass(frozen=True)
class Scheme:
    """How some of a model's weights are quantized."""

    bits: int
    block: tuple[int, int]
    """The outputs and the inputs that share a scale."""
    scale_bytes: int
    """The bytes of a scale and its zero point. In memory, each output has its own copy."""
    targets: tuple[str, ...] = ()
    """Patterns of module names. If there are none, it applies to all modules."""

    def bytes_for_a_weight(self, inputs: int) -> float:
        group = inputs if self.block[1] == WHOLE else min(inputs, self.block[1])
        return self.bits / 8 + self.scale_bytes / group


NF4 = Scheme(4, (1, BITSANDBYTES_BLOCK), 4)
MADE_ON_LOADING = {"nf4": NF4, "int8": Scheme(8, (1, WHOLE), 4)}
"""By the value of model.quantize."""
_MODELOPT_SCHEMES = {
    "FP8": Scheme(8, (WHOLE, WHOLE), 4),
    "FP8_PER_CHANNEL_PER_TOKEN": Scheme(8, (1, WHOLE), 4),
    "FP8_PB_WO": Scheme(8, (128, 128), 4),
    "MXFP8": Scheme(8, (1, 32), 1),
    "NVFP4": Scheme(4, (1, 16), 1),
    "W4A16_NVFP4": Scheme(4, (1, 16), 1),
}


@dataclass(frozen=True)
class Quantization:
    method: str
    settings: Mapping[str, Any]
    schemes: tuple[Scheme, ...]

    @property
    def bits(self) -> int:
        """The fewest bits of any scheme. If the experts have their own, most weights have these."""
        return min(scheme.bits for scheme in self.schemes)

    def scheme_of(self, name: str) -> Scheme | None:
        """For the planner. `name` is what follows "layers.". Loading looks at the stored tensors instead."""
        names = [f"{start}layers.{name}" for start in _BEFORE_LAYERS]
        skipped = [pattern for key in _SKIP_LISTS for pattern in self.settings.get(key) or ()]
        skipped += [f"re:{rule[2:]}" for rule in self.settings.get("dynamic") or () if rule.startswith("-:")]
        # Where ModelOpt has quantized an FP8 model further, what it skipped is still FP8.
        if _matches(skipped, names):
            return self.schemes[0] if self.method != "modelopt" and "quant_algo" in self.settings else None
        named = [scheme for scheme in self.schemes if _matches(scheme.targets, names)]
        return next(iter(named + [scheme for scheme in self.schemes if not scheme.targets]), None)


def quantization_of(
    model: str, config: Mapping[str, Any], modelopt_file: Callable[[], Mapping[str, Any]] = dict
) -> Quantization | None:
    """`config` is the content of config.json. A format that we cannot read is refused.

    `modelopt_file` reads hf_quant_config.json, which is all that older releases of ModelOpt wrote.
    """
    settings = config.get("quantization_config") or (config.get("text_config") or {}).get(
        "quantization_config"
    )
    settings = settings or modelopt_file()
    if not settings:
        return None
    if not isinstance(settings, Mapping):
        raise JobError(f"The quantization_config of {model} is not a JSON object.")
    if isinstance(inner := settings.get("quantization"), Mapping):
        settings = {"quant_method": "modelopt", **inner} | {
            k: v for k, v in settings.items() if v is not inner
        }
    unnamed = "bitsandbytes" if {"load_in_4bit", "load_in_8bit"} & settings.keys() else "an unnamed method"
    method = str(
        settings.get("quant_method") or ("modelopt" if "quant_algo" in settings else unnamed)
    ).lower()
    if method.startswith("modelopt"):
        method = "modelopt"
        if "quant_algo" in settings and not settings["quant_algo"]:
            # Only the cache of keys and values was quantized.
            return None
    if method not in _SCHEMES:
        raise JobError(f"{model} is quantized with {method}, which is not supported. {ADVICE}")
    if method == "bitsandbytes" and not str(config.get("transformers_version", "4.")).startswith("4."):
        # Since transformers 5 experts are stacked, and it quantizes only linear layers.
        settings = {**settings, "ignore": ["experts"]}
    try:
        schemes = tuple(_SCHEMES[method](settings, config))
        _require_known(settings, FIELDS)
        return Quantization(method, settings, schemes)
    except _Unsupported as fault:
        raise JobError(
            f"{model} is quantized with {method}, but with {fault}, which is not supported. {ADVICE}"
        ) from None
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise JobError(f"The quantization_config of {model} is malformed for {method}: {error!r}.") from None


def _awq(settings: Mapping[str, Any], _: Mapping[str, Any]) -> list[Scheme]:
    _require_format(settings, ("version", "format", "checkpoint_format"), ("gemm",))
    if settings.get("backend") == "llm-awq":
        raise _Unsupported("the llm-awq format")
    if not settings.get("zero_point", True):
        raise _Unsupported("no zero points")
    return [Scheme(_bits(settings.get("bits", 4), 4), (1, int(settings.get("group_size", 128))), 3)]


def _gptq(settings: Mapping[str, Any], _: Mapping[str, Any]) -> list[Scheme]:
    _require_format(settings, ("format", "checkpoint_format"), ("gptq", "gptq_v2"))
    if settings.get("is_marlin_format"):
        raise _Unsupported("the marlin format")
    if settings.get("pack_dtype", "int32") != "int32":
        raise _Unsupported(f"words of {settings['pack_dtype']}")
    return [Scheme(_bits(settings.get("bits", 4), 2, 4, 8), (1, int(settings.get("group_size", 128))), 3)]


def _fp8(settings: Mapping[str, Any], config: Mapping[str, Any]) -> list[Scheme]:
    rows, inputs = settings.get("weight_block_size") or (WHOLE, WHOLE)
    schemes = [Scheme(8, (int(rows), int(inputs)), 1 if inputs == 32 else 4)]
    if settings.get("quant_algo") or settings.get("moe_quant_algo"):
        # NVIDIA's builds of an FP8 model keep its method, and quantize some of it further.
        schemes += _modelopt(settings, config)
    elif "fp4" in (settings.get("expert_dtype"), config.get("expert_dtype")):
        schemes.append(Scheme(4, (1, 32), 1, ("experts",)))
    return schemes


def _modelopt(settings: Mapping[str, Any], _: Mapping[str, Any]) -> list[Scheme]:
    targets: dict[str, set[str]] = {}
    if algorithm := settings.get("moe_quant_algo"):
        targets[algorithm] = {"experts"}
    for name, layer in (settings.get("quantized_layers") or {}).items():
        _require_known(layer, ("quant_algo", "group_size"))
        # The planner asks only about a layer's first expert, and the list can have 50,000 names.
        targets.setdefault(layer["quant_algo"], set()).add(re.sub(r"(?<=\.experts\.)\d+", "0", name))
    if not targets:
        targets[settings["quant_algo"]] = set()
    for algorithm in {*targets, settings.get("quant_algo") or "MIXED_PRECISION"} - {"MIXED_PRECISION"}:
        if algorithm.upper() not in _MODELOPT_SCHEMES:
            raise _Unsupported(f"the {algorithm} algorithm")
    return [
        replace(_MODELOPT_SCHEMES[it.upper()], targets=(*sorted(names),)) for it, names in targets.items()
    ]


def _mxfp4(_: Mapping[str, Any], __: Mapping[str, Any]) -> list[Scheme]:
    return [Scheme(4, (1, 32), 1, ("experts",))]


def _bitsandbytes(settings: Mapping[str, Any], _: Mapping[str, Any]) -> list[Scheme]:
    if settings.get("load_in_8bit") or settings.get("_load_in_8bit"):
        raise _Unsupported("8 bits")
    return [NF4]


def _compressed_tensors(settings: Mapping[str, Any], _: Mapping[str, Any]) -> list[Scheme]:
    if (sparse := (settings.get("sparsity_config") or {}).get("format", "dense")) != "dense":
        raise _Unsupported(f"the {sparse} format")
    if settings.get("transform_config"):
        raise _Unsupported("transforms")
    schemes = []
    for group in (settings.get("config_groups") or {}).values():
        if not (weights := group.get("weights")):
            continue
        _require_known(group, GROUP_FIELDS)
        _require_known(weights, WEIGHT_FIELDS)
        if (form := group.get("format") or settings.get("format")) not in _COMPRESSED_FORMATS:
            raise _Unsupported(f"the {form} format")
        block = weights.get("block_structure") or (1, weights.get("group_size") or WHOLE)
        rows, inputs = map(int, block.split("x") if isinstance(block, str) else block)
        scale_bytes = 1 if form.startswith(("nv", "mx")) else 2 if weights.get("symmetric", True) else 3
        # A target with no dot is a class, such as Linear.
        targets = tuple(name for name in group.get("targets") or () if "." in name or ":" in name)
        schemes.append(Scheme(_bits(weights["num_bits"], 2, 4, 8), (rows, inputs), scale_bytes, targets))
    if not schemes:
        raise _Unsupported("no quantized weights")
    return schemes


_SCHEMES: dict[str, Callable[[Mapping[str, Any], Mapping[str, Any]], list[Scheme]]] = {
    "awq": _awq,
    "bitsandbytes": _bitsandbytes,
    "compressed-tensors": _compressed_tensors,
    "fbgemm_fp8": _fp8,
    "fp8": _fp8,
    "gptq": _gptq,
    "modelopt": _modelopt,
    "mxfp4": _mxfp4,
    "mxfp8": _fp8,
}


def _bits(bits: Any, *known: int) -> int:
    if bits not in known:
        raise _Unsupported(f"{bits} bits")
    return int(bits)


def _require_known(settings: Mapping[str, Any], known: Container[str]) -> None:
    if name := unknown_field(settings, known):
        raise _Unsupported(f"the field {name}")


def _require_format(settings: Mapping[str, Any], keys: tuple[str, ...], known: tuple[str, ...]) -> None:
    for key in keys:
        if (name := str(settings.get(key) or known[0]).lower()) not in known:
            raise _Unsupported(f"the {name} format")


def _matches(patterns: Any, names: list[str]) -> bool:
    for pattern in patterns:
        expression = f"^{pattern[3:]}" if pattern.startswith("re:") else rf"(^|\.){pattern}(\.|$)"
        if "*" in pattern and not pattern.startswith("re:") and any(fnmatch.filter(names, pattern)):
            return True
        # Skip plain names that cannot match, so that a long list is not compiled name by name.
        if re.fullmatch(r"[\w.]+", pattern) and not any(pattern in name for name in names):
            continue
        with contextlib.suppress(re.error):
            if any(re.search(expression, name) for name in names):
                return True
    return False
