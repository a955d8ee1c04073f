"""Runs the decode batches of generation on this rank's stage, with the caches of its own layers."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from stagerun.data.samples import Pack
from stagerun.errors import JobError
from stagerun.infer.generation.sampling import choose
from stagerun.infer.generation.scheduler import DecodePlan, Step
from stagerun.models.cut.rank_model import Work
from stagerun.models.cut.transformers_model import TransformersRankModel
from stagerun.models.kv_cache import DecodeBatch, KVCache, PromptChunk
from stagerun.runtime.setup import Setup

_ONE_TOKEN = DecodePlan([Step(0, 0, 1, 1, 0, False)], np.zeros(1, np.int64))


class DecodeRunner:
    def __init__(
        self, setup: Setup, stage: TransformersRankModel, positions: int, caches: bool, room: float
    ) -> None:
        """`room` has the bytes that are left for the cache."""
        self._job, self._activation_writer, self._stage = setup.job, setup.activation_writer, stage.eval()
        self._caches = [KVCache(1, 1)] if caches else []
        self.slots = self._count_slots(setup, positions, room) if caches else 1
        """The rows in a group."""
        if caches:
            self._caches = [KVCache(self.slots, positions) for _ in range(setup.mesh.pipeline_size)]

    @torch.no_grad()
    def run(self, plan: DecodePlan, group: int, received: list[Tensor]) -> Any:
        """The tensors for the next stage, or on the last stage the logits of the steps that draw."""
        stage, [index] = self._stage, self._stage.stages
        if not plan.steps:
            # Sharded replicas must all run their layers as often.
            return self._trial(KVCache(1, 1)) if stage.sharded else torch.empty(0)
        ends = np.cumsum([step.length for step in plan.steps]) - 1
        predictors = ends[[bool(step.draws) for step in plan.steps]]
        if self._caches and not plan.recorded:
            pieces = [PromptChunk(*step[:4]) for step in plan.steps]
            decode_batch = DecodeBatch(self._caches[group], pieces, plan.tokens, stage.device)
            return stage(index, Work(decode_batch, predictors=predictors), *received)
        [step] = plan.steps
        pack = Pack(plan.tokens, np.zeros(step.length, bool), (step.length,), (step.row,))
        [watch] = self._activation_writer.watches("infer", step.row, [pack]) if plan.recorded else [None]
        output = stage(index, Work(pack, predictors=predictors, watch=watch), *received)
        self._activation_writer.flush()
        return output[: step.length] if stage.is_last else tuple(it[: step.length] for it in output)

    def draw(self, plan: DecodePlan, logits: Tensor) -> np.ndarray:
        keys = self._job.infer
        if not (places := [(step.row, step.start + step.length) for step in plan.steps if step.draws]):
            return np.empty(0, np.int64)
        return (
            choose(logits, places, keys, self._job.train.seed if keys.seed is None else keys.seed)
            .cpu()
            .numpy()
        )

    def _trial(self, cache: KVCache) -> Any:
        stage, caches = self._stage, self._caches
        likes = () if stage.is_first else stage.boundary(stage.stages[0] - 1)
        received = [torch.zeros_like(like[:1], device=stage.device) for like in likes]
        self._caches = [cache] if caches else []
        output = self.run(_ONE_TOKEN, 0, received)
        self._caches = caches
        return output

    def _count_slots(self, setup: Setup, positions: int, room: float) -> int:
        keys, mesh, cache = self._job.infer, setup.mesh, KVCache(1, 1)
        self._trial(cache)
        row = cache.bytes_for_a_row(positions)
        gigabytes_a_row = max(mesh.gather(row)) / 2**30
        wanted = -(-keys.rows_in_flight // mesh.pipeline_size)
        slots = min(wanted, int(keys.cache_gb / max(gigabytes_a_row, 1e-12)) // mesh.pipeline_size)
        if not slots:
            raise JobError(
                f"One row for each stage, of up to {positions:,} tokens, needs a cache of "
                f"{gigabytes_a_row * mesh.pipeline_size:.3g} GB. Raise infer.cache_gb, or lower "
                "infer.max_new_tokens."
            )
        why = ", as many as infer.cache_gb holds" if slots < wanted else ""
        fitting = min(mesh.gather(room / max(row, 1))) / mesh.pipeline_size
        if fitting < slots:
            slots, why = max(1, int(fitting)), ", as many as the memory holds"
        setup.console.say(
            f"Generating {slots * mesh.pipeline_size} rows at a time on each replica{why}, with up to "
            f"{gigabytes_a_row * slots * mesh.pipeline_size:.3g} GB of cache on a rank."
        )
        return slots
