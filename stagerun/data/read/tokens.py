"""Rows that were tokenized beforehand, with the masks that other trainers put beside the ids."""

import itertools
from typing import Any, NamedTuple

from stagerun.common.errors import JobError
from stagerun.data.read import cells
from stagerun.data.read.formats.base import MOST_CHARACTERS
from stagerun.data.read.rows import Row

_NO_LABEL = -100


class Tokens(NamedTuple):
    ids: list[int]
    labelled: list[bool]


def read_tokens(row: Row, column: str) -> Tokens:
    ids = cells.as_list(cells.cell(row, column, "data.tokens"), row, column)
    if (
        len(ids) > MOST_CHARACTERS
        or set(map(type, ids)) - {int}
        or not all(0 <= token < 2**31 for token in ids)
    ):
        raise JobError(f"{row.place}: the column {column!r} must hold up to {MOST_CHARACTERS:,} token ids.")

    row = cells.with_neighbours(row, column)

    def beside(name: str) -> list[Any] | None:
        if (value := cells.optional(row, name)) is None:
            return None
        if len(values := cells.as_list(value, row, name)) != len(ids):
            raise JobError(f"{row.place}: {name} has {len(values)} values, and {column} has {len(ids)}.")
        return values

    positions, parts = beside("position_ids"), cells.parsed(cells.optional(row, "seq_lengths"))
    real = beside("attention_mask")
    if (positions and list(itertools.compress(positions, real or [1] * len(ids))).count(0) > 1) or (
        isinstance(parts, list) and len(parts) > 1
    ):
        raise JobError(
            f"{row.place}: by its position_ids or seq_lengths, the row is several documents packed together. "
            "Give each a row of its own. To read it as one, set data.ignore=position_ids,seq_lengths."
        )
    labelled = [True] * len(ids)
    if labels := beside("labels"):
        if any(label not in (token, _NO_LABEL) for label, token in zip(labels, ids, strict=True)):
            raise JobError(
                f"{row.place}: each label must be its own token or {_NO_LABEL}. Do not shift them."
            )
        labelled = [label != _NO_LABEL for label in labels]
    for mask in filter(None, map(beside, ("completion_mask", "assistant_masks", "loss_mask"))):
        labelled = [before and bool(value) for before, value in zip(labelled, mask, strict=True)]
    if real:
        return Tokens(list(itertools.compress(ids, real)), list(itertools.compress(labelled, real)))
    return Tokens(ids, labelled)
