"""The steps of reinforcement learning, which count rows and not tokens."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from stagerun.data.pack.batches import Feed, Position
from stagerun.data.pack.hooks import Packing
from stagerun.data.pack.packer import Packer
from stagerun.data.samples import Pack, Sample, join
from stagerun.data.selectors import first_fit

_BY_ROWS = Packing(cost=lambda _: 1, selector=first_fit)


@dataclass(frozen=True)
class PromptFeed(Feed):
    """A batch is one pack of rl.prompts prompts, however long they are, and whatever size is asked for."""

    @property
    def labelled_share(self) -> float:
        tally = self.rows.tally
        new = tally.rows * self.job.rl.samples * self.job.infer.max_new_tokens
        return new / (new + tally.tokens)

    def packer_at(self, epoch: int, state: dict[str, Any] | None = None) -> Packer:
        packer = Packer(self.rows.epoch(epoch, self.seed), self.job.rl.prompts, 1, _BY_ROWS)
        if state:
            packer.restore(state)
        return packer

    def _packs(self, chosen: list[list[Sample]]) -> list[Pack]:
        return list(map(join, chosen))

    def _selections(
        self, size: int, start: Position | None, epochs: int | None
    ) -> Iterator[tuple[int, Packer, list[list[Sample]]]]:
        return super()._selections(1, start, epochs)
