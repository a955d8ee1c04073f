"""The process that runs the reward functions.

There they have a main thread, which libraries that set alarms need, and one that hangs or crashes takes
no rank with it.
"""

import asyncio
import contextlib
import difflib
import faulthandler
import functools
import inspect
import os
import signal
import sys
import traceback
from multiprocessing.connection import Connection
from types import SimpleNamespace
from typing import Any

from stagerun.common.errors import JobError, listed
from stagerun.common.signals import STOP_SIGNALS, signal_at_death_of
from stagerun.data.read.formats.base import plain
from stagerun.runtime.metric_names import LARGEST_VALUE, is_number
from stagerun.spec.job import Job
from stagerun.tasks.rl.builtin_rewards import BuiltinRewards
from stagerun.tasks.rl.keys import BUILTIN_REWARDS
from stagerun.tasks.rl.reward_protocol import Answer, Failure, Scores
from stagerun.user_code.lookup import find
from stagerun.user_code.payload import PREFIX

# Where advantages are not divided, the square of a gradient must stay finite in fp32.
_LARGEST_UNDIVIDED = 1e12
_ALWAYS_GIVEN = ("prompts", "completions", "completion_ids", "trainer_state", "log_metric", "log_extra")


class _Builtin:
    def __init__(self, name: str, job: Job) -> None:
        self.name, self._score = name, getattr(BuiltinRewards(job), name)

    def __call__(self, answers: list[Answer], _state: dict[str, Any], _scores: Scores) -> Any:
        return [self._score(it.text, it.ids, it.question.row) for it in answers]


class _UsersOwn:
    """Calls a function as TRL does, but gives it only the arguments that it takes."""

    def __init__(
        self, path: str, columns: dict[str, list[str]], is_mixed: bool, loop: asyncio.Runner
    ) -> None:
        self._function, self._loop = find("rl.rewards", path), loop
        if not callable(self._function) or isinstance(self._function, type):
            raise JobError(f"rl.rewards: {path} is not a function, nor an object that can be called.")
        named = self._function.func if isinstance(self._function, functools.partial) else self._function
        own_name = getattr(named, "__name__", type(named).__name__)
        self.name = own_name.strip("<>") if path.startswith(PREFIX) else path.rpartition(":")[2]
        parameters = inspect.signature(self._function).parameters.values()
        self._takes_all = any(it.kind == it.VAR_KEYWORD for it in parameters)
        self._named = {it.name: it for it in parameters if it.kind not in (it.VAR_KEYWORD, it.VAR_POSITIONAL)}
        every = list(dict.fromkeys(name for own in columns.values() for name in own))
        self._columns = {column: [column] for column in every}
        """By the name of their argument. The sets of a mix may each spell a column in their own way."""
        for name, parameter in self._named.items():
            if name in _ALWAYS_GIVEN:
                continue
            alike = [it for it in every if plain(it).replace(" ", "_") == plain(name)]
            if alike:
                self._columns[name] = sorted(alike, key=lambda it: it != name)
            if parameter.default is parameter.empty:
                self._require(name, alike, {"": every} if is_mixed or not alike else columns)
            elif parameter.default is None and not alike:
                self._check_unfilled(name, every)

    def _require(self, name: str, alike: list[str], columns: dict[str, list[str]]) -> None:
        for rows, own in columns.items():
            if not set(alike) & set(own):
                where = f" in the {rows} rows" if rows else ""
                raise JobError(
                    f"rl.rewards: {self.name} takes {name!r}, and there is no such column{where}. It can "
                    f"take prompts, completions, completion_ids, and the columns {listed(own)}. If it can "
                    f"do without, write {name}=None."
                )

    def _check_unfilled(self, name: str, columns: list[str]) -> None:
        """An optional argument that no column fills may be a slip of the pen."""
        spare = {plain(it): it for it in (*columns, *_ALWAYS_GIVEN) if it not in self._named}
        problem = f"rl.rewards: {self.name} takes {name!r}, and there is no such column"
        if near := difflib.get_close_matches(plain(name), spare, n=1, cutoff=0.85):
            raise JobError(f"{problem}. Did you mean {spare[near[0]]!r}? Rename the argument.")
        print(f"Notice: {problem}, so it stays None.")

    def __call__(self, answers: list[Answer], state: dict[str, Any], scores: Scores) -> Any:
        rows = [it.question.row.cells for it in answers]
        given: dict[str, Any] = {
            name: [next((cells[it] for it in columns if it in cells), None) for cells in rows]
            for name, columns in self._columns.items()
        }
        given |= {
            "prompts": [it.question.prompt for it in answers],
            "completions": [it.completion for it in answers],
            "completion_ids": [it.ids for it in answers],
            "trainer_state": SimpleNamespace(**state),
            "log_metric": scores.log_metric,
            "log_extra": scores.log_extra,
        }
        taken = {name: it for name, it in given.items() if self._takes_all or name in self._named}
        result = self._function(**taken)
        return self._loop.run(result) if inspect.iscoroutine(result) else result


def _scored(
    function: _Builtin | _UsersOwn, answers: list[Answer], state: dict[str, Any], largest: float
) -> Scores | Failure:
    scores = Scores()
    try:
        result = function(answers, state, scores)
    except JobError as error:
        return Failure(f"failed: {error}")
    except (Exception, SystemExit) as error:
        trace = traceback.TracebackException.from_exception(error)
        trace.stack[:] = [frame for frame in trace.stack if frame.filename != __file__]
        return Failure(f"failed:\n{''.join(trace.format()).rstrip()}")
    values = result.tolist() if hasattr(result, "tolist") else result
    if not isinstance(values, list | tuple):
        return Failure(f"gave {result!r:.100}. It must give a list, with a number or None for each reply.")
    if len(values) != len(answers):
        return Failure(f"gave {len(values):,} rewards for {len(answers):,} replies.")
    for index, value in enumerate(values):
        if value is not None and not is_number(value, largest):
            return Failure(
                f"gave {value!r:.100}. A reward must be None, or a finite number within ±{largest:g}.", index
            )
    for name, extra in scores.extras.items():
        if len(extra) != len(answers):
            return Failure(f"gave log_extra {len(extra):,} values of {name!r} for {len(answers):,} replies.")
    scores.values = [None if value is None else float(value) for value in values]
    return scores


def _end_group_with_this_process(descriptor: int) -> None:
    """Else the workers of a function's pool would outlive a rank that is killed."""
    worker = os.getpid()
    if not os.fork():
        os.close(descriptor)
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGHUP, *STOP_SIGNALS})
        if signal_at_death_of(worker, signal.SIGHUP):
            signal.sigwait({signal.SIGHUP})
        os.killpg(worker, signal.SIGKILL)


def _live_as_long_as(parent: int) -> None:
    """A scheduler's signal is for the ranks, which still need this process to finish their step."""
    if not signal_at_death_of(parent, signal.SIGKILL):
        sys.exit(1)
    for number in STOP_SIGNALS:
        signal.signal(number, lambda *_: None)
        # What a reward function starts must still be possible to end.
        os.register_at_fork(after_in_child=functools.partial(signal.signal, number, signal.SIG_DFL))
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)


def _serve(connection: Connection, loop: asyncio.Runner) -> None:
    sys.path[:], job, columns = connection.recv()
    try:
        functions = [
            _Builtin(path, job)
            if path in BUILTIN_REWARDS
            else _UsersOwn(path, columns, bool(job.data.mix), loop)
            for path in job.rl.reward_paths
        ]
    except JobError as error:
        return connection.send(error)
    except Exception as error:
        trace = "".join(traceback.format_exception(error)[-2:]).rstrip()
        return connection.send(JobError(f"rl.rewards: importing a function failed:\n{trace}"))
    connection.send([function.name for function in functions])
    largest = LARGEST_VALUE if job.rl.divide_by_std else _LARGEST_UNDIVIDED
    while True:
        index, answers, state = connection.recv()
        faulthandler.dump_traceback_later(job.rl.reward_seconds, file=2)
        weight = max(1, abs(job.rl.reward_weights[index]))
        outcome = _scored(functions[index], answers, state, largest / weight)
        faulthandler.cancel_dump_traceback_later()
        connection.send(outcome)


if __name__ == "__main__":
    descriptor, parent = map(int, sys.argv[1:])
    _end_group_with_this_process(descriptor)
    _live_as_long_as(parent)
    os.set_inheritable(descriptor, False)
    with contextlib.suppress(EOFError), asyncio.Runner() as runner:
        _serve(Connection(descriptor), runner)
