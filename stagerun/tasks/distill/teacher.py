"""infer.task=distill: a teacher's pass by itself, for students that train later or elsewhere."""

from __future__ import annotations

import functools
from collections.abc import Collection
from typing import TYPE_CHECKING, Any

import numpy as np

from stagerun.tasks.base import NOT_FINITE, BuiltinTask, NamedModel, Objective, Pending
from stagerun.tasks.distill.keys import InferKeys

if TYPE_CHECKING:
    from torch import Tensor

    from stagerun.data.row_format import RowFormat
    from stagerun.data.samples import Pack
    from stagerun.spec.job import Job


class Teach(BuiltinTask):
    head = "token losses"
    keys = {"distill": InferKeys}

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self._unwritten: dict[bytes, np.ndarray] = {}

    def row_format(self) -> RowFormat:
        from stagerun.data.row_format import TrainingTokensFormat

        return TrainingTokensFormat(self)

    def tokenized_by(self) -> NamedModel | None:
        return NamedModel("distill.student", name) if (name := self.job.distill.student) else None

    def chunks_head(self) -> bool:
        return True

    def objective(self) -> Objective:
        from stagerun.tasks.distill.losses import soft_labels

        keys = self.job.distill
        return functools.partial(soft_labels, top_k=keys.top_k, temperature=keys.temperature)

    def results(self, outputs: Tensor, batch: Pack) -> Any:
        return Pending(outputs, functools.partial(self._keep, batch))

    def notice(self, feed: Any) -> str:
        from stagerun.data.corpus import Corpus
        from stagerun.tasks.distill.stored import size_of_pass

        size = ""
        if isinstance(feed.rows, Corpus):
            size = f", and takes {size_of_pass(self.job, feed.rows.tally.labels, self.source)}"
        return f"The pass goes into teacher-pass/{size}. Give a student distill.teacher_pass={self.job.out}"

    def after_round(self) -> None:
        from stagerun.store.folder import RunFolder
        from stagerun.store.teacher_pass import write_shard

        if self._unwritten:
            write_shard(RunFolder(self.job.out).teacher_pass, self._about, self._unwritten)
            self._unwritten = {}

    def check(self, changed: Collection[str]) -> list[str]:
        self.refuse(changed, {"code.task": "It has results of its own."}, "infer")
        return []

    def _keep(self, batch: Pack, outputs: np.ndarray) -> list[dict[str, Any]]:
        results: list[dict[str, Any]] = []
        parts = np.split(outputs, np.cumsum(batch.labels_of_documents)[:-1])
        for digest, labels in zip(batch.digests(), parts, strict=True):
            if is_finite := np.isfinite(labels).all():
                self._unwritten[digest] = labels
            results.append({"tokens": len(labels)} if is_finite else NOT_FINITE)
        return results

    @functools.cached_property
    def _about(self) -> Any:
        from stagerun.tasks.distill.stored import about_pass

        return about_pass(self.source, self.job, self.job.model.quantize)
