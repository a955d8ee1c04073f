"""Fills packs from a buffer of waiting samples, and can say exactly where it stands."""

import itertools
from collections.abc import Sequence
from typing import Any, Literal, Protocol

from stagerun.common.errors import JobError, require_version
from stagerun.data.pack.hooks import Packing
from stagerun.data.samples import Sample, in_groups

VERSION = 1
# For how many packs a selector may pass over the oldest sample, before that is taken in spite of it.
_PATIENCE = 8


class SampleSource(Protocol):
    """One with random access also has `replay(row, start, length)`, which makes a sample again."""

    def read(self) -> Sequence[Sample] | None:
        """The samples of the next row or group, or None at the end."""

    def refit(self, sample: Sample) -> Sequence[Sample]:
        """What a saved sample becomes under today's budget."""

    def state(self) -> Any: ...

    def restore(self, state: Any) -> None: ...


class Packer:
    def __init__(
        self,
        source: SampleSource,
        budget: int,
        least_waiting: int,
        packing: Packing,
        saves: Literal["auto", "indices", "samples"] = "auto",
        counts_tokens: bool = True,
    ) -> None:
        self._counts_tokens = counts_tokens
        self._source = source
        self._budget = budget
        self._least_waiting = least_waiting
        self._packing = packing
        self._replay = getattr(source, "replay", None)
        if saves == "indices" and not self._replay:
            raise JobError("packing.state cannot be indices: a stream has no way back to an earlier row.")
        self._saves_indices = saves != "samples" and self._replay is not None
        self._waiting: list[list[Sample]] = []
        """Groups, each of which is chosen whole. A selector sees its first sample, with the cost of all."""
        self._costs: list[int] = []
        self._passed_over = 0

    @property
    def drained(self) -> bool:
        self._refill()
        return not self._waiting

    def take(self) -> list[Sample]:
        """The samples of the next pack, and none once it is drained."""
        if self.drained:
            return []
        chosen = self._choose()
        samples = [sample for index in chosen for sample in self._waiting[index]]
        self._passed_over = 0 if 0 in chosen else self._passed_over + 1
        for index in sorted(chosen, reverse=True):
            del self._waiting[index], self._costs[index]
        return samples

    def state(self) -> dict[str, Any]:
        """Cheap enough to take at every step: it refers to samples, and copies none."""
        state = {"version": VERSION, "source": self._source.state(), "passed_over": self._passed_over}
        samples = [sample for group in self._waiting for sample in group]
        if any(sample.group is not None for sample in samples):
            # In a mix, a group that comes round again may wait beside itself.
            state["groups"] = list(map(len, self._waiting))
        if self._saves_indices:
            return state | {"indices": [(sample.row, sample.start, len(sample)) for sample in samples]}
        return state | {"samples": samples}

    def restore(self, state: dict[str, Any]) -> None:
        require_version(state["version"], VERSION, "The packer's state")
        if "samples" in state and self._saves_indices:
            raise JobError(
                "The packer's state holds whole samples, and nothing says that the data would replay them. "
                "Set packing.state=samples to carry on."
            )
        if "samples" in state:
            samples = state["samples"]
        elif self._replay:
            samples = [self._replay(*index) for index in state["indices"]]
        else:
            raise JobError(
                "The packer's state holds indices, which a stream cannot replay. Unset data.streaming."
            )
        self._source.restore(state["source"])
        self._waiting, self._costs, self._passed_over = [], [], state["passed_over"]
        unread = iter(samples)
        for size in state.get("groups", [len(samples)]):
            self._add([piece for it in itertools.islice(unread, size) for piece in self._source.refit(it)])

    def _choose(self) -> list[int]:
        firsts = [group[0] for group in self._waiting]
        if self._passed_over < _PATIENCE:
            return self._packing.select(firsts, self._costs, self._budget)
        room = self._budget - self._costs[0]
        if not (others := [index for index, cost in enumerate(self._costs) if index and cost <= room]):
            return [0]
        chosen = self._packing.select([firsts[i] for i in others], [self._costs[i] for i in others], room)
        return [0, *(others[index] for index in chosen)]

    def _refill(self) -> None:
        total = sum(self._costs)
        while len(self._waiting) < self._least_waiting or total < self._budget:
            if (samples := self._source.read()) is None:
                return
            total += self._add(samples)

    def _add(self, samples: Sequence[Sample]) -> int:
        groups = in_groups(samples)
        costs = list(map(self._cost_of, groups))
        self._waiting += groups
        self._costs += costs
        return sum(costs)

    def _cost_of(self, group: list[Sample]) -> int:
        """A sample of more tokens than the budget takes all of it, and so has a pack of its own."""
        is_long = self._counts_tokens and len(group) == 1 and len(group[0]) > self._budget
        return self._budget if is_long else self._packing.cost_of(group, self._budget)
