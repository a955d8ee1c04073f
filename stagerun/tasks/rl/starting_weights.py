"""The model as the run starts, for the KL term. Only what trains needs a copy, which stays on the host."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from stagerun.data.pack.batches import Batch
from stagerun.models.cut.rank_model import RankModel, Work
from stagerun.parallel.pipeline.runner import Pipeline
from stagerun.parallel.sharding import local
from stagerun.tasks.rl.grpo import Grpo


class StartingWeights:
    """Make it before a checkpoint is loaded."""

    def __init__(self, model: RankModel, pipeline: Pipeline, task: Grpo) -> None:
        self._model, self._pipeline, self._task = model, pipeline, task
        self._others = {name: live.to("cpu", copy=True) for name, live in self._live()}

    def score(self, batch: Batch) -> None:
        """Gives the task the log-probabilities of this batch. Each stays on the rank that will need it."""

        def finish(token_losses: Any, number: int) -> Tensor:
            self._task.reference[batch.packs[number]] = -token_losses
            return torch.zeros(())

        works = [Work(pack, documents=len(pack.lengths)) if len(pack) else None for pack in batch.packs]
        with self._swapped_in():
            self._pipeline.infer(works, finish)

    @contextlib.contextmanager
    def _swapped_in(self) -> Iterator[None]:
        self._swap()
        try:
            yield
        finally:
            self._swap()

    def _swap(self) -> None:
        for name, live in self._live():
            before = live.clone()
            live.copy_(self._others[name])
            self._others[name].copy_(before)

    def _live(self) -> Iterator[tuple[str, Tensor]]:
        return ((name, local(it.parameter.detach())) for name, it in self._model.trained.items())
