"""Prompts whose completions a task scores. The answers that its rewards need are checked with them."""

from collections.abc import Iterable

from stagerun.common.errors import JobError
from stagerun.data.pack.batches import Feed
from stagerun.data.read.rows import Row
from stagerun.data.read.shapes import Shape
from stagerun.data.row_format import PromptFormat
from stagerun.rewards.builtin import BuiltinRewards
from stagerun.spec.job import Data
from stagerun.spec.schema import require_llguidance


class RewardedPromptFormat(PromptFormat):
    def check_row(self, row: Row, shape: Shape, data: Data) -> None:
        super().check_row(row, shape, data)
        if shape.is_batch_file and _has_schema(row, shape):
            require_llguidance()
        if spec := self.task.rewards():
            BuiltinRewards(self.job, spec).check_row(row)

    def check_feeds(self, feeds: Iterable[Feed]) -> None:
        feeds = list(feeds)
        super().check_feeds(feeds)
        if spec := self.task.rewards():
            BuiltinRewards(self.job, spec).check_rows(row for feed in feeds for row in feed.rows_in_use())


def _has_schema(row: Row, shape: Shape) -> bool:
    try:
        return bool(shape.request_in(row).schema)
    except JobError:
        return False
