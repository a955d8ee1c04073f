"""Turns rows into requests, and requests that are over into results."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from stagerun.data.corpus import Corpus
from stagerun.infer.generation.plan import NO_TARGET
from stagerun.infer.generation.sampling import NO_MATCH, NOT_FINITE
from stagerun.infer.generation.scheduler import Request
from stagerun.store.results import Result
from stagerun.tasks.base import short_floats
from stagerun.tasks.score import Score

# Enough for a character whose bytes are tokens of their own, at either end of a stop string.
_SPARE_TOKENS = 8

Requests = Callable[[int], list[Request] | str]
"""For a row: as many as for any other, or else why it has none."""


class RowQueue(Iterator[Request]):
    """This replica's rows. It runs dry at the horizon, and goes on when that moves."""

    def __init__(self, requests_of: Requests, rows: Iterator[int]) -> None:
        self._requests_of, self._rows = requests_of, rows
        self._samples = 0
        self._next_row = next(rows, None)
        self._requests: deque[Request] = deque()
        self._parts: dict[int, dict[int, Result]] = defaultdict(dict)
        self._results: dict[int, Result] = {}
        self.horizon = 0

    def __next__(self) -> Request:
        while not self._requests and (row := self._next_row) is not None and row < self.horizon:
            self._next_row = next(self._rows, None)
            found = self._requests_of(row)
            if isinstance(found, str):
                self._results[row] = {"error": found}
            else:
                self._requests.extend(found)
                self._samples = len(found)
        if not self._requests:
            raise StopIteration
        return self._requests.popleft()

    def add(self, request: Request) -> None:
        """One that is over."""
        assert request.result is not None
        if self._samples <= 1:
            self._results[request.row] = request.result
            return
        self._parts[request.row][request.sample] = request.result
        if len(self._parts[request.row]) == self._samples:
            samples = [result for _, result in sorted(self._parts.pop(request.row).items())]
            errors = [{"error": it["error"]} for it in samples if "error" in it]
            self._results[request.row] = {"samples": samples} | (errors[0] if errors else {})

    def take_results(self) -> dict[int, Result]:
        results, self._results = self._results, {}
        return results


def requests_of(corpus: Corpus, samples: int, row: int) -> list[Request] | str:
    """With no samples, the row is scored."""
    pieces = corpus.fit.pieces(corpus[row])
    if not pieces:
        return corpus.fit.why_left_out(corpus[row])
    tokens, labelled = pieces[0].tokens, pieces[0].labelled
    if samples:
        return [Request(row, tokens.tolist(), sample) for sample in range(samples)]
    end = np.flatnonzero(labelled)[-1]
    targets = np.where(labelled, tokens.astype(np.int64), NO_TARGET)[1 : end + 1]
    return [Request(row, tokens[:end].tolist(), targets=targets)]


def score_of(task: Score, request: Request) -> Result | None:
    assert request.targets is not None
    tokens = request.targets[request.targets != NO_TARGET]
    return task.score(np.array(request.logprobs), tokens) if len(request.logprobs) == len(tokens) else None


@dataclass(frozen=True)
class StopRules:
    """When a reply ends, and what its result is."""

    tokenizer: Any
    end_tokens: frozenset[int]
    stops: list[str]
    most_new: int
    most_positions: int | None
    keeps_special_tokens: bool = False
    gives_tokens: bool = False

    def result(self, reply: Request) -> Result | None:
        count, last = len(reply.tokens) - reply.prompt_length, reply.tokens[-1]
        if last == NOT_FINITE:
            return {"error": f"The model's output for token {count} is not finite."}
        if last == NO_MATCH:
            return {"error": f"No token {count} could be found that follows infer.schema."}
        if not (why := self._why_it_ends(reply, count)):
            return None
        new = reply.tokens[reply.prompt_length :]
        result = {"generated": self._text(new, why), "finish": why, "tokens": count}
        if self.gives_tokens:
            result |= {"token_ids": new, "token_logprobs": short_floats(np.array(reply.logprobs))}
        return result

    def _why_it_ends(self, reply: Request, count: int) -> str | None:
        if reply.tokens[-1] in self.end_tokens:
            return "eos"
        if self.stops:
            # Only its end is decoded each time, since decoding it all would take quadratic time.
            window = min(count, max(len(stop.encode()) for stop in self.stops) + _SPARE_TOKENS)
            if all(self._stop_in(reply.tokens[-last:]) is not None for last in (window, count)):
                return "stop"
        if count >= self.most_new:
            return "length"
        return "context" if self.most_positions and len(reply.tokens) >= self.most_positions else None

    def _stop_in(self, tokens: list[int]) -> int | None:
        """With the special tokens, since a stop string may be one."""
        text = self.tokenizer.decode(tokens)
        return min((at for stop in self.stops if (at := text.find(stop)) >= 0), default=None)

    def _text(self, tokens: list[int], why: str) -> str:
        if why != "stop":
            kept = tokens[:-1] if why == "eos" else tokens
            return self.tokenizer.decode(kept, skip_special_tokens=not self.keeps_special_tokens)
        text = self.tokenizer.decode(tokens)[: self._stop_in(tokens)]
        if not self.keeps_special_tokens:
            for token in set(tokens) & set(self.tokenizer.all_special_ids):
                text = text.replace(self.tokenizer.decode([token]), "")
        return text
