"""What a report shows of one run folder, which may still be growing."""

import itertools
import json
import math
import statistics
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from stagerun.errors import JobError
from stagerun.store.attempts import read_attempts
from stagerun.store.folder import RunFolder, read_lines
from stagerun.store.profiles import read_lanes
from stagerun.store.results import Summary

_SAMPLES, _LONGEST_CELL = 10, 600


class Run:
    def __init__(self, path: str | Path) -> None:
        self.folder = folder = RunFolder(path)
        if not (record := folder.read_record()):
            raise JobError(f"{path} is no run folder, or its job has yet to start.")
        self.record = record
        self.attempts = read_attempts(folder.attempts)
        self.lanes = read_lanes(folder.profile)
        self.job = folder.config.read_text(encoding="utf-8") if folder.config.exists() else ""
        self.metrics = [line | self._rates(line) for line in read_lines(folder.metrics)]
        self.samples = [
            {name: _cell(value) for name, value in line.items()}
            for line in itertools.islice(_a_line_for_each_reply(read_lines(folder.results)), _SAMPLES)
        ]

    @property
    def state(self) -> str:
        if self.attempts:
            return self.attempts[-1].ending or "running, or killed"
        return "finished" if self.record.finished_steps or self.record.results_bytes else "unfinished"

    def series(self, name: str) -> list[tuple[float, float]]:
        return [(line["step"], line[name]) for line in self.metrics if _is_number(line.get(name))]

    def facts(self, results: Summary | None = None) -> dict[str, str]:
        """Counting the results takes a pass over them, unless their writer gives its own count."""
        keys = self.record.keys
        found = {"State": self.state, "Model": keys["model.name"] or keys["code.model"]}
        found |= {"Data": keys["data.path"] or keys["code.data"], "Restarts": str(len(self.attempts[1:]))}
        if self.record.kind == "infer":
            return found | {"Results": (results or Summary.of(read_lines(self.folder.results))).describe()}
        total = f" of {self.attempts[-1].total:,}" if self.attempts else ""
        found["Steps"] = f"{self.metrics[-1]['step'] if self.metrics else 0:,}{total}"
        for title, name in (("Loss", "loss"), ("Evaluation loss", "eval_loss")):
            if series := self.series(name):
                found[title] = f"{series[-1][1]:.4f}"
        for title, name, form in (("Tokens/s", "rate", "{:,.0f}"), ("Pack fill", "fill", "{:.1f}%")):
            if values := [value for _, value in self.series(f" {name}")]:
                found[f"{title}, median"] = form.format(statistics.median(values))
        return found

    def _rates(self, line: dict[str, Any]) -> dict[str, float]:
        """Their names begin with a space, which no task's metric is likely to."""
        room = next((it.room for it in reversed(self.attempts) if it.after < line["step"]), None)
        fill = {" fill": 100 * line["tokens"] / room} if room else {}
        return fill | {" rate": line["tokens"] / line["seconds"]}


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and math.isfinite(value)


def _a_line_for_each_reply(results: Iterable[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    """A user's task may give that name to anything."""
    for result in results:
        replies = result.get("samples")
        if replies and isinstance(replies, list) and all(isinstance(it, dict) for it in replies):
            common = {name: value for name, value in result.items() if name != "samples"}
            yield from (common | reply for reply in replies)
        else:
            yield result


def _cell(value: Any) -> str:
    if isinstance(value, dict):
        return "\n".join(f"{name}: {_cell(inner)}" for name, inner in value.items())
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    longest = _LONGEST_CELL if isinstance(value, str) else _LONGEST_CELL // 6
    return text if len(text) <= longest else f"{text[:longest]}…"
