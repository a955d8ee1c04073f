"""Runs the user's tools and environment for one episode, in that episode's own process."""

import asyncio
import contextlib
import inspect
import math
import numbers
import signal
import traceback
from collections.abc import Callable
from typing import Any, NamedTuple

from stagerun.common.errors import JobError
from stagerun.episodes.seeding import Generators
from stagerun.spec.episodes import GET_REWARD, NOT_TOOLS, EpisodeSpec
from stagerun.user_code.lookup import find

# No tokenizer needs more characters than this for a token of usual text.
_CHARACTERS_IN_A_TOKEN = 64


class Result(NamedTuple):
    text: str
    trace: str | None = None
    """For an error: what to tell the user, which may be nothing."""

    @classmethod
    def of_error(cls, message: str, trace: str = "") -> "Result":
        """In the form that TRL gives the model."""
        return cls(str({"error": message}), trace)


class _TimedOut(BaseException):
    """A tool's own `except Exception` must not catch it."""


class UserTools:
    """Its public methods are what the rank may ask for. A JobError stops the job."""

    def __init__(self, spec: EpisodeSpec) -> None:
        self._spec, self._functions = spec, [find("rl.tools", it) for it in spec.tools]
        self._class = spec.environment and find("rl.environment", spec.environment)
        self._environment: Any = None
        self._loop = asyncio.Runner()
        self._seed = Generators([*self._functions, self._class]).seed

    def describe(self) -> tuple[list[dict[str, Any]], list[str]]:
        """The tools' schemas, and which of `NOT_TOOLS` the environment has."""
        from transformers.utils import get_json_schema

        self._make_environment()
        schemas = []
        for name, (key, function) in self._tools().items():
            try:
                schemas.append(get_json_schema(function))
            except Exception as error:
                raise JobError(
                    f"{key}: {name} cannot be described to the model: {error}. A tool needs type hints, "
                    "and a docstring with an Args: section. If a method is no tool, start its name with _."
                ) from None
        return schemas, [it for it in NOT_TOOLS if hasattr(self._environment, it)]

    def reset(self, row: dict[str, Any], seed: int) -> str | None:
        """The episodes of a row get the same random numbers here, so that a group has one task."""
        self._seed(seed)
        self._make_environment()
        if not hasattr(self._environment, "reset"):
            return None
        takes = inspect.signature(self._environment.reset).parameters
        takes_all = any(it.kind == it.VAR_KEYWORD for it in takes.values())
        return self._words("reset", **{name: it for name, it in row.items() if takes_all or name in takes})

    def call(self, calls: list[dict[str, Any]], offered: list[str], seed: int) -> list[Result]:
        """In order, since a call may depend on an earlier one."""
        self._seed(seed)
        return [self._call(it["name"], it["arguments"], offered) for it in calls]

    def respond(self, message: dict[str, Any], seed: int) -> str | None:
        self._seed(seed)
        return self._words("respond", message)

    def finish(self) -> dict[str, Any]:
        """As `Episode.environment`. Only numbers leave the process, since a text may be a secret."""
        environment, found = self._environment, dict[str, Any]()
        if hasattr(environment, GET_REWARD):
            reward = self._method(GET_REWARD)
            if not (reward is None or _is_number(reward)):
                raise JobError(f"{GET_REWARD} gave {reward!r:.100}. It must give a finite number, or None.")
            found[GET_REWARD] = None if reward is None else float(reward)
        public = {}
        for name in (it for it in dir(environment) if it[0] != "_"):
            # A property may fail in some states.
            with contextlib.suppress(Exception):
                public[name] = getattr(environment, name)
        plain = {
            name: it.item() if hasattr(it, "item") else it for name, it in public.items() if _is_number(it)
        }
        # So that its temporary files, and the like, are cleaned up.
        self._environment = None
        return plain | found

    def _make_environment(self) -> None:
        if self._class:
            self._environment = self._guarded("making an instance", self._class)

    def _tools(self) -> dict[str, tuple[str, Callable[..., Any]]]:
        """By name, with the key that gives each."""
        named = [("rl.tools", it) for it in self._functions]
        for name, _ in inspect.getmembers(type(self._environment), inspect.isfunction):
            if name not in NOT_TOOLS and name[0] != "_":
                named.append(("rl.environment", getattr(self._environment, name)))
        found: dict[str, tuple[str, Callable[..., Any]]] = {}
        for key, function in named:
            if not inspect.isroutine(function):
                raise JobError(f"{key}: {function!r:.80} is no function. For a class, set rl.environment.")
            if found.setdefault(function.__name__, (key, function))[1] is not function:
                raise JobError(f"{key}: two tools are named {function.__name__}. Rename one.")
        return found

    def _call(self, name: str, arguments: dict[str, Any], offered: list[str]) -> Result:
        if name not in offered:
            return Result.of_error(f"There is no tool {name[:64]}. The tools are: {', '.join(offered)}.")
        function = self._tools()[name][1]
        try:
            inspect.signature(function).bind(**arguments)
        except TypeError as error:
            return Result.of_error(self._text(error))
        try:
            return Result(self._text(self._within_limit(lambda: function(**arguments))))
        except _TimedOut:
            message = f"{name} took over {self._spec.seconds:g} s."
            return Result.of_error(message, f"{message} rl.tool_seconds sets that limit.")
        except (Exception, SystemExit) as error:
            return Result.of_error(
                self._text(error) or type(error).__name__, f"{name} failed:\n{_trace(error)}"
            )

    def _words(self, name: str, /, *args: Any, **kwargs: Any) -> str | None:
        said = self._method(name, *args, **kwargs)
        if isinstance(said, dict) and said.get("role", "user") == "user" and "content" in said:
            said = said["content"]
        if not (said is None or isinstance(said, str)):
            raise JobError(f"{name} gave {said!r:.100}. It must give a text, or None.")
        return said and self._text(said)

    def _method(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        return self._guarded(name, lambda: getattr(self._environment, name)(*args, **kwargs))

    def _guarded(self, what: str, run: Callable[[], Any]) -> Any:
        try:
            return self._within_limit(run)
        except _TimedOut:
            raise JobError(f"{what} took over {self._spec.seconds:g} s. Raise rl.tool_seconds.") from None
        except (Exception, SystemExit) as error:
            raise JobError(f"{what} failed:\n{_trace(error)}") from None

    def _within_limit(self, run: Callable[[], Any]) -> Any:
        def ring(*_: Any) -> None:
            raise _TimedOut

        signal.signal(signal.SIGALRM, ring)
        signal.setitimer(signal.ITIMER_REAL, self._spec.seconds)
        try:
            return self._loop.run(found) if inspect.iscoroutine(found := run()) else found
        except _TimedOut:
            for task in asyncio.all_tasks(self._loop.get_loop()):
                task.cancel()
            raise
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)

    def _text(self, value: Any) -> str:
        """The rank cuts it to rl.tool_tokens. A tokenizer takes no lone surrogate."""
        most = _CHARACTERS_IN_A_TOKEN * self._spec.result_tokens
        return str(value)[:most].encode(errors="replace").decode()


def _is_number(value: Any) -> bool:
    is_numpys_flag = type(value).__name__ == "bool"
    return is_numpys_flag or (isinstance(value, numbers.Real) and abs(float(value)) < math.inf)


def _trace(error: BaseException) -> str:
    trace = traceback.TracebackException.from_exception(error)
    trace.stack[:] = [it for it in trace.stack if not it.filename.startswith((__file__, *asyncio.__path__))]
    return "".join(trace.format()).rstrip()[-4000:]
