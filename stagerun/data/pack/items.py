"""Rows for a model of the user's own. They are not tokens, so a microbatch is just a count of them."""

import hashlib
import itertools
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from stagerun.data.corpus import shuffled
from stagerun.data.pack.batches import Batch, Position
from stagerun.data.samples import EMPTY, Pack

_ROWS_IN_A_DIGEST = 256


@dataclass(frozen=True)
class ItemFeed:
    items: Sequence[Any]
    micro_rows: int
    seed: int | None

    files = ()

    def digests(self, training: bool) -> dict[str, str]:
        """For run.json. Rows that are not yet in memory may each take long to read, so only some count."""
        step = -(-len(self.items) // _ROWS_IN_A_DIGEST)
        some = [len(self.items), *(self.items[index] for index in range(0, len(self.items), step))]
        found = {"samples": hashlib.sha256(_as_bytes(some)).hexdigest()}
        if isinstance(self.items, list | tuple):
            whole = hashlib.sha256()
            for item in self.items:
                whole.update(_as_bytes(item))
            found["rows"] = whole.hexdigest()
        return found

    @property
    def row_count(self) -> int:
        return len(self.items)

    def sets(self) -> dict[str, "ItemFeed"]:
        return {"": self}

    def batches(self, size: int, start: Position | None = None, epochs: int | None = 1) -> Iterator[Batch]:
        for epoch in itertools.islice(itertools.count(), start.epoch if start else 0, epochs):
            order = np.arange(len(self.items))
            order = order if self.seed is None else shuffled(order, self.seed, epoch)
            read = start.packer.get("read", 0) if start and epoch == start.epoch else 0
            while read < len(order):
                packs: list[Pack] = []
                while len(packs) < size and read < len(order):
                    rows = order[read : read + self.micro_rows]
                    packs.append(
                        Pack(rows, np.zeros(len(rows), bool), (1,) * len(rows), tuple(rows.tolist()))
                    )
                    read += len(rows)
                position = Position(epoch, {"read": read})
                yield Batch(packs + [EMPTY] * (size - len(packs)), position, read == len(order))

    def stretches(self, size: int, rows: range) -> Iterator[tuple[range, list[Batch]]]:
        for batch in self.batches(size, Position(0, {"read": rows.start})):
            if (start := batch.packs[0].rows[0]) >= rows.stop:
                return
            yield range(start, start + batch.token_count), [batch]

    def count_batches(self, size: int, start: Position | None, epochs: int) -> int:
        return sum(1 for _ in self.batches(size, start, epochs))

    def check(self, start: Position | None) -> None:
        """Any position can be restored."""

    def contents(self, pack: Pack) -> list[Any]:
        return [self.items[row] for row in pack.rows]

    def inputs(self) -> Iterator[Any]:
        return (self.items[row] for row in range(len(self.items)))

    def marks(self, row: int) -> dict[str, Any]:
        return {}

    def holds_list(self, row: int) -> bool:
        return False

    def why_left_out(self, row: int) -> str:
        raise LookupError(f"Row {row} has no result.")

    def name_rows(self, rows: list[int], most: int = 40) -> str:
        more = " and more" if len(rows) > most else ""
        return f"rows {', '.join(map(str, rows[:most]))}{more} (counted from 0)"


def _as_bytes(value: Any) -> bytes:
    text = json.dumps(value, skipkeys=True, default=lambda it: it.tolist() if hasattr(it, "tolist") else None)
    return text.encode()
