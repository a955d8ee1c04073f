"""The classes of a data set's rows, for training a classifier."""

import re
import unicodedata
from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal

import numpy as np

from stagerun.common.errors import JobError, suggestion
from stagerun.data.read import cells
from stagerun.data.read.rows import Reader, Row

MOST_CLASSES = 10_000


def label_of(row: Row, column: str) -> str:
    """The same whether a file holds 1, 1.0 or "1", as the same table does in JSON, Parquet and CSV."""
    value = cells.cell(row, column, "data.label")
    text = unicodedata.normalize("NFKC", str(value)).strip()
    if text.lower() in ("", "nan"):
        raise JobError(
            f"{row.place}: the label in the column {column!r} is empty. Fill it, or remove the row."
        )
    if isinstance(value, list | dict | bytes):
        raise JobError(f"{row.place}: the column {column!r} must hold one label, as a string or an integer.")
    if re.fullmatch(r"-?\d+\.\d+([eE][+-]?\d\d?)?", text) and (number := Decimal(text)) == int(number):
        return str(int(number))
    return text.lower() if text.lower() in ("true", "false") else text


def is_integer(label: str) -> bool:
    return bool(re.fullmatch(r"0|-?[1-9][0-9]*", label))


@dataclass(frozen=True)
class Labels:
    """Each row's label."""

    places: dict[str, str]
    """Each label that occurs, with where it first does."""
    numbers: np.ndarray
    """For each row, its label's place in `places`."""

    @classmethod
    def read(cls, reader: Reader, column: str) -> "Labels":
        places: dict[str, str] = {}
        known: dict[str, int] = {}
        numbers = array("h")
        for row in reader.rows():
            if (label := label_of(row, column)) not in known:
                if len(known) == MOST_CLASSES:
                    raise JobError(
                        f"The column {column!r} has over {MOST_CLASSES:,} labels. Check data.label."
                    )
                known[label], places[label] = len(known), row.place
            numbers.append(known[label])
        return cls(places, np.array(numbers))

    @classmethod
    def joined(cls, parts: Sequence["Labels"]) -> "Labels":
        places: dict[str, str] = {}
        for part in parts:
            places |= {label: place for label, place in part.places.items() if label not in places}
        known = {label: number for number, label in enumerate(places)}
        return cls(
            places,
            np.concatenate([np.array([known[it] for it in part.places])[part.numbers] for part in parts]),
        )

    def lone(self) -> list[str]:
        """The labels that only one row has, each with its place. Such a label is often a typo."""
        counts = np.bincount(self.numbers)
        return [
            f"{label!r} ({place})"
            for (label, place), n in zip(self.places.items(), counts, strict=True)
            if n == 1
        ]

    def names(self) -> tuple[str, ...]:
        """Sorted, so that they do not depend on the order of the rows."""
        spellings: dict[str, str] = {}
        for label, place in self.places.items():
            if (first := spellings.setdefault(label.casefold(), label)) != label:
                raise JobError(
                    f"{place}: the label {label!r} differs from {first!r} only in letter case. "
                    "Fix it, or list the classes in train.labels."
                )
        if len(self.places) < 2:
            raise JobError(f"Every row has the label {next(iter(self.places))!r}. Check data.label.")
        if all(re.fullmatch(r"-?\d+(\.\d+)?", label) for label in self.places):
            if fraction := next((label for label in self.places if "." in label), None):
                raise JobError(
                    f"{self.places[fraction]}: the label {fraction} is a fraction, and a classifier does no "
                    "regression. If these are classes, list them in train.labels."
                )
            return tuple(sorted(self.places, key=int))
        return tuple(sorted(self.places))

    def classes(self, names: Sequence[str]) -> np.ndarray:
        """For each row, its class's place in `names`."""
        known = {unicodedata.normalize("NFKC", name).casefold(): number for number, name in enumerate(names)}
        # Data sets on the hub hold a class's number, and keep the names apart.
        if not any(map(is_integer, names)):
            known |= {str(number): number for number in range(len(names))}
        known |= {name: number for number, name in enumerate(names)}
        found = []
        for label, place in self.places.items():
            if (number := known.get(label, known.get(label.casefold()))) is None:
                raise JobError(
                    f"{place}: the label {label!r} is none of the classes, {', '.join(names):.300}."
                    f"{suggestion(label, names)} List them all in train.labels, where a number counts from 0."
                )
            found.append(number)
        return np.array(found, np.int64)[self.numbers]
