"""Each kind of reward, as a function of a list of completions."""

import asyncio
import difflib
import functools
import inspect
import os
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any, Protocol

from stagerun.common.errors import JobError, listed
from stagerun.data.read.formats.base import plain
from stagerun.data.read.rows import Row
from stagerun.rewards.builtin import BuiltinRewards
from stagerun.rewards.protocol import Answer, Scores
from stagerun.spec.episodes import GET_REWARD
from stagerun.spec.job import Job
from stagerun.spec.rewards import (
    BATCH_ARGUMENTS,
    BUILTIN_REWARDS,
    ENVIRONMENT,
    RewardSpec,
    is_reward_model,
    require_math_verify,
)
from stagerun.user_code.lookup import find
from stagerun.user_code.payload import PREFIX

Columns = dict[str, list[str]]
"""The columns of each kind of row that the job has, such as training and held-out."""


class Function(Protocol):
    def __call__(self, answers: list[Answer], state: dict[str, Any], scores: Scores) -> Any: ...


def open_function(
    path: str, spec: RewardSpec, job: Job, columns: Columns, loop: asyncio.Runner
) -> tuple[str, Function]:
    """With its name."""
    if path == ENVIRONMENT:
        return path, lambda answers, *_: [(it.environment or {}).get(GET_REWARD) for it in answers]
    if path == "math_verify":
        require_math_verify()
    if path in BUILTIN_REWARDS:
        score = getattr(BuiltinRewards(job, spec), path)
        return path, lambda answers, *_: [score(it.text, it.tokens, it.question.row) for it in answers]
    if is_reward_model(path):
        # It imports torch, which most rewards can do without.
        from stagerun.rewards.model import RewardModel

        model = RewardModel(path, job.model.remote_code, job.device)
        return _name_of_model(path), lambda answers, *_: model.score(answers)
    function = find(spec.key, path)
    if not callable(function) or isinstance(function, type):
        raise JobError(f"{spec.key}: {path} is not a function, nor an object that can be called.")
    name = _name_of(function, path, spec)
    if "solution_str" in (parameters := inspect.signature(function).parameters):
        takes_all = any(it.kind == it.VAR_KEYWORD for it in parameters.values())
        takes = {*parameters, *(("data_source", "ground_truth", "extra_info") if takes_all else ())}
        function = functools.partial(_in_verls_style, function, takes, BuiltinRewards(job, spec))
        return name, lambda answers, *_: _each(function, answers, loop, lambda it: it.question.row)
    if _takes_one_completion(inspect.signature(function), spec):
        return name, lambda answers, *_: _each(
            function, answers, loop, lambda it: dict(it.question.row.cells)
        )
    return name, _InTrlsStyle(function, f"{spec.key}: {name}", columns, bool(job.data.mix), loop)


def _name_of_model(path: str) -> str:
    """An export is named after its run."""
    outer, name = os.path.split(os.path.normpath(path))
    return (os.path.basename(outer) or name) if name in ("model", "merged") else name


def _name_of(function: Any, path: str, spec: RewardSpec) -> str:
    if spec.is_metric:
        name = getattr(function, "__name__", "")
        return name if name.isidentifier() else "metric"
    named = function.func if isinstance(function, functools.partial) else function
    own = getattr(named, "__name__", type(named).__name__)
    return own.strip("<>") if path.startswith(PREFIX) else path.rpartition(":")[2]


def _takes_one_completion(signature: inspect.Signature, spec: RewardSpec) -> bool:
    """Whether it is like `def f(completion, row)`. Where the arguments do not tell, the key does."""
    names = list(signature.parameters)
    try:
        signature.bind("completion", "row")
    except TypeError:
        return False
    if names[1:2] == ["row"] or set(names) & set(BATCH_ARGUMENTS):
        return names[1:2] == ["row"] and (spec.is_metric or names[0] not in BATCH_ARGUMENTS)
    return spec.is_metric or all(it.kind != it.VAR_KEYWORD for it in signature.parameters.values())


def _each(
    function: Callable[..., Any], answers: list[Answer], loop: asyncio.Runner, row_of: Callable[[Answer], Any]
) -> list[Any]:
    async def together() -> list[Any]:
        return await asyncio.gather(*results)

    results = [function(it.text, row_of(it)) for it in answers]
    return loop.run(together()) if any(map(inspect.iscoroutine, results)) else results


def _in_verls_style(function: Any, takes: set[str], builtin: BuiltinRewards, text: str, row: Row) -> Any:
    """Its data has the right answer in reward_model.ground_truth. Other data has it in the usual column."""
    given = {"solution_str": text, "data_source": row.cells.get("data_source")}
    given["extra_info"] = row.cells.get("extra_info") or {}
    if "ground_truth" in takes:
        nested = row.cells.get("reward_model")
        has_it = isinstance(nested, dict) and "ground_truth" in nested
        given["ground_truth"] = row.cells["reward_model"]["ground_truth"] if has_it else builtin.answer(row)
    return function(**{name: it for name, it in given.items() if name in takes})


class _Crashed:
    """An environment whose process has died. Its numbers are lost, so a reward that reads one is void."""

    was_read = False

    def __getattr__(self, _: str) -> int:
        self.was_read = True
        return 0


class _InTrlsStyle:
    """Calls a function as TRL does, but gives it only the arguments that it takes."""

    def __init__(
        self, function: Any, title: str, columns: Columns, is_mixed: bool, loop: asyncio.Runner
    ) -> None:
        self._function, self._title, self._loop = function, title, loop
        parameters = inspect.signature(self._function).parameters.values()
        self._takes_all = any(it.kind == it.VAR_KEYWORD for it in parameters)
        self._named = {it.name: it for it in parameters if it.kind not in (it.VAR_KEYWORD, it.VAR_POSITIONAL)}
        every = list(dict.fromkeys(name for own in columns.values() for name in own))
        self._columns = {column: [column] for column in every}
        """By the name of their argument. The sets of a mix may each spell a column in their own way."""
        for name, parameter in self._named.items():
            if name in BATCH_ARGUMENTS:
                continue
            alike = [it for it in every if plain(it).replace(" ", "_") == plain(name)]
            if alike:
                self._columns[name] = sorted(alike, key=lambda it: it != name)
            if parameter.default is parameter.empty:
                self._require(name, alike, {"": every} if is_mixed or not alike else columns)
            elif parameter.default is None and not alike:
                self._check_unfilled(name, every)

    def _require(self, name: str, alike: list[str], columns: Mapping[str, list[str]]) -> None:
        for rows, own in columns.items():
            if not set(alike) & set(own):
                where = f" in the {rows} rows" if rows else ""
                raise JobError(
                    f"{self._title} takes {name!r}, and there is no such column{where}. It can "
                    f"take prompts, completions, completion_ids, and the columns {listed(own)}. If it can "
                    f"do without, write {name}=None."
                )

    def _check_unfilled(self, name: str, columns: list[str]) -> None:
        """An optional argument that no column fills may be a slip of the pen."""
        spare = {plain(it): it for it in (*columns, *BATCH_ARGUMENTS) if it not in self._named}
        problem = f"{self._title} takes {name!r}, and there is no such column"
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
            "completions": [it.messages or it.completion for it in answers],
            "completion_ids": [it.ids for it in answers],
            "trainer_state": SimpleNamespace(**state),
            "log_metric": scores.log_metric,
            "log_extra": scores.log_extra,
        }
        environments = [
            _Crashed() if it.has_crashed else SimpleNamespace(**it.environment or {}) for it in answers
        ]
        if "environments" in self._named or any(it.environment or it.has_crashed for it in answers):
            given["environments"] = list(environments)
        taken = {name: it for name, it in given.items() if self._takes_all or name in self._named}
        result = self._function(**taken)
        result = self._loop.run(result) if inspect.iscoroutine(result) else result
        void = {at for at, it in enumerate(environments) if isinstance(it, _Crashed) and it.was_read}
        if not void:
            return result
        values = result.tolist() if hasattr(result, "tolist") else result
        return (
            [None if at in void else it for at, it in enumerate(values)]
            if isinstance(values, list | tuple)
            else result
        )
