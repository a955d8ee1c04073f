"""Writes a folder that plain `from_pretrained` opens, a shard at a time."""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cached_property
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers.core_model_loading import revert_weight_conversion

from stagerun.common.errors import JobError
from stagerun.models.adapters.tuning import Tuning
from stagerun.models.cut.skeleton import Route, Skeleton, find_layers, in_fp32, meta_model
from stagerun.models.cut.transformers_model import TransformersRankModel
from stagerun.models.experts.share import ALL, Share
from stagerun.models.families.base import family_of
from stagerun.models.quantization.stored import StoredWeight
from stagerun.models.weights.export.config_file import save_config
from stagerun.models.weights.export.rounding import (
    NAMES,
    Gather,
    Rounding,
    choose_rounding,
    rounded_stochastically,
)
from stagerun.models.weights.export.side_files import save_side_files
from stagerun.models.weights.loading import packing
from stagerun.models.weights.loading.fill import assign, empty_units, from_source
from stagerun.models.weights.names import StoredNames
from stagerun.models.weights.source import ModelSource
from stagerun.spec.job import Model
from stagerun.spec.origin import INITIAL_MODEL

# A shard is held whole while it is written, so it is a small part of what its rank holds anyway.
_SHARDS_FOR_EACH_WRITER, _LEAST_SHARD_BYTES, _MOST_SHARD_BYTES = 8, 2**27, 2**31
_CPU = torch.device("cpu")
_DTYPES = {name: dtype for dtype, name in NAMES.items()}

Shards = dict[str, dict[str, int]]
"""For each file, the size of each tensor in it."""
INDEX, _ONLY_FILE = "model.safetensors.index.json", "model.safetensors"


def numbered_names(count: int) -> list[str]:
    return [f"model-{number:05d}-of-{count:05d}.safetensors" for number in range(1, count + 1)]


def usual_names(count: int) -> list[str]:
    return [_ONLY_FILE] if count == 1 else numbered_names(count)


class Exporter:
    def __init__(
        self, source: ModelSource, keys: Model, device: torch.device = _CPU, rounding: Rounding | None = None
    ) -> None:
        """`device` quantizes, for a merge of an adapter that has trained on NF4."""
        self._source, self._keys, self._device, self.rounding = source, keys, device, rounding
        if rounding:
            self.dtype = rounding.dtype
        elif keys.export_dtype in _DTYPES:
            self.dtype = _DTYPES[keys.export_dtype]
        else:
            self.dtype = (
                source.stored_dtype() if keys.init == "pretrained" else source.config.dtype or torch.float32
            )
        self._model = meta_model(source.config, self.dtype)
        self.copies_the_rest = source.has_towers and keys.init == "pretrained"
        """Whether the stored tensors that it is not given, such as a vision tower's, come from the source."""
        self._casts_copies = keys.export_dtype in _DTYPES
        if self.copies_the_rest and (name := self._names.not_reversible()):
            raise JobError(
                f"transformers cannot save {name} in the form that {source.name} stores it in. Load the "
                "model, save it with save_pretrained, and train that copy."
            )

    @property
    def shapes(self) -> dict[str, torch.Size]:
        """What a whole model holds, layer by layer, with a tied tensor under its first name."""
        distinct = dict(self._model.named_parameters()) | dict(self._model.named_buffers())
        return {name: tensor.shape for name, tensor in self._model.state_dict().items() if name in distinct}

    def for_update(
        self,
        tuning: Tuning,
        trained: Mapping[str, Tensor],
        cut: list[range],
        stages: list[int],
        precision: str | None = None,
        gather: Gather = lambda own: [own],
        experts: Share = ALL,
    ) -> "Exporter":
        """The one that keeps what was learnt, for model.export_dtype=auto. `precision` is the run's.

        `trained` is this rank's share, and `stages` are those into which it would merge an adapter.
        """
        if self._keys.export_dtype != "auto":
            return self
        changed: Iterable[tuple[str, Tensor]] = ((name, trained[name]) for name in trained)
        if tuning.adapter:
            exact = Exporter(self._source, self._keys, self._device, Rounding(torch.float32))
            changed = exact.merged_tensors(
                tuning,
                trained,
                cut,
                stages,
                lambda name: tuning.changes(name) or name in tuning.replaced,
                experts,
            )
        narrowed = (it for name, it in changed if self._dtypes.get(name, self.dtype) == self.dtype)
        # An adapter computes beside the weights, so no run has ever used their rounded sum.
        computed_rounded = precision == "bf16" and not tuning.adapter
        rounding = choose_rounding(self.dtype, narrowed, computed_rounded, gather)
        return Exporter(self._source, self._keys, self._device, rounding)

    def merged_tensors(
        self,
        tuning: Tuning,
        trained: Mapping[str, Tensor],
        cut: list[range],
        stages: list[int],
        reads: Callable[[str], bool] = lambda name: True,
        experts: Share = ALL,
    ) -> Iterator[tuple[str, Tensor]]:
        """These stages' tensors, one at a time: those of `trained`, and the frozen ones that it `reads`.

        Those are read from the source again, since a run may hold them rounded. With a share of the
        `experts`, it gives only that part of each stack, and only the first share reads the other tensors.
        """
        source = self._source
        if not stages:
            return
        skeleton = Skeleton(source.config, torch.float32, Route("eager"))
        stage = TransformersRankModel(skeleton, cut, stages, _CPU, 1, experts=experts)
        fill = from_source(source, one_by_one=True)
        # An initial model is stored in fp32, with an earlier run's update in it.
        holds_update = self._is_stochastic and source.name.endswith(f"/{INITIAL_MODEL}")
        for prefix, _, aliases in empty_units(stage):
            for names in aliases:
                name, is_changed = names[0], tuning.changes(names[0])
                # `finish` copies those, along with the towers.
                is_copied = source.has_towers and not (prefix or is_changed or name in source.given)
                is_ours = name in stage.divided or (stage.owns(name) and not experts.rank)
                if name in trained:
                    yield name, trained[name]
                elif is_ours and reads(name) and not (is_copied or name in tuning.trained):
                    path, _, leaf = name.rpartition(".")
                    module = stage.model.get_submodule(path)
                    empty = getattr(module, leaf)
                    is_quantized = name not in tuning.kept_plain and leaf in packing.quantized_leaves(module)
                    quantizer = self._quantizer if prefix and is_quantized else None
                    is_wide = is_changed or quantizer or holds_update or name in tuning.replaced
                    if isinstance(empty, nn.Parameter) and not is_wide:
                        empty.data = empty.data.to(self._dtypes[name])
                    fill(stage, [names])
                    if quantizer and not self._is_stored_in_4_bits(names):
                        packing.round_as_quantized(module, leaf, quantizer)
                    tuning.merge_into(module, name, trained)
                    merged = self.rounded(
                        name, getattr(module, leaf), experts.rank if name in stage.divided else 0
                    )
                    assign(stage.model, names, empty)
                    yield name, merged

    def write_shards(
        self, tensors: Iterable[tuple[str, Tensor]], folder: Path, writer: int = 0, writers: int = 1
    ) -> Shards:
        share = self._model.num_parameters() * self.dtype.itemsize / writers / _SHARDS_FOR_EACH_WRITER
        limit = min(_MOST_SHARD_BYTES, max(_LEAST_SHARD_BYTES, share))
        shards: Shards = {}
        for number, shard in enumerate(_in_shards(self._cast(tensors), limit)):
            shards |= write_shard(self.as_stored(shard), folder / f"{writer:05d}-{number:05d}.safetensors")
            shard.clear()
        return shards

    def finish(
        self,
        shards: Shards,
        folder: Path,
        declared: torch.dtype | None = None,
        names_for: Callable[[int], list[str]] = usual_names,
    ) -> dict[str, str]:
        """Gives every writer's shards their final names, and adds the index, the config and the tokenizer.

        `declared` is the dtype for the config, if that is not the tensors' own. Returns each shard's
        final name. Those that are not in `folder` are left for their writers to rename.
        """
        if self.copies_the_rest:
            rest = self._rest({key for sizes in shards.values() for key in sizes})
            for number, shard in enumerate(_in_shards(rest, 4 * _LEAST_SHARD_BYTES)):
                shards = shards | write_shard(shard, folder / f"source-{number:05d}.safetensors")
                shard.clear()
        save_config(self._source, self._model, folder, declared or self.dtype, self.copies_the_rest)
        names = dict(zip(sorted(shards), names_for(len(shards)), strict=True))
        for file, name in names.items():
            if (folder / file).exists():
                (folder / file).rename(folder / name)
        if set(names.values()) - {_ONLY_FILE}:
            total = sum(sum(sizes.values()) for sizes in shards.values())
            files = {key: names[file] for file, sizes in shards.items() for key in sizes}
            index = {"metadata": {"total_size": total}, "weight_map": files}
            (folder / INDEX).write_text(json.dumps(index, indent=2, sort_keys=True))
        save_side_files(self._source, folder, generates=self._model.can_generate())
        return names

    @cached_property
    def _names(self) -> StoredNames:
        return StoredNames(self._model, self._source.tensors)

    @cached_property
    def _dtypes(self) -> dict[str, torch.dtype]:
        return {
            name: torch.float32 if in_fp32(self._model, self.dtype, name) else tensor.dtype
            for name, tensor in self._model.state_dict().items()
        }

    def _cast(self, tensors: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
        for name, tensor in tensors:
            yield name, self.rounded(name, tensor)

    @property
    def _quantizer(self) -> packing.Quantizer | None:
        """If the run had one, its adapter has learnt to correct those values, and not the original ones."""
        method = recorded.quantize if (recorded := self._source.exported_format) else "none"
        return None if method == "none" else packing.Quantizer(method, self._device)

    def _is_stored_in_4_bits(self, names: list[str]) -> bool:
        """model.quantize leaves such a weight as it is."""
        quantization, tensors = self._source.quantization, self._source.tensors
        if not quantization or quantization.bits > 4:
            return False
        return all(isinstance(tensors[key], StoredWeight) for key in self._names.keys_for(names))

    @property
    def _is_stochastic(self) -> bool:
        return bool(self.rounding and self.rounding.is_stochastic)

    def rounded(self, name: str, tensor: Tensor, share: int = 0) -> Tensor:
        """For a part of a stack of experts, `share` is how many such parts come before it."""
        if self._is_stochastic:
            return rounded_stochastically(tensor.detach(), self._dtypes[name], name, share * tensor.numel())
        return tensor.detach().to("cpu", self._dtypes[name])

    def as_stored(self, shard: dict[str, Tensor]) -> dict[str, Tensor]:
        """With the source's own names and layouts, which other tools expect too."""
        source = self._source
        if not self.copies_the_rest:
            reverted = revert_weight_conversion(self._model, shard)
            return {
                family_of(source.config).stored_name(key, source.config): it for key, it in reverted.items()
            }
        stored = self._names.as_stored(shard)
        for key, tensor in stored.items():
            # transformers reads some stacked experts either way round, and would save them its own way.
            if (
                tensor.ndim == 3
                and key in source.tensors
                and source.tensors[key].shape[1:] != tensor.shape[1:]
            ):
                stored[key] = tensor.mT
        return stored

    def _rest(self, written: set[str]) -> Iterator[tuple[str, Tensor]]:
        held, names = self._model.state_dict(keep_vars=True), self._names
        # A tied tensor is written under one of its names only.
        done = {id(held[name]) for key in written for name in names.targets.get(key, [key]) if name in held}
        layers = f"{find_layers(self._model)[0]}."
        for key, stored in self._source.tensors.items():
            if any(id(held[name]) in done or name.startswith(layers) for name in names.targets[key]):
                continue
            tensor = stored[...]
            casts = self._casts_copies or isinstance(stored, StoredWeight)
            yield key, tensor.to(self.dtype) if casts and tensor.is_floating_point() else tensor


def _in_shards(tensors: Iterable[tuple[str, Tensor]], limit: float) -> Iterator[dict[str, Tensor]]:
    """A layer stays in one shard, since its tensors may be stored fused."""
    shard: dict[str, Tensor] = {}
    size, last_layer = 0, None
    for name, tensor in tensors:
        layer = re.sub(r"(\.\d+\.).*", r"\1", name)
        if size >= limit and layer != last_layer:
            yield shard
            shard, size = {}, 0
        shard[name] = tensor
        size, last_layer = size + tensor.nbytes, layer
    if shard:
        yield shard


def write_shard(tensors: dict[str, Tensor], file: Path) -> Shards:
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, file, {"format": "pt"})
    return {file.name: {name: tensor.nbytes for name, tensor in tensors.items()}}
