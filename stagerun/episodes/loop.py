"""Runs episodes on the generation engine. Each replica's first rank has its own episodes, and their tools."""

import contextlib
import functools
import itertools
from collections import deque
from collections.abc import Generator, Hashable, Iterator
from multiprocessing import connection
from typing import Any, NamedTuple

from stagerun.common.errors import JobError
from stagerun.data.chat.call_formats import unknown_calls
from stagerun.data.pack.batches import Feed
from stagerun.episodes.client import ToolProcess, tool_server
from stagerun.episodes.episode import Rules, RunningEpisode, Wait
from stagerun.generation.engine import Engine
from stagerun.generation.messages import MessageParser
from stagerun.generation.request import Completion, EnvironmentFailure, Request
from stagerun.rewards.questions import Questions
from stagerun.runtime.backends.base import ModelBackend
from stagerun.spec.episodes import EpisodeSpec
from stagerun.telemetry.console import Console, printable

# With nothing to decode, it waits this long for a tool. Then the ranks get to look for a stop signal.
_IDLE_SECONDS = 0.005
_MOST_WARNINGS = 5


class Episodes:
    """The `Turns` of one feed's rows. Make it before any weight loads, since it refuses what cannot work."""

    @classmethod
    def of(cls, backend: ModelBackend, feed: Any) -> "Episodes | None":
        spec = backend.job.task(backend.kind).episodes()
        return cls(backend, feed, spec) if spec and feed else None

    def __init__(self, backend: ModelBackend, feed: Feed, spec: EpisodeSpec) -> None:
        job, tokenizer = backend.job, backend.source.tokenizer
        server, parser = tool_server(spec), MessageParser(tokenizer, job.rl.response_template, False)
        if server.schemas and not parser.knows_calls:
            raise unknown_calls(job.model.name)
        self._rules = Rules(
            server, backend.prompt_encoder, parser, job.rl.max_turns, job.infer.turn_tokens, self._warn
        )
        self._feed, self._warned = feed, set[str]()
        self._is_exact = backend.training or job.train.deterministic
        self.added_tokens = spec.result_tokens if "reset" in server.methods else 0

    @contextlib.contextmanager
    def around(self, engine: Engine) -> Iterator["_Loop"]:
        with contextlib.closing(_Loop(engine, self, self._is_exact)) as loop:
            yield loop

    def start(self, request: Request) -> RunningEpisode:
        row = request.row
        return RunningEpisode(self._rules, request, self._questions[row], self._questions.reader_of(row))

    @functools.cached_property
    def _questions(self) -> Questions:
        return Questions(self._feed, self._rules.encoder.tokenizer, self._feed.job.data.cache_folder())

    def _warn(self, trace: str) -> None:
        """The model sees every error. The user sees the first of each kind, which may be a bug."""
        kind = trace.partition("\n")[0] + trace.rpartition("\n")[2].partition(":")[0]
        if kind not in self._warned and len(self._warned) < _MOST_WARNINGS:
            self._warned.add(kind)
            Console(speaks=True).say(f"Warning: the model got an error from a tool. {printable(trace)}")


class _Key(NamedTuple):
    request_id: Hashable
    sample: int


class _Loop:
    """It takes the engine's place. No more episodes run than the engine has slots, so each keeps its own.

    If it `is_exact`, tools' answers are taken only when nothing is left to decode, all at once. So no batch
    depends on timing, and nor does any rounding. Otherwise each answer is taken as it comes.
    """

    def __init__(self, engine: Engine, episodes: Episodes, is_exact: bool) -> None:
        self._engine, self._episodes, self._is_exact = engine, episodes, is_exact
        self._queue: deque[tuple[_Key, Request]] = deque()
        self._running: dict[_Key, tuple[RunningEpisode, Generator[Wait, Any, Completion]]] = {}
        self._decoding: set[_Key] = set()
        self._waiting: dict[_Key, ToolProcess] = {}
        self._ending: dict[_Key, ToolProcess] = {}
        """They wait only for their reward, and so hold no slot."""
        self._completions: dict[Hashable, list[Any]] = {}
        self._finished: dict[Any, list[Completion]] = {}

    @property
    def wants_requests(self) -> bool:
        return self._engine.wants_requests and len(self._queue) < self._engine.limits.slots

    @property
    def backlog(self) -> int:
        return len(self._queue) + len(self._decoding) + len(self._waiting) - self._engine.limits.slots

    def add_request(self, request_id: Hashable, request: Request) -> None:
        sampling = request.sampling._replace(samples=1)
        self._completions[request_id] = [None] * request.sampling.samples
        for sample in range(request.sampling.samples):
            own = request._replace(sampling=sampling, first_sample=request.first_sample + sample)
            self._queue.append((_Key(request_id, sample), own))

    def step(self) -> dict[Any, list[Completion]]:
        limits = self._engine.limits
        while self._queue and len(self._decoding) + len(self._waiting) < limits.slots:
            key, request = self._queue.popleft()
            episode = self._episodes.start(request)
            self._running[key] = episode, episode.run(limits.max_length)
            self._advance(key, None)
        for key in self._answered():
            self._advance(key, None)
        for key, [completion] in self._engine.step().items():
            self._advance(key, completion)
        finished, self._finished = self._finished, {}
        return finished

    def close(self) -> None:
        for episode, _ in self._running.values():
            episode.close()

    def _answered(self) -> list[_Key]:
        watched = self._ending | ({} if self._is_exact and self._decoding else self._waiting)
        if not watched:
            return []
        ready = set(connection.wait([it.connection for it in watched.values()], 0))
        late = {key: it for key, it in watched.items() if not (it.connection in ready or it.is_overdue)}
        if self._is_exact and late.keys() & self._waiting.keys():
            watched = self._ending
        answered = list(itertools.filterfalse(late.__contains__, watched))
        if late and not (answered or self._decoding):
            connection.wait([it.connection for it in late.values()], _IDLE_SECONDS)
        return answered

    def _advance(self, key: _Key, completion: Completion | None) -> None:
        episode, steps = self._running[key]
        self._decoding.discard(key)
        self._waiting.pop(key, None)
        self._ending.pop(key, None)
        try:
            wait = steps.send(completion)
        except StopIteration as end:
            return self._finish(key, end.value)
        except JobError as error:
            return self._finish(key, Completion([], [], error=EnvironmentFailure(f"in an episode, {error}")))
        if isinstance(wait, Request):
            self._decoding.add(key)
            self._engine.add_request(key, wait)
        elif episode.has_ended:
            self._ending[key] = wait
            self._engine.drop(key)
        else:
            self._waiting[key] = wait

    def _finish(self, key: _Key, completion: Completion) -> None:
        self._running.pop(key)[0].close()
        self._engine.drop(key)
        samples = self._completions[key.request_id]
        samples[key.sample] = completion
        if None not in samples:
            self._finished[key.request_id] = self._completions.pop(key.request_id)
