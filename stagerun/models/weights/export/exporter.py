"""Writes a folder that plain `from_pretrained` opens, a shard at a time."""

import contextlib
import json
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import revert_weight_conversion

from stagerun.common.errors import JobError
from stagerun.models.cut.skeleton import find_layers, in_fp32, meta_model
from stagerun.models.experts.share import stack_shapes
from stagerun.models.families.base import family_of
from stagerun.models.quantization.stored import StoredWeight
from stagerun.models.weights.export.config_file import save_config
from stagerun.models.weights.export.rounding import NAMES, Rounding, rounded_stochastically
from stagerun.models.weights.export.shards import (
    LEAST_SHARD_BYTES,
    Shards,
    StackWriter,
    in_shards,
    write_shard,
)
from stagerun.models.weights.export.side_files import save_side_files
from stagerun.models.weights.names import StoredNames
from stagerun.models.weights.source import ModelSource
from stagerun.spec.job import Model

# A shard is held whole while it is written, so it is a small part of what its rank holds anyway.
_SHARDS_FOR_EACH_WRITER, _MOST_SHARD_BYTES = 8, 2**31
_CPU = torch.device("cpu")
_DTYPES = {name: dtype for dtype, name in NAMES.items()}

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
        self.source, self.keys, self.device, self.rounding = source, keys, device, rounding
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
        if self.copies_the_rest and (name := self.names.not_reversible()):
            raise JobError(
                f"transformers cannot save {name} in the form that {source.name} stores it in. Load the "
                "model, save it with save_pretrained, and train that copy."
            )

    @property
    def shapes(self) -> dict[str, torch.Size]:
        """What a whole model holds, layer by layer, with a tied tensor under its first name."""
        distinct = dict(self._model.named_parameters()) | dict(self._model.named_buffers())
        return {name: tensor.shape for name, tensor in self._model.state_dict().items() if name in distinct}

    @cached_property
    def stacks(self) -> dict[str, torch.Size]:
        """The stacks of experts that can be written in runs. None can if one is stored fused with another."""
        targets = (it.target_patterns for it in get_model_conversion_mapping(self._model))
        return {} if any(len(it) > 1 and "experts" in it[0] for it in targets) else stack_shapes(self._model)

    def with_rounding(self, rounding: Rounding) -> "Exporter":
        return Exporter(self.source, self.keys, self.device, rounding)

    def shard_bytes(self, writers: int) -> float:
        share = self._model.num_parameters() * self.dtype.itemsize / writers / _SHARDS_FOR_EACH_WRITER
        return min(_MOST_SHARD_BYTES, max(LEAST_SHARD_BYTES, share))

    def write_shards(
        self, tensors: Iterable[tuple[str, Tensor]], folder: Path, writer: int = 0, writers: int = 1
    ) -> Shards:
        """One of `stacks` may come as consecutive runs of its experts."""
        limit = self.shard_bytes(writers)
        stacks = StackWriter(self.stacks, self.run_as_stored, folder / f"{writer:05d}-runs", limit)

        def whole() -> Iterator[tuple[str, Tensor]]:
            for name, tensor in tensors:
                if name in self.stacks and tensor.shape != self.stacks[name]:
                    stacks.add(name, tensor)
                else:
                    yield name, self.rounded(name, tensor)

        shards: Shards = {}
        for number, shard in enumerate(in_shards(whole(), limit)):
            shards |= write_shard(self._as_stored(shard), folder / f"{writer:05d}-{number:05d}.safetensors")
            shard.clear()
        return shards | stacks.finish()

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
            for number, shard in enumerate(in_shards(rest, 4 * LEAST_SHARD_BYTES)):
                shards = shards | write_shard(shard, folder / f"source-{number:05d}.safetensors")
                shard.clear()
        save_config(self.source, self._model, folder, declared or self.dtype, self.copies_the_rest)
        names = dict(zip(sorted(shards), names_for(len(shards)), strict=True))
        for file, name in names.items():
            if (folder / file).exists():
                (folder / file).rename(folder / name)
        if set(names.values()) - {_ONLY_FILE}:
            total = sum(sum(sizes.values()) for sizes in shards.values())
            files = {key: names[file] for file, sizes in shards.items() for key in sizes}
            index = {"metadata": {"total_size": total}, "weight_map": files}
            (folder / INDEX).write_text(json.dumps(index, indent=2, sort_keys=True))
        save_side_files(self.source, folder, generates=self._model.can_generate())
        return names

    @cached_property
    def names(self) -> StoredNames:
        return StoredNames(self._model, self.source.tensors)

    @cached_property
    def dtypes(self) -> dict[str, torch.dtype]:
        return {
            name: torch.float32 if in_fp32(self._model, self.dtype, name) else tensor.dtype
            for name, tensor in self._model.state_dict().items()
        }

    @property
    def is_stochastic(self) -> bool:
        return bool(self.rounding and self.rounding.is_stochastic)

    def rounded(self, name: str, tensor: Tensor, start: int = 0) -> Tensor:
        """For a run of experts, `start` is how many of the stack's values come before it."""
        if self.is_stochastic:
            return rounded_stochastically(tensor.detach(), self.dtypes[name], name, start)
        return tensor.detach().to("cpu", self.dtypes[name])

    def run_as_stored(self, name: str, run: Tensor, start: int) -> dict[str, Tensor]:
        """As if the run were the whole stack."""
        with self._shaped_like(name, run):
            return self._as_stored({name: self.rounded(name, run, start)})

    @contextlib.contextmanager
    def _shaped_like(self, name: str, run: Tensor) -> Iterator[None]:
        """transformers transposes some stacks unless they have the shape of the model's."""
        stack = self._model.get_parameter(name)
        whole, stack.data = stack.data, stack.data[: len(run)]
        try:
            yield
        finally:
            stack.data = whole

    def _as_stored(self, shard: dict[str, Tensor]) -> dict[str, Tensor]:
        """With the source's own names and layouts, which other tools expect too."""
        source = self.source
        if not self.copies_the_rest:
            reverted = revert_weight_conversion(self._model, shard)
            return {
                family_of(source.config).stored_name(key, source.config): it for key, it in reverted.items()
            }
        stored = self.names.as_stored(shard)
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
        held, names = self._model.state_dict(keep_vars=True), self.names
        # A tied tensor is written under one of its names only.
        done = {id(held[name]) for key in written for name in names.targets.get(key, [key]) if name in held}
        layers = f"{find_layers(self._model)[0]}."
        for key, stored in self.source.tensors.items():
            if any(id(held[name]) in done or name.startswith(layers) for name in names.targets[key]):
                continue
            tensor = stored[...]
            casts = self._casts_copies or isinstance(stored, StoredWeight)
            yield key, tensor.to(self.dtype) if casts and tensor.is_floating_point() else tensor
