"""results.jsonl: a line for each input row, in input order."""

import json
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from stagerun.store import durable


def write_results(
    path: Path,
    inputs: Iterable[Any],
    found: Iterable[tuple[int, dict[str, Any]]],
    why_left_out: Callable[[int], str],
) -> None:
    results: dict[int, dict[str, Any]] = {}
    for row, result in found:
        # The pieces of a row that was split add up: numbers as sums, and lists or texts end to end.
        before = results.get(row, {})
        results[row] = {
            name: before[name] + value if name in before else value for name, value in result.items()
        }
    # The replacement for half a character is its JSON escape.
    with durable.partial(path).open("w", encoding="utf-8", errors="backslashreplace") as file:
        for row, cells in enumerate(inputs):
            line = {"row": row, "input": cells} | (
                results[row] if row in results else {"error": why_left_out(row)}
            )
            file.write(json.dumps(line, ensure_ascii=False, default=_plain) + "\n")
    durable.publish(path)


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)
