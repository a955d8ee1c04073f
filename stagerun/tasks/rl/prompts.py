"""The rows of reinforcement learning. They are prompts, and a step takes a number of them."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from stagerun.data.pack.batches import Batch, Feed, Position, largest_first
from stagerun.data.pack.hooks import Packing
from stagerun.data.pack.packer import Packer
from stagerun.data.samples import Pack, Sample, join
from stagerun.data.selectors import first_fit
from stagerun.rewards.row_format import RewardedPromptFormat

_BY_ROWS = Packing(cost=lambda _: 1, selector=first_fit)


@dataclass(frozen=True)
class PromptFeed(Feed):
    """A batch is one pack of rl.prompts prompts, however long they are, and whatever size is asked for."""

    @property
    def rows_per_step(self) -> int:
        return self.job.rl.prompts

    @property
    def labelled_share(self) -> float:
        tally = self.rows.tally
        new = tally.rows * self.job.rl.samples * self.job.infer.max_new_tokens
        return new / (new + tally.tokens)

    def after(self, batch: Batch, rows: int) -> Batch:
        """Up to so many further rows, for the same step."""
        smaller = replace(self, job=self.job.with_keys({"rl.prompts": rows}))
        found = next(smaller.batches(1, batch.position, epochs=None))
        return replace(found, ends_epoch=batch.ends_epoch or found.ends_epoch)

    def long_packs(self) -> list[int]:
        """If a prompt leaves its completion no room in a pack, each completion gets a pack of its own."""
        new = self.job.infer.max_new_tokens
        prompts = largest_first(self.rows.lengths_over(self.job.data.micro_tokens - new))
        return [prompt + new for prompt in prompts[: self.job.rl.prompts] for _ in range(self.job.rl.samples)]

    def packer_at(self, epoch: int, state: dict[str, Any] | None = None) -> Packer:
        source = self.rows.epoch(epoch, self.seed)
        packer = Packer(source, self.job.rl.prompts, 1, _BY_ROWS, counts_tokens=False)
        if state:
            packer.restore(state)
        return packer

    def _packs(self, chosen: list[list[Sample]]) -> list[Pack]:
        return list(map(join, chosen))

    def _selections(
        self, size: int, start: Position | None, epochs: int | None
    ) -> Iterator[tuple[int, Packer, list[list[Sample]]]]:
        return super()._selections(1, start, epochs)


class RolloutPromptFormat(RewardedPromptFormat):
    warns_of_dropped_rows = True
    feed = PromptFeed

    def row_budget(self) -> tuple[int, str]:
        tokens, advice = super().row_budget()
        advice += ", which must hold a prompt and infer.max_new_tokens"
        return tokens - self.job.infer.max_new_tokens, advice
