"""results.jsonl: a line for each input row, in input order. The file itself says how far a job has come."""

import contextlib
import itertools
import json
import math
import os
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from stagerun.store import durable

Result = dict[str, Any]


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
        if "generated" in result and isinstance(result.get("finish"), str):
            self.finishes[result["finish"]] += 1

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
    def __init__(self, path: Path, inputs: Iterator[Any]) -> None:
        """Keeps the whole lines of an earlier job, and removes whatever follows them."""
        self.summary = Summary()
        self._path = path
        self._early: dict[int, Result] = {}
        if path.exists():
            self._recover()
        self._inputs = itertools.islice(inputs, self.summary.rows, None)

    def add(self, results: Mapping[int, Result]) -> None:
        """Writes those whose turn has come, and holds the others until it does."""
        summary = self.summary
        self._early |= {row: result for row, result in results.items() if row >= summary.rows}
        if summary.rows not in self._early:
            return
        is_first = not summary.rows
        # The replacement for half a character is its JSON escape.
        with self._path.open("a", encoding="utf-8", errors="backslashreplace") as file:
            while (result := self._early.pop(summary.rows, None)) is not None:
                line = {"row": summary.rows, "input": next(self._inputs)} | result
                file.write(json.dumps(line, ensure_ascii=False, default=_plain) + "\n")
                summary.count(result)
            file.flush()
            os.fsync(file.fileno())
        if is_first:
            durable.flush(self._path.parent)

    def _recover(self) -> None:
        size = 0
        with self._path.open("rb+") as file:
            for line in file:
                result = None
                with contextlib.suppress(ValueError):
                    result = json.loads(line) if line.endswith(b"\n") else None
                if not isinstance(result, dict) or result.get("row") != self.summary.rows:
                    file.truncate(size)
                    return
                self.summary.count(result)
                size += len(line)


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)
