"""results.jsonl: a line for each input row, in input order."""

import json
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from stagerun.data.rows import Row
from stagerun.store import durable


def write_scores(
    path: Path,
    rows: Iterable[Row],
    scores: Iterable[tuple[int, float, int]],
    why_left_out: Callable[[int], str],
) -> None:
    totals: dict[int, tuple[float, int]] = {}
    # A row that was split has several scores.
    for number, logprob, tokens in sorted(scores):
        before = totals.get(number, (0.0, 0))
        totals[number] = (before[0] + logprob, before[1] + tokens)
    # The replacement for half a character is its JSON escape.
    with durable.partial(path).open("w", encoding="utf-8", errors="backslashreplace") as file:
        for number, row in enumerate(rows):
            line: dict[str, Any] = {"row": number, "input": row.cells}
            if number not in totals:
                line["error"] = why_left_out(number)
            else:
                line["logprob"], line["tokens"] = totals[number]
            file.write(json.dumps(line, ensure_ascii=False, default=str) + "\n")
    durable.publish(path)
