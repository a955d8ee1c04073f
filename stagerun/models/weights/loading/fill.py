"""Gives a stage its weights a layer at a time, reading no tensor that another stage needs instead."""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Container, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import convert_and_load_state_dict_in_model
from transformers.modeling_utils import LoadStateDictConfig
from transformers.pytorch_utils import Conv1D

from stagerun.common.errors import JobError
from stagerun.models.cut.skeleton import in_fp32, initialize, meta_model
from stagerun.models.cut.transformers_model import TransformersRankModel
from stagerun.models.quantization.packed import PackedWeight
from stagerun.models.quantization.stored import StoredWeight
from stagerun.models.weights.loading import own_experts, packing, streaming
from stagerun.models.weights.loading.unused import UnusedTensors
from stagerun.models.weights.names import StoredNames
from stagerun.models.weights.source import ModelSource

Fill = Callable[[TransformersRankModel, list[list[str]]], None]
"""Allocates and fills the tensors with these names. A tied tensor has several names."""


def filled_units(
    stage: TransformersRankModel, fill: Fill, dtype: torch.dtype | None, in_fp32_too: Container[str] = ()
) -> Iterator[tuple[str, nn.Module]]:
    """Loads and yields each layer with its prefix, and last the rest of the model, with no prefix.

    The caller can quantize or shard one before the next is loaded. With no `dtype`, tensors keep their own.
    """
    skeleton, model = stage.skeleton, stage.model
    for prefix, unit, aliases in empty_units(stage):
        held = model.state_dict(keep_vars=True)
        for name in (name for names in aliases for name in names):
            if isinstance(tensor := held[name], nn.Parameter) and tensor.is_floating_point():
                is_wide = name in in_fp32_too or in_fp32(model, skeleton.dtype, name)
                own = torch.float32 if is_wide else tensor.dtype
                tensor.data = tensor.data.to(dtype or own)
        fill(stage, aliases)
        yield prefix, unit


def empty_units(stage: TransformersRankModel) -> Iterator[tuple[str, nn.Module, list[list[str]]]]:
    """Like `filled_units`, unloaded, with each tensor's names. Meanwhile the model has no other layer."""
    for index in [*stage.layers, None]:
        prefix = "" if index is None else f"{stage.skeleton.layers_name}.{index}."
        with stage.showing({} if index is None else {index: stage.layers[index]}):
            names = defaultdict(list)
            for name, tensor in stage.model.state_dict(keep_vars=True).items():
                if name.startswith(prefix):
                    names[id(tensor)].append(name)
            yield prefix, stage.model if index is None else stage.layers[index], list(names.values())


def from_tensors(tensors: Mapping[str, Any] | None = None) -> Fill:
    """Fills with copies of these tensors, or with zeros if there are none."""

    def fill(stage: TransformersRankModel, aliases: list[list[str]]) -> None:
        held = stage.model.state_dict(keep_vars=True)
        for names in aliases:
            like = held[names[0]]
            tensor = torch.zeros_like(like, device="cpu")
            if tensors:
                tensor.copy_(tensors[names[0]][...])
            assign(
                stage.model, names, nn.Parameter(tensor, False) if isinstance(like, nn.Parameter) else tensor
            )

    return fill


def from_seed(seed: int, is_frozen: bool = False) -> Fill:
    """Random weights, sampled in fp32. A large table that stays frozen in bf16 is sampled in slices."""

    def fill(stage: TransformersRankModel, aliases: list[list[str]]) -> None:
        model, skeleton = stage.model, stage.skeleton
        held = model.state_dict(keep_vars=True)
        tables = [
            names[0]
            for names in aliases
            if streaming.is_large(held[names[0]])
            and not (skeleton.is_in_layer(names[0]) or in_fp32(model, skeleton.dtype, names[0]))
        ]

        def sample(dtype: torch.dtype) -> None:
            for table in map(model.get_parameter, tables):
                table.data = table.data.to(dtype)
            from_tensors()(stage, aliases)
            shares = [model.get_parameter(names[0]) for names in aliases if names[0] in stage.divided]
            with streaming.SamplingShares(shares, stage.experts) if shares else contextlib.nullcontext():
                initialize(model, seed)

        if tables and is_frozen and skeleton.dtype == torch.bfloat16:
            with contextlib.suppress(streaming.NotNormalError), streaming.SamplingAsInFp32():
                return sample(torch.bfloat16)
        sample(torch.float32)

    return fill


def from_source(source: ModelSource, one_by_one: bool = False) -> Fill:
    """Quantized weights come dequantized. `one_by_one` is for a caller that asks for single tensors."""
    return _Reader(source, one_by_one).fill


def packed_from_source(
    source: ModelSource, quantizer: packing.Quantizer | None, kept_plain: Container[str] = ()
) -> Fill:
    """Keeps quantized weights packed. A `quantizer` converts those that have more than 4 bits."""
    reader = _Reader(source)
    is_quantized = quantizer or source.quantization
    has_4_bits = source.quantization and source.quantization.bits <= 4

    def packed(stage: TransformersRankModel, names: list[str]) -> PackedWeight | None:
        origins = [reader.names.origins[name] for name in names if name in reader.names.origins]
        if not is_quantized or len(origins) != 1 or names[0] in source.given or names[0] in kept_plain:
            return None
        modules = [stage.model.get_submodule(name.rpartition(".")[0]) for name in names]
        leaf, weight = names[0].rpartition(".")[2], None
        shape = getattr(modules[0], leaf).shape
        if stage.skeleton.is_in_layer(names[0]):
            converts = quantizer and leaf in packing.quantized_leaves(modules[0])
            if has_4_bits or not converts:
                weight = packing.as_stored(origins[0], reader.tensors, shape)
            if quantizer and converts and not weight:
                return packing.as_quantized(origins[0], reader.tensors, modules[0], shape, quantizer)
        usual = leaf == "weight" and {type(module) for module in modules} <= {nn.Linear, nn.Embedding}
        if weight is None and usual and stage.skeleton.dtype == torch.float32:
            weight = packing.in_16_bits(origins[0], reader.tensors)
        return weight if weight and weight.shape == shape else None

    def fill(stage: TransformersRankModel, aliases: list[list[str]]) -> None:
        model, dtype, plain = stage.model, stage.skeleton.dtype, []
        reader.narrow_to_own_experts(stage, aliases)
        for names in aliases:
            if not (weight := packed(stage, names)):
                plain.append(names)
                continue
            for name in names:
                path, _, leaf = name.rpartition(".")
                own = torch.float32 if in_fp32(model, dtype, name) else dtype
                packing.hold(model.get_submodule(path), leaf, weight, own)
        reader.fill(stage, plain)

    return fill


class _Reader:
    def __init__(self, source: ModelSource, one_by_one: bool = False) -> None:
        self._source, self._one_by_one = source, one_by_one
        whole = meta_model(source.config, torch.float32)
        self.names = StoredNames(whole, source.tensors)
        self._unused = UnusedTensors(source, whole, self.names)
        self.tensors = self._unused.checked()
        self._own_experts = own_experts.OwnExperts(self.tensors)
        transposed = [f"{name}.weight" for name, it in whole.named_modules() if isinstance(it, Conv1D)]
        for key in self.names.keys_for(transposed):
            if isinstance(weight := self.tensors[key], StoredWeight) and weight.is_linear:
                self.tensors[key] = weight.transposed()

    def fill(self, stage: TransformersRankModel, aliases: list[list[str]]) -> None:
        self.narrow_to_own_experts(stage, aliases)
        self._fill(stage, aliases)
        self._unused.check_shards()

    def narrow_to_own_experts(self, stage: TransformersRankModel, aliases: list[list[str]]) -> None:
        for name in sorted({names[0] for names in aliases} & stage.divided):
            if name in self._source.given:
                raise JobError(f"The adapter replaces {name}, which parallel.ep divides. Merge it first.")
            if origin := self.names.origins.get(name):
                count = len(stage.model.get_parameter(name)) * stage.experts.size
                self._own_experts.narrow(name, origin, stage.experts.of(count), count)

    def _fill(self, stage: TransformersRankModel, aliases: list[list[str]]) -> None:
        model, source = stage.model, self._source
        given = [names for names in aliases if names[0] in source.given]
        from_tensors(source.given)(stage, given)
        aliases = [names for names in aliases if names not in given and not self._streams(stage, names)]
        if not aliases:
            return
        wanted = {name for names in aliases for name in names}
        settings = LoadStateDictConfig(
            dtype=stage.skeleton.dtype, weight_mapping=get_model_conversion_mapping(model)
        )
        # The loader tries every rule on every key that it gets, and a large model has 100,000.
        stored = {key: self.tensors[key] for key in self.names.keys_for(wanted)}
        with _only(model, wanted):
            report, _ = convert_and_load_state_dict_in_model(model, stored, settings)
        for name, shape, expected in sorted(report.mismatched_keys):
            raise JobError(
                f"{source.name} does not match its config.json: {name} has the shape {list(shape)}, "
                f"not {list(expected)}."
            )
        tensors = model.state_dict(keep_vars=True)
        for names in aliases:
            found = [tensors[name] for name in names if not tensors[name].is_meta]
            if not found:
                cause = report.conversion_errors.get(names[0], "").strip().partition("\n")[0]
                raise JobError(
                    f"The weights of {source.name} lack {names[0]}. Is it a whole language model? {cause}"
                )
            if not all(torch.equal(found[0], other) for other in found[1:]):
                raise JobError(
                    f"{source.name} ties {' and '.join(names)}, but stores different values for them. "
                    "Set tie_word_embeddings to false in its config.json."
                )
            assign(model, names, found[0])

    def _streams(self, stage: TransformersRankModel, names: list[str]) -> bool:
        """Reads a large tensor straight to the device, if its form allows."""
        owner, _, leaf = names[0].rpartition(".")
        like = getattr(stage.model.get_submodule(owner), leaf)
        origins = [self.names.origins[name] for name in names if name in self.names.origins]
        if len(origins) != 1 or not isinstance(like, nn.Parameter):
            return False
        # Each call of transformers' loader takes longer than reading a small tensor does.
        if not (streaming.is_large(like) or (self._one_by_one and like.ndim and not origins[0].converter)):
            return False
        tensor = streaming.read_in_slices(origins[0], self.tensors, like, stage.device)
        if tensor is not None:
            assign(stage.model, names, nn.Parameter(tensor, False))
        return tensor is not None


def assign(model: nn.Module, names: list[str], tensor: Tensor | None) -> None:
    for name in names:
        owner, _, leaf = name.rpartition(".")
        setattr(model.get_submodule(owner), leaf, tensor)


@contextlib.contextmanager
def _only(model: nn.Module, names: set[str]) -> Iterator[None]:
    """Hides all other tensors for a while, since transformers' loader would read them too."""
    others = {name: tensor for name, tensor in model.state_dict(keep_vars=True).items() if name not in names}
    assign(model, list(others), None)
    try:
        yield
    finally:
        for name, tensor in others.items():
            assign(model, [name], tensor)
