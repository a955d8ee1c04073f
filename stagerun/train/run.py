"""What the parts of training, and a task's hooks, are given."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

from stagerun.common.errors import AgreedError, JobError
from stagerun.generation.request import Completion, Request
from stagerun.parallel.mesh import Mesh
from stagerun.runtime.backends.base import LoadedModel, ModelBackend
from stagerun.runtime.watchdog import Watchdog
from stagerun.spec.job import Job
from stagerun.spec.sampling import Sampling
from stagerun.store.folder import RunFolder
from stagerun.telemetry.console import Console

if TYPE_CHECKING:
    from stagerun.runtime.generation import Generator, Turns
    from stagerun.train.reference import FrozenPass
    from stagerun.train.step import TrainStep

T = TypeVar("T")


@dataclass(frozen=True)
class Run:
    """All that is known before any weight loads."""

    job: Job
    mesh: Mesh
    console: Console
    watchdog: Watchdog
    folder: RunFolder
    backend: ModelBackend
    feed: Any
    """A `Feed`, or with code.model an `ItemFeed`."""
    held_out: Any
    """The same, or None."""
    steps: int

    def on_leader(self, work: Callable[[], T]) -> T:
        """Every rank gets its value, or its JobError, so that all can save before they fail."""

        def outcome() -> T | JobError:
            try:
                return work()
            except JobError as error:
                return error

        if isinstance(found := self.mesh.from_leader(outcome), JobError):
            raise AgreedError(str(found))
        return found


@dataclass(frozen=True)
class Policy:
    """The model that trains, with its current weights."""

    model: LoadedModel
    train_step: "TrainStep"
    reference: "FrozenPass | None"
    generator: "Generator | None"
    """For a job that generates."""
    stop_if_signalled: Callable[[], None]
    """A collective, for work that may outlast a grace period. The resumed run does that work again."""

    @property
    def sampling(self) -> Sampling:
        """The job's settings, for one sample of each prompt."""
        assert self.generator
        return self.generator.sampling

    def generate(self, requests: list[Request], turns: "Turns | None" = None) -> list[list[Completion]]:
        """A collective."""
        assert self.generator
        return self.generator.generate(requests, self.stop_if_signalled, turns)
