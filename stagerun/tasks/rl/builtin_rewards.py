"""The reward functions that rl.rewards takes by a plain name."""

import re
from dataclasses import dataclass

from stagerun.data.read.rows import Row
from stagerun.spec.job import Job
from stagerun.tasks.rl.answers import expected_number, final_number


@dataclass(frozen=True)
class BuiltinRewards:
    """Each method scores one completion."""

    job: Job

    def final_number(self, text: str, ids: list[int], row: Row) -> float | None:
        expected = expected_number(row, self.job.rl.answer, bool(self.job.data.mix))
        if expected is None:
            return None
        given = final_number(text)
        return float(given is not None and given.matches(expected))

    def regex(self, text: str, ids: list[int], row: Row) -> float:
        return float(bool(re.search(str(self.job.rl.regex), text)))

    def length_penalty(self, text: str, ids: list[int], row: Row) -> float:
        return -len(ids) / self.job.infer.max_new_tokens
