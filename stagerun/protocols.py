"""The places where a user's own code plugs in. docs/extending/own-code.md describes them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Protocol

if TYPE_CHECKING:
    from torch import Tensor, nn

__all__ = ["DataProvider", "ModelProvider", "Task", "Tracker"]


class ModelProvider(Protocol):
    def __call__(self, index: int, count: int, /) -> nn.Module:
        """Stage `index` of `count`. It is called with the task's inputs and what it receives."""


class DataProvider(Protocol):
    def __call__(self, split: Literal["train", "eval", "infer"], /) -> Iterable[Any] | None:
        """The rows, the same on every rank and in every run. None if there are none to evaluate on."""


class Tracker(Protocol):
    def __call__(self, metrics: Mapping[str, Any], /) -> None:
        """Gets each line of the metrics, on one rank. If it has a method `close`, that is called last."""


class Task:
    """Override `loss` to train, or `results` to infer. An object of another class works too."""

    def inputs(self, batch: Any) -> Any:
        """What every stage gets."""
        return batch

    def weight(self, batch: Any) -> float:
        """The step's loss is the sum of its batches' losses over the sum of their weights."""
        return getattr(batch, "label_count", len(batch))

    def loss(self, outputs: Any, batch: Any) -> Tensor | tuple[Tensor, Mapping[str, Any]]:
        """The batch's summed loss, and perhaps metrics to sum over the step and all ranks."""
        raise NotImplementedError

    def results(self, outputs: Any, batch: Any) -> Sequence[Mapping[str, Any]]:
        """For each row or document of the batch, its fields in results.jsonl."""
        raise NotImplementedError

    def after_step(self, metrics: Mapping[str, Any]) -> None:
        """Gets the same metrics on every rank, so state that follows from them is the same on any layout."""

    def state_dict(self) -> Any:
        """What a checkpoint keeps, as JSON."""
        return None

    def load_state_dict(self, state: Any) -> None:
        """Runs on every rank of a resumed run."""

    def finalize(self, out: Path) -> None:
        """Runs once, on a rank of the last stage, when the outputs are written."""
