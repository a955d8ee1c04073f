"""Runs batches on this rank's stage, with the cache of its own layers."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from stagerun.data.samples import Pack
from stagerun.infer.generation import graphs
from stagerun.infer.generation.graphs import Graphs, never_waits, padded_size
from stagerun.infer.generation.plan import NO_TARGET, DecodePlan
from stagerun.models.cut.rank_model import Work
from stagerun.models.cut.transformers_model import TransformersRankModel
from stagerun.models.kv_cache import BatchLayout, DecodeBatch, KVCache, PromptChunk
from stagerun.telemetry.activation_writer import ActivationWriter

_ZERO = np.zeros(1, np.int64)
_ONE_TOKEN = BatchLayout([PromptChunk(0, 0, 1, 1)], _ZERO, _ZERO)


class DecodeRunner:
    """Without `use_cache`, each batch is one whole row."""

    def __init__(self, stage: TransformersRankModel, activation_writer: ActivationWriter) -> None:
        self._stage, self._activation_writer = stage.eval(), activation_writer
        self._cache: KVCache | None = None
        self._graphs: Graphs | None = None
        self._pads = False

    @torch.no_grad()
    def trial_cache(self) -> KVCache:
        """One that a single token has run through, which shows what the layers keep."""
        cache = KVCache(1, 1, 0, self._stage.device)
        self._stage(self._stage.stages[0], Work(DecodeBatch(cache, _ONE_TOKEN)), *self._blanks())
        return cache

    def use_cache(self, cache: KVCache, trial: KVCache, most_tokens: int, is_static: bool) -> None:
        """`is_static` says that the weights stay in place, and that no hook looks at a pass."""
        stage, self._cache = self._stage, cache
        if trial.has_shared_layers or trial.needs_pieces:
            # Compiled, the first would hide that its keys are an earlier layer's, and the second would be
            # compiled again for each length.
            stage.forget_compiled_layers()
        if trial.needs_pieces:
            return
        # oneDNN keeps a kernel for each shape in bf16, and memory would creep up.
        self._pads = stage.device.type == "cpu" and stage.skeleton.dtype == torch.bfloat16
        if (
            graphs.runs_on(stage.device)
            and is_static
            and not stage.gives_losses
            and never_waits(self.trial_cache)
        ):
            most = padded_size(most_tokens)
            self._graphs = Graphs(self._forward, stage.device, most, cache.slots if stage.is_last else most)

    @property
    def has_graphs(self) -> bool:
        return self._graphs is not None

    @torch.no_grad()
    def run(self, plan: DecodePlan, received: list[Tensor]) -> list[Tensor]:
        """What the next stage gets. On the last: the logits to draw from, or the targets' losses."""
        stage, cache = self._stage, self._cache
        if not plan.steps:
            # Sharded replicas must all run their layers as often.
            if stage.sharded and cache:
                self.trial_cache()
            elif stage.sharded:
                self._run_whole(_ONE_TOKEN, 0, False, self._blanks())
            return []
        layout = _layout_of(plan)
        if not cache or plan.recorded:
            return self._run_whole(layout, plan.steps[0].row, plan.recorded, received)
        cache.assign(plan.assigned)
        cache.copy(plan.copies)
        count, wanted = len(layout.tokens), len(layout.predictors)
        if self._graphs:
            size = padded_size(count)
            outputs = self._graphs.run(layout.padded(size, min(size, cache.slots), cache.slots), received)
            # A send may still be under way when the next batch runs.
            return [outputs[0][:wanted]] if stage.is_last else [it[:count].clone() for it in outputs]
        if self._pads:
            layout = layout.padded(size := padded_size(count), padded_size(wanted), cache.slots)
            received = [F.pad(it.movedim(0, -1), (0, size - count)).movedim(-1, 0) for it in received]
        return [it[: wanted if stage.is_last else count] for it in self._forward(layout, None, received)]

    def _forward(self, layout: BatchLayout, integers: Tensor | None, received: list[Tensor]) -> list[Tensor]:
        assert self._cache
        stage = self._stage
        output = stage(stage.stages[0], Work(DecodeBatch(self._cache, layout, integers)), *received)
        return [output] if stage.is_last else list(output)

    def _run_whole(
        self, layout: BatchLayout, row: int, recorded: bool, received: list[Tensor]
    ) -> list[Tensor]:
        stage, length = self._stage, len(layout.tokens)
        pack = Pack(layout.tokens, np.zeros(length, bool), (length,), (row,))
        [watch] = self._activation_writer.watches("infer", row, [pack]) if recorded else [None]
        output = stage(stage.stages[0], Work(pack, predictors=layout.predictors, watch=watch), *received)
        self._activation_writer.flush()
        return [output] if stage.is_last else [it[:length] for it in output]

    def _blanks(self) -> list[Tensor]:
        stage = self._stage
        likes = () if stage.is_first else stage.boundary(stage.stages[0] - 1)
        return [torch.zeros_like(like[:1], device=stage.device) for like in likes]


def _layout_of(plan: DecodePlan) -> BatchLayout:
    pieces = [PromptChunk(*step[:4]) for step in plan.steps]
    if len(plan.targets):
        predictors = np.flatnonzero(plan.targets != NO_TARGET)
        return BatchLayout(pieces, plan.tokens, predictors, plan.targets[predictors])
    ends = np.cumsum([step.length for step in plan.steps]) - 1
    return BatchLayout(pieces, plan.tokens, ends[[bool(step.draws) for step in plan.steps]])
