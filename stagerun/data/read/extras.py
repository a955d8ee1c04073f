"""What a row carries beside its tokens: fields of numbers, and the group that it belongs to."""

import hashlib
import math
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from stagerun.common.errors import JobError
from stagerun.data.images.rows import ImageRules
from stagerun.data.read import cells
from stagerun.data.read.formats.base import plain
from stagerun.data.read.rows import Row

_WORDS = {"true": 1.0, "false": 0.0}
_LARGEST = float(np.finfo(np.float32).max)


@dataclass(frozen=True)
class ExtraColumns:
    """Its repr is part of the token cache's key."""

    fields: tuple[str, ...] = ()
    token_fields: tuple[str, ...] = ()
    group: str | None = None
    task_fields: tuple[str, ...] = field(default=(), repr=False)
    """Those of `fields` that the task asked for, which messages must not blame on a key."""
    optional_fields: tuple[str, ...] = ()
    """The task reads them where a row has them."""
    has_loss: bool = False
    """Whether the job learns from the rows' tokens, so that a column of weights would have a meaning."""
    has_verdicts: bool = False
    """Whether it would learn a completion that a column marks as bad."""
    settings: dict[str, Any] | None = None
    """In inference, what the settings in a row must agree with."""
    endpoints: tuple[str, ...] = ()
    """Those of OpenAI's API that the job answers. A request to one has settings of its own."""
    images: ImageRules | None = field(default=None, repr=False)
    """None if the model reads only text."""

    @property
    def columns(self) -> set[str]:
        return {plain(name) for name in (*self.fields, *self.token_fields, self.group) if name}

    def of_set(self, image_columns: str | None) -> "ExtraColumns":
        return replace(self, images=self.images and self.images._replace(columns=image_columns))

    def check(self, row: Row) -> None:
        """All that can be checked before the row has tokens."""
        self.fields_of(row)
        self.optional_fields_of(row)
        self.group_of(row)
        for name in self.token_fields:
            _numbers(row, name)

    def fields_of(self, row: Row) -> dict[str, float]:
        found = {}
        for name in self.fields:
            asker = "the task" if name in self.task_fields else "data.fields"
            found[name] = _number(cells.cell(row, name, asker), row, name)
        return found

    def optional_fields_of(self, row: Row) -> dict[str, float]:
        """Those that are not 0."""
        given = {name: cells.optional(row, name) for name in self.optional_fields}
        numbers = {name: _number(value, row, name) for name, value in given.items() if value is not None}
        return {name: number for name, number in numbers.items() if number}

    def token_fields_of(self, row: Row, tokens: int) -> dict[str, np.ndarray]:
        found = {}
        for name in self.token_fields:
            values = _numbers(row, name)
            # The padding of a row of token ids is left out, so its values are too.
            if len(values) > tokens and (mask := cells.optional(row, "attention_mask")) is not None:
                real = np.array(cells.as_list(mask, row, "attention_mask"), bool)
                values = values[real] if len(real) == len(values) else values
            if len(values) != tokens:
                raise JobError(
                    f"{row.place}: the column {name!r} has {len(values):,} values, and the row has "
                    f"{tokens:,} tokens. data.token_fields needs one for each, start and end tokens included."
                )
            found[name] = values
        return found

    def group_of(self, row: Row) -> int | None:
        """A hash of the row's value. A group does not reach into another file."""
        if not self.group:
            return None
        value = str(cells.cell(row, self.group, "data.group")).strip()
        if not value:
            raise JobError(f"{row.place}: the column {self.group!r} is empty. Fill it, or remove the row.")
        digest = hashlib.blake2b(ascii((row.file, value)).encode(), digest_size=8).digest()
        return int.from_bytes(digest, "little")


NO_EXTRAS = ExtraColumns()


def _numbers(row: Row, column: str) -> np.ndarray:
    values = cells.as_list(cells.cell(row, column, "data.token_fields"), row, column)
    return np.array([_number(value, row, column) for value in values], np.float32)


def _number(value: Any, row: Row, column: str) -> float:
    """In a CSV file, a number is text."""
    if isinstance(value, str):
        value = _WORDS.get(value.strip().lower(), value)
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        number = math.nan
    if not abs(number) <= _LARGEST:
        raise JobError(
            f"{row.place}: the column {column!r} must hold finite numbers such as 0.5, and has {value!r:.80}."
        )
    return number
