"""Turns rows into requests, and requests that are over into results."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from stagerun.data.corpus import Corpus
from stagerun.generation.detokenizer import Detokenizer
from stagerun.generation.plan import NO_TARGET
from stagerun.generation.sampling import NO_MATCH, NOT_FINITE
from stagerun.generation.scheduler import Request
from stagerun.spec.sampling import Sampling
from stagerun.store.results import Result
from stagerun.tasks.base import short_floats
from stagerun.tasks.score import Score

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

    detokenizer: Detokenizer
    end_tokens: frozenset[int]
    sampling: Sampling
    max_new_tokens: int
    most_positions: int | None
    has_schema: bool = False
    gives_tokens: bool = False

    def result(self, reply: Request) -> Result | None:
        count, last = len(reply.tokens) - reply.prompt_length, reply.tokens[-1]
        if last == NOT_FINITE:
            return {"error": f"The model's output for token {count} is not finite."}
        if last == NO_MATCH:
            rules = "infer.schema" if self.has_schema else "the model's generation_config.json"
            return {"error": f"No token {count} could be found that follows {rules}."}
        if reply.opens_message is None:
            # A schema spells out the whole text, with any space at its start.
            prompt = reply.tokens[: reply.prompt_length]
            reply.opens_message = not self.has_schema and self.detokenizer.opens_message(prompt)
        if not (why := self._why_it_ends(reply, count)):
            return None
        new = reply.tokens[reply.prompt_length :]
        text = self.detokenizer.text(new, reply.opens_message, has_end_token=last in self.end_tokens)
        result = {"generated": text, "finish": why, "tokens": count}
        if self.gives_tokens:
            result |= {"token_ids": new, "token_logprobs": short_floats(np.array(reply.logprobs))}
        return result

    def _why_it_ends(self, reply: Request, count: int) -> str | None:
        is_full = count >= self.sampling.longest_reply(self.max_new_tokens, reply.prompt_length)
        if reply.tokens[-1] in self.end_tokens:
            # An end token that was forced has cut the reply off all the same.
            return "length" if is_full and self.sampling.forced_eos_token_id else "eos"
        if self.detokenizer.has_just_stopped(reply.tokens, reply.prompt_length, bool(reply.opens_message)):
            return "stop"
        if is_full:
            return "length"
        return "context" if self.most_positions and len(reply.tokens) >= self.most_positions else None
