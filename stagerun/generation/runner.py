"""Runs batches on one of this rank's stages, with the cache of its own layers."""

import contextlib
import functools
from collections.abc import Callable, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from stagerun.common.transfer import integers_on
from stagerun.data.images.image import Images
from stagerun.data.samples import Pack, Sample
from stagerun.generation import drafts
from stagerun.generation.graphs import Graphs, never_waits, padded_size
from stagerun.generation.plan import BatchPlan, fill_in
from stagerun.models.capture import Watch
from stagerun.models.cut.rank_model import Work
from stagerun.models.cut.transformers_model import TransformersRankModel
from stagerun.models.kernels import trial
from stagerun.models.kv_cache import BatchLayout, DecodeBatch, KVCache, PromptChunk
from stagerun.models.vision.segments import Segment

Capturing = Callable[[Pack], contextlib.AbstractContextManager[Watch | None]]
"""It is entered around the forward pass of a sequence whose activations are captured."""

# For fewer rows, reading the head's weights takes longer than the arithmetic.
_LEAST_PREDICTORS = 128
# A batch with more prompt tokens keeps a GPU busy anyway, and a graph would hold its activations for good.
_MOST_IN_A_GRAPH = 2048
_WARM_UP_ROWS, _WARM_UP_LENGTH = 25, 8
_ZERO = np.zeros(1, np.int64)
_ONE_TOKEN = BatchLayout([PromptChunk(0, 0, 1, 1)], _ZERO, _ZERO)


class StageRunner:
    """Without `use_cache`, each batch is one whole sequence."""

    def __init__(self, model: TransformersRankModel, stage: int, capturing: Capturing | None) -> None:
        self._model, self._capturing = model, capturing
        self.stage, self.is_last = stage, stage == model.count - 1
        self.cache: KVCache | None = None
        self._graphs: Graphs | None = None
        self._pads = False
        self._prompts: dict[int, Sample] = {}
        """By slot, those that have images."""

    @torch.no_grad()
    def trial_cache(self) -> KVCache:
        """Runs one token through a tiny cache, which then shows what the layers keep."""
        cache = KVCache(1, 1, 0, self._model.device)
        self._model(self.stage, Work(DecodeBatch(cache, _ONE_TOKEN)), *self._blanks())
        return cache

    def use_cache(self, cache: KVCache, tried: KVCache, batch_tokens: int, uses_graphs: bool) -> None:
        """If it has this cache already, it keeps its graphs."""
        model, is_new, self.cache = self._model, cache is not self.cache, cache
        # A layer that reads the batch on the host would be compiled again for each length.
        if tried.forbids_compiling or tried.reads_chunks:
            model.forget_compiled_layers()
        # Allocated during the first batch, each layer's would take the memory that its activations had freed.
        for (keys, values), window in zip(tried.layers, tried.windows, strict=True) if is_new else ():
            cache.add_layer(keys, values, window)
        if tried.reads_chunks or not is_new:
            return
        # Sharded replicas must all run their layers as often, but may differ in which are compiled.
        if model.layer_runner.compiled and trial.runs_on(model.device) and not model.sharded:
            self._warm_up()
        # oneDNN keeps a kernel for each shape in bf16, and memory would creep up.
        self._pads = model.device.type == "cpu" and model.skeleton.dtype == torch.bfloat16
        if uses_graphs and not model.gives_losses and never_waits(self.trial_cache):
            most = padded_size(min(batch_tokens, _MOST_IN_A_GRAPH) + cache.slots)
            self._graphs = Graphs(model.device, most, _most_predictors(cache) if self.is_last else most)

    def release(self) -> None:
        if self._graphs:
            self._graphs.release()
        self.cache, self._graphs, self._pads = None, None, False

    @property
    def has_graphs(self) -> bool:
        return self._graphs is not None and not Graphs.failed

    @torch.no_grad()
    def run(self, plan: BatchPlan, received: list[Tensor], sampled: Tensor | None = None) -> list[Tensor]:
        """What the next stage gets. On the last: the logits to sample from, or the targets' losses.

        `sampled` has the tokens that a plan which was made ahead still lacks.
        """
        model, cache = self._model, self.cache
        if not len(plan.tokens):
            if model.runs_in_step and cache:
                self.trial_cache()
            elif model.runs_in_step:
                self._run_whole(_ONE_TOKEN, None, (), self._blanks())
            return []
        targets = plan.targets if model.gives_losses else None
        untiled = 1 if model.device.type == "cpu" else 1 + drafts.LONGEST_DRAFT
        layout = BatchLayout(plan.chunks, plan.tokens, plan.predictors, targets, untiled)
        if plan.captured_row is not None:
            return self._run_whole(layout, plan.captured_row, plan.captured_images, received)
        segments = self._segments(plan) if model.images else []
        if not cache:
            return self._run_whole(layout, None, segments[0].document.images if segments else (), received)
        cache.assign(plan.assigned)
        cache.copy(plan.copies)
        count, wanted = len(layout.tokens), len(layout.predictors)
        size, rows = padded_size(count), wanted if self.is_last else count
        graphs = self._graphs if self._graphs and size <= self._graphs.most_tokens and not segments else None
        if graphs:
            # Most of a prompt's tokens need no logits. Only the last stage has graphs that differ in this.
            predictors = max(_LEAST_PREDICTORS, 1 << (wanted - 1).bit_length()) if self.is_last else size
            layout = layout.padded(size, min(size, _most_predictors(cache), predictors), cache.slots)
        elif self._pads:
            layout = layout.padded(size, padded_size(wanted), cache.slots)
            received = [F.pad(it.movedim(0, -1), (0, size - count)).movedim(-1, 0) for it in received]
        integers = integers_on(model.device, layout.integers())
        if sampled is not None:
            fill_in(layout.split(integers)[1], sampled)
        if not graphs:
            return [it[:rows] for it in self._forward(cache, layout, integers, received, segments)]
        outputs = graphs.run(functools.partial(self._forward, cache), layout, integers, received, rows)
        # A send may still be under way when the next batch runs.
        return outputs if self.is_last else [it.clone() for it in outputs]

    @torch.no_grad()
    def _warm_up(self) -> None:
        """Compiles and tries the layers. On a real batch, the stages would do so one after another."""
        rows, length, count = _WARM_UP_ROWS, _WARM_UP_LENGTH, _WARM_UP_ROWS * _WARM_UP_LENGTH
        cache, received = KVCache(rows, length, rows, self._model.device), self._blanks(count)
        cache.assign(np.array([(slot, 0, slot + 1) for slot in range(rows)]))
        for hidden in received[:1]:
            # Small values, so that the residual connection does not hide what a layer adds.
            hidden.copy_(0.02 * torch.randn(hidden.shape, generator=torch.Generator().manual_seed(0)))
        chunks = [PromptChunk(slot, 0, length, length) for slot in range(rows)]
        layout = BatchLayout(chunks, np.arange(count) % length, _ZERO)
        self._model(self.stage, Work(DecodeBatch(cache, layout)), *received)

    def _segments(self, plan: BatchPlan) -> list[Segment]:
        """The chunks that an image lies in or after. It notes the plan's new sequences first."""
        assert self._model.images
        for it in plan.admissions:
            self._prompts.pop(it.slot, None)
            if it.images:
                self._prompts[it.slot] = Sample(it.tokens, it.tokens < 0, it.row, images=it.images)
            if self.cache and self._model.images.has_axes:
                offset = self._model.images.offset_after(self._prompts[it.slot]) if it.images else 0
                self.cache.position_offsets[it.slot].fill_(offset)
        found, at = [], 0
        for slot, start, length, _ in plan.chunks.tolist():
            if (prompt := self._prompts.get(slot)) is not None and start < prompt.images[-1].end:
                found.append(Segment(prompt, range(start, start + length), at, slot))
            at += length
        return found

    def _forward(
        self,
        cache: KVCache,
        layout: BatchLayout,
        integers: Tensor,
        received: list[Tensor],
        segments: Sequence[Segment] = (),
    ) -> list[Tensor]:
        output = self._model(self.stage, Work(DecodeBatch(cache, layout, integers, segments)), *received)
        return [output] if self.is_last else list(output)

    def _run_whole(
        self, layout: BatchLayout, captured_row: int | None, images: Images, received: list[Tensor]
    ) -> list[Tensor]:
        length = len(layout.tokens)
        pack = Pack(layout.tokens, np.zeros(length, bool), (length,), (captured_row or 0,), images=images)
        capturing = None if captured_row is None else self._capturing
        with capturing(pack) if capturing else contextlib.nullcontext() as watch:
            output = self._model(self.stage, Work(pack, predictors=layout.predictors, watch=watch), *received)
        return [output] if self.is_last else [it[:length] for it in output]

    def _blanks(self, tokens: int = 1) -> list[Tensor]:
        model = self._model
        likes = () if self.stage == 0 else model.boundary(self.stage - 1)
        return [like.new_zeros(tokens, *like.shape[1:], device=model.device) for like in likes]


def _most_predictors(cache: KVCache) -> int:
    return cache.slots + drafts.MOST_TOKENS
