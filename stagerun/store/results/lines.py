"""results.jsonl: a line for each input row, in input order. The file itself says how far a job has come."""

import contextlib
import itertools
import json
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

from stagerun.storage.lookup import storage_of
from stagerun.storage.places import Place
from stagerun.store.results import embeddings

Result = dict[str, Any]
# Enough that a writing thread seldom needs the interpreter's lock, and few enough to take little memory.
_LINES_AT_ONCE = 64


@dataclass
class Summary:
    rows: int = 0
    errors: int = 0
    logprob: float = 0
    scored_tokens: int = 0
    finishes: Counter[str] = field(default_factory=Counter)

    @classmethod
    def of(cls, results: Iterator[Result]) -> "Summary":
        summary = cls()
        for result in results:
            summary.count(result)
        return summary

    def count(self, result: Mapping[str, Any]) -> None:
        """A user's task may give these names to anything."""
        self.rows += 1
        self.errors += "error" in result
        if isinstance(result.get("logprob"), float) and isinstance(result.get("tokens"), int):
            self.logprob += result["logprob"]
            self.scored_tokens += result["tokens"]
        samples = result.get("samples")
        for sample in samples if isinstance(samples, list) else [result]:
            if isinstance(sample, dict) and "generated" in sample and isinstance(sample.get("finish"), str):
                self.finishes[sample["finish"]] += 1

    def describe(self) -> str:
        text = f"{self.rows:,} rows, {self.errors:,} with an error."
        if self.scored_tokens:
            perplexity = math.exp(min(700, -self.logprob / self.scored_tokens))
            text += f" Perplexity: {perplexity:.4f}, over {self.scored_tokens:,} tokens."
        if self.finishes:
            text += (
                f" Ended by: {', '.join(f'{why} {count:,}' for why, count in sorted(self.finishes.items()))}."
            )
        return text


class ResultsFile:
    def __init__(self, path: Place, inputs: Iterator[Any]) -> None:
        """Keeps the whole lines of an earlier job, and `add` removes whatever follows them."""
        self.summary = Summary()
        self._log = storage_of(path).log(path)
        self._early: dict[int, Result] = {}
        self._whole_bytes: int | None = self._recover()
        self._inputs = itertools.islice(inputs, self.summary.rows, None)

    def add(self, results: Mapping[int, Result]) -> None:
        """Writes the rows that come next in input order, and holds the others back."""
        if self._whole_bytes is not None:
            self._log.truncate(self._whole_bytes)
            self._whole_bytes = None
        summary = self.summary
        self._early |= {row: result for row, result in results.items() if row >= summary.rows}
        if summary.rows not in self._early:
            return
        while lines := list(itertools.islice(self._due(), _LINES_AT_ONCE)):
            # A lone surrogate is written as its JSON escape.
            self._log.append(_as_json(lines).encode(errors="backslashreplace"))
            for line in lines:
                summary.count(line)
        self._log.flush(wait=False)

    def _due(self) -> Iterator[Result]:
        row = self.summary.rows
        while row in self._early:
            yield {"row": row, "input": next(self._inputs)} | self._early.pop(row)
            row += 1

    def _recover(self) -> int:
        """Returns the size of the whole lines."""
        size = 0
        with self._log.open() as file:
            for line in file:
                result = None
                with contextlib.suppress(ValueError):
                    result = embeddings.parse_apart(line)[0] if line.endswith(b"\n") else None
                if not isinstance(result, dict) or result.get("row") != self.summary.rows:
                    break
                self.summary.count(result)
                size += len(line)
        return size


class ResultsWriter:
    """Adds each round's results on a thread, while the next round runs. It holds one round at most."""

    def __init__(self, file: ResultsFile) -> None:
        self._file = file
        # The stacks that a hung job prints include the threads whose names begin with "data".
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="data-results")
        self._writing: Future[None] | None = None

    def add(self, results: Mapping[int, Result]) -> None:
        self.wait()
        self._writing = self._thread.submit(self._file.add, results)

    def wait(self) -> None:
        """Returns once the last round is on disk, or raises what writing it has failed with."""
        if self._writing:
            self._writing.result()

    def close(self) -> None:
        """Lets the last round reach the disk. It raises nothing, so that it hides no other error."""
        self._thread.shutdown()


def samples_of(result: Result) -> list[Result]:
    """A result with one completion is its own sample."""
    return result.get("samples", [result])


def write_lines(path: Place, lines: Iterable[Any]) -> int:
    """A whole JSONL file, atomically. Returns how many lines it has."""
    count = 0
    with storage_of(path).writing(path) as draft, draft.open("wb") as file:
        for line in lines:
            file.write(f"{_dumps(line)}\n".encode(errors="backslashreplace"))
            count += 1
    return count


def as_stored(value: Any) -> Any:
    """The value as it would be read back from results.jsonl."""
    return json.loads(json.dumps(value, default=_plain), parse_constant=lambda _: None)


def _as_json(lines: list[Result]) -> str:
    vectors = {
        number: line[embeddings.FIELD]
        for number, line in enumerate(lines)
        if embeddings.is_finite_vector(line.get(embeddings.FIELD))
    }
    texts = dict(zip(vectors, embeddings.to_text(list(vectors.values())), strict=True))
    return "".join(_line_as_json(line, texts.get(number)) + "\n" for number, line in enumerate(lines))


def _line_as_json(line: Result, embedding: str | None) -> str:
    try:
        return _strictly_as_json(line, embedding)
    except ValueError:
        _null_what_is_not_finite(line)
        return _strictly_as_json(line, embedding)


def _null_what_is_not_finite(line: Result) -> None:
    """JSON has no NaN or infinity. In the input they do no harm, but in a result they are an error."""
    for name, value in list(line.items()):
        try:
            _dumps(value)
        except ValueError:
            line[name] = as_stored(value)
            if name != "input":
                line.setdefault("error", f"The task's {name!r} is not finite.")


def _strictly_as_json(line: Result, embedding: str | None) -> str:
    if embedding is None:
        return _dumps(line)
    fields = [
        f'"{name}": [{embedding}]' if name == embeddings.FIELD else _dumps({name: value})[1:-1]
        for name, value in line.items()
    ]
    return "{" + ", ".join(fields) + "}"


def _dumps(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, allow_nan=False, default=_plain)


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)
