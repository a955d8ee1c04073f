"""Puts what was trained into the base's weights, a tensor at a time, and a few experts at a time."""

import itertools
from collections import ChainMap
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from stagerun.models.adapters.tuning import Tuning
from stagerun.models.cut.skeleton import Route, Skeleton, find_layers
from stagerun.models.cut.transformers_model import TransformersRankModel
from stagerun.models.experts.share import ALL, Share, expert_count
from stagerun.models.quantization.stored import StoredWeight
from stagerun.models.weights.export.exporter import Exporter
from stagerun.models.weights.export.rounding import Gather, Rounding, choose_rounding
from stagerun.models.weights.loading import own_experts, packing
from stagerun.models.weights.loading.fill import Fill, assign, empty_units, from_source
from stagerun.spec.origin import INITIAL_MODEL

VALUES_IN_A_RUN = 2**26
"""A stack of experts that has more is merged in runs of experts."""


@dataclass(frozen=True)
class Merge:
    tuning: Tuning
    trained: Mapping[str, Tensor]
    """This rank's share."""
    layout: tuple[list[range], list[int]] | None = None
    """The cut, and the stages that this rank merges. By default it merges the whole model."""
    experts: Share = ALL

    def exporter(
        self,
        usual: Exporter,
        precision: str | None = None,
        gather: Gather = lambda own: [own],
        more: Iterable[tuple[str, Tensor]] = (),
    ) -> Exporter:
        """The one that keeps what was learnt, for model.export_dtype=auto.

        `precision` is the run's. `more` has any further trained values.
        """
        tuning = self.tuning
        if usual.keys.export_dtype != "auto":
            return usual
        changed: Iterable[tuple[str, Tensor]] = self.trained.items()
        if tuning.adapter:
            exact = usual.with_rounding(Rounding(torch.float32))
            changed = self.tensors(exact, lambda name: tuning.changes(name) or name in tuning.replaced)
        narrowed = (
            tensor
            for name, tensor in itertools.chain(changed, more)
            if usual.dtypes.get(name, usual.dtype) == usual.dtype
        )
        # An adapter computes beside the weights, so no run has ever used their rounded sum.
        computed_rounded = precision == "bf16" and not tuning.adapter
        return usual.with_rounding(choose_rounding(usual.dtype, narrowed, computed_rounded, gather))

    def tensors(
        self, exporter: Exporter, reads: Callable[[str], bool] = lambda name: True
    ) -> Iterator[tuple[str, Tensor]]:
        """Those of `trained`, and the frozen ones that it `reads`. A stack may come as several runs.

        Frozen tensors are read from the source again, since a job may hold them rounded. With a share of the
        experts, it gives only that part of each stack, and only the first share reads the other tensors.
        """
        tuning, source = self.tuning, exporter.source
        cut, stages = self.layout or ([range(len(find_layers(tuning.model)[1]))], [0])
        if not stages:
            return
        runs = self._runs(exporter)
        skeleton = Skeleton(source.config, torch.float32, Route("eager"))
        stage = TransformersRankModel(skeleton, cut, stages, torch.device("cpu"), 1, experts=runs[0])
        fill = from_source(source, one_by_one=True)
        for prefix, _, aliases in empty_units(stage):
            for names in aliases:
                name, is_stack = names[0], names[0] in stage.divided
                # `Exporter.finish` copies those, along with the towers.
                is_copied = source.has_towers and not (prefix or tuning.changes(name) or name in source.given)
                is_ours = is_stack or (stage.owns(name) and not self.experts.rank)
                if name in self.trained:
                    yield name, self.trained[name]
                elif is_ours and reads(name) and not (is_copied or name in tuning.trained):
                    yield from self._merged(exporter, stage, fill, names, runs if is_stack else [ALL])

    def _merged(
        self,
        exporter: Exporter,
        stage: TransformersRankModel,
        fill: Fill,
        names: list[str],
        runs: Sequence[Share],
    ) -> Iterator[tuple[str, Tensor]]:
        tuning, name = self.tuning, names[0]
        path, _, leaf = name.rpartition(".")
        module: Any = stage.model.get_submodule(path)
        empty = getattr(module, leaf)
        is_quantized = name not in tuning.kept_plain and leaf in packing.quantized_leaves(module)
        quantizer = _quantizer(exporter) if stage.skeleton.is_in_layer(name) and is_quantized else None
        # An initial model is stored in fp32, with an earlier run's update in it.
        holds_update = exporter.is_stochastic and exporter.source.name.endswith(f"/{INITIAL_MODEL}")
        is_wide = tuning.changes(name) or quantizer or holds_update or name in tuning.replaced
        if isinstance(empty, nn.Parameter) and not is_wide:
            empty.data = empty.data.to(exporter.dtypes[name])
        # Every run needs the same matrices, so they are read once.
        matrices = tuning.adapter.matrices(path, leaf, self.trained) if tuning.adapter else {}
        for run in runs:
            if run.size > 1:
                stage.experts = module.share = run
            fill(stage, [names])
            if quantizer and not _is_stored_in_4_bits(exporter, names):
                packing.round_as_quantized(module, leaf, quantizer)
            tuning.merge_into(module, name, ChainMap(matrices, self.trained))  # type: ignore[arg-type]
            merged = exporter.rounded(name, getattr(module, leaf), run.rank * empty.numel())
            assign(stage.model, names, empty)
            yield name, merged

    def _runs(self, exporter: Exporter) -> list[Share]:
        """This rank's experts, in as few equal parts as are small enough."""
        own, stacks, origins = self.experts, exporter.stacks, exporter.names.origins
        count, parts = expert_count(self.tuning.model), 1
        if stacks and all(
            name in origins
            and name not in self.tuning.replaced
            and own_experts.is_divisible(origins[name], count)
            for name in stacks
        ):
            count, values = count // own.size, max(it.numel() for it in stacks.values()) // own.size
            parts = next(
                (it for it in range(1, count) if not count % it and values <= it * VALUES_IN_A_RUN), count
            )
        return [Share(own.rank * parts + part, own.size * parts) for part in range(parts)]


def _quantizer(exporter: Exporter) -> packing.Quantizer | None:
    """If the run had one, its adapter has learnt to correct those values, and not the original ones."""
    method = recorded.quantize if (recorded := exporter.source.exported_format) else "none"
    return None if method == "none" else packing.Quantizer(method, exporter.device)


def _is_stored_in_4_bits(exporter: Exporter, names: list[str]) -> bool:
    """model.quantize leaves such a weight as it is."""
    quantization, tensors = exporter.source.quantization, exporter.source.tensors
    if not quantization or quantization.bits > 4:
        return False
    return all(isinstance(tensors[key], StoredWeight) for key in exporter.names.keys_for(names))
