"""Scores completions on the leading rank, through a process that runs the reward functions."""

import itertools
import time
from collections.abc import Mapping
from typing import Any

from stagerun.common.errors import JobError
from stagerun.rewards.functions import Columns
from stagerun.rewards.protocol import Answer, Failure, Scores
from stagerun.runtime.watchdog import Watchdog
from stagerun.spec.job import Job
from stagerun.spec.rewards import RewardSpec
from stagerun.user_code.process import UserProcess

# For the process to print where it hangs.
_SPARE_SECONDS = 0.5
_ROWS_NAMED = 8


class Rewards:
    def __init__(self, job: Job, spec: RewardSpec, columns: Columns, watchdog: Watchdog) -> None:
        self._job, self._spec, self._columns, self._watchdog = job, spec, columns, watchdog
        self.names = _made_unique(self._start())

    def score(self, answers: list[Answer], state: dict[str, Any]) -> dict[str, Scores]:
        """By function. Each gets all the completions in one call."""
        found = {}
        for index, name in enumerate(self.names):
            self._watchdog.allow_long(f"The reward {name}")
            outcome = self._call(index, answers, state)
            if isinstance(outcome, Failure):
                suspects, failure = self._narrow_down(index, answers, state, outcome)
                raise JobError(f"{self._spec.key}: {name}, on {_places(suspects)}, {failure.what}")
            found[name] = outcome
        return found

    def close(self) -> None:
        self._process.close()

    def _start(self) -> list[str]:
        self._process = UserProcess("stagerun.rewards.worker")
        answer = self._ask((self._job, self._spec, self._columns), 60 * self._job.time.startup_minutes)
        if isinstance(answer, Failure):
            answer = JobError(f"{self._spec.key}: importing a function {answer.what}")
        if isinstance(answer, JobError):
            self.close()
            raise answer
        return answer

    def _call(self, index: int, answers: list[Answer], state: dict[str, Any]) -> Scores | Failure:
        return self._ask((index, answers, state), self._spec.seconds)

    def _ask(self, message: Any, seconds: float) -> Any:
        try:
            return self._process.ask(message, seconds + _SPARE_SECONDS)
        except TimeoutError:
            key = self._spec.seconds_key
            return Failure(f"took over {seconds:g} s. Its stack is above. If it was only slow, raise {key}.")
        except ChildProcessError as error:
            return Failure(str(error))

    def _narrow_down(
        self, index: int, answers: list[Answer], state: dict[str, Any], failure: Failure
    ) -> tuple[list[Answer], Failure]:
        """Tries a row at a time, for the first that fails by itself."""
        if failure.reply is not None:
            return [answers[failure.reply]], failure
        rows = [list(own) for _, own in itertools.groupby(answers, lambda it: it.question.row.place)]
        deadline = time.monotonic() + self._spec.seconds
        for own in rows if len(rows) > 1 else ():
            began = time.monotonic()
            if began > deadline:
                break
            if self._process.connection.closed:
                self._start()
                deadline += time.monotonic() - began
            if isinstance(outcome := self._call(index, own, state), Failure):
                return own, outcome
        return answers, failure


def extras_of(outcome: Mapping[str, Scores]) -> dict[str, list[Any]]:
    """What the functions gave for each completion, besides its reward."""
    extras: dict[str, list[Any]] = {}
    for function, scores in outcome.items():
        for name, values in (scores.parts | scores.extras).items():
            if extras.setdefault(name, values) != values:
                extras[f"{name}_{function}"] = values
    return extras


def _made_unique(names: list[str]) -> list[str]:
    """reward_std is a metric of its own."""
    unique = ["std"]
    for name in names:
        numbered = (f"{name}_{number}" for number in itertools.count(2))
        free = itertools.chain([name], (it for it in numbered if it not in names))
        unique.append(next(it for it in free if it not in unique))
    return unique[1:]


def _places(answers: list[Answer]) -> str:
    places = list(dict.fromkeys(it.question.row.place for it in answers))
    if len(places) == 1:
        return places[0]
    more = f" and {len(places) - _ROWS_NAMED} more" if len(places) > _ROWS_NAMED else ""
    return f"one of {len(places)} rows ({'; '.join(places[:_ROWS_NAMED])}{more})"
