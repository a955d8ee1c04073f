"""train.task=classify and infer.task=classify: one class for each row."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Mapping
from typing import TYPE_CHECKING, Annotated, Any

import numpy as np

from stagerun.common.errors import JobError
from stagerun.spec.key_rules import COMMA_LIST, SAME_CONTENT, Section, split_list
from stagerun.tasks.base import NOT_FINITE, Averaged, BuiltinTask, Pending, Rates, on_device_of, short_floats
from stagerun.tasks.embed import Pooling, PoolingKeys

if TYPE_CHECKING:
    from torch import Tensor

    from stagerun.data.samples import Classified, Pack


class LabelKeys(Section):
    label: Annotated[str, SAME_CONTENT] = "label"
    """The column of a row's class, for training a classifier, or of its true or false label, for kto."""


class ClassifierKeys(Section):
    labels: Annotated[str | None, SAME_CONTENT, COMMA_LIST] = None
    """The classes in order, such as bad,good. Default: those of the data, sorted."""
    pooling: Annotated[Pooling | None, SAME_CONTENT] = None
    """Which tokens a classifier reads. Default: infer.pooling, or that of model.name, or last."""


class TrainClassifier(BuiltinTask):
    head = "classifier"
    keys = {"data": LabelKeys, "train": ClassifierKeys}
    borrowed_keys = ("infer.pooling",)
    metrics = ("accuracy",)
    rates = Rates(full=2e-5, lora=2e-4, most_boost=5)

    def reads_classes(self) -> bool:
        """A head with one output is for a task of the user's own, such as a regression."""
        return len(split_list(self.job.train.labels)) != 1

    def pooling(self) -> str | None:
        return self.job.train.pooling or self.job.infer.pooling

    def check(self, changed: Collection[str]) -> list[str]:
        if self.job.data.streaming:
            raise JobError(
                "A classifier must know all its labels first, so it cannot stream. Unset data.streaming."
            )
        return []

    def loss(self, outputs: Tensor, batch: Classified) -> tuple[Tensor, Mapping[str, Any]]:
        import torch.nn.functional as F

        classes = on_device_of(outputs, batch.classes)
        right = (outputs.argmax(1) == classes).sum()
        return F.cross_entropy(outputs, classes, reduction="sum"), {"accuracy": Averaged(right)}


class Classify(BuiltinTask):
    head = "classifier"
    keys = {"infer": PoolingKeys}

    def pooling(self) -> str | None:
        return self.job.infer.pooling

    def results(self, outputs: Tensor, batch: Pack) -> Any:
        assert self.classifier
        if self.classifier.is_multi_label:
            return Pending(outputs.sigmoid(), self._label_sets)
        if outputs.shape[1] == 1:
            return Pending(outputs[:, 0], self._values)
        if self.classifier.has_separate_outputs:
            return Pending(outputs, self._scores)
        return Pending(outputs.softmax(1), self._predictions)

    def _values(self, values: np.ndarray) -> list[dict[str, Any]]:
        return [{"predicted": it} if np.isfinite(it) else NOT_FINITE for it in short_floats(values)]

    def _predictions(self, probabilities: np.ndarray) -> list[dict[str, Any]]:
        assert self.classifier
        answers = self.classifier.answers
        return self._by_label(probabilities, "probs", lambda it: answers[it.argmax()])

    def _label_sets(self, probabilities: np.ndarray) -> list[dict[str, Any]]:
        assert self.classifier
        answers = self.classifier.answers
        return self._by_label(probabilities, "probs", lambda it: list(itertools.compress(answers, it > 0.5)))

    def _scores(self, values: np.ndarray) -> list[dict[str, Any]]:
        return self._by_label(values, "scores", short_floats)

    def _by_label(
        self, rows: np.ndarray, field: str, predicted: Callable[[np.ndarray], Any]
    ) -> list[dict[str, Any]]:
        assert self.classifier
        labels = self.classifier.labels
        return [
            {"predicted": predicted(it), field: dict(zip(labels, short_floats(it), strict=True))}
            if np.isfinite(it).all()
            else NOT_FINITE
            for it in rows
        ]
