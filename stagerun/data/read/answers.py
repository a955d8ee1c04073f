"""The number that a reply ends on, and the one that its row expects."""

import re
from decimal import Decimal

from stagerun.data.read import cells
from stagerun.data.read.formats.base import plain
from stagerun.data.read.rows import Row
from stagerun.errors import JobError

# A dash after a number or a word is no sign, as in 5-3.
_NUMBER = re.compile(
    r"(?P<sign>(?<![\w)])[-\u2212][$€£]?)?"
    r"(?P<digits>(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)"
    r"(?:/(?P<divisor>[1-9]\d*))?"
)


def last_number(text: str) -> Decimal | None:
    if not (found := _NUMBER.findall(text)):
        return None
    sign, digits, divisor = found[-1]
    number = Decimal(("-" if sign else "") + digits.replace(",", ""))
    return number / Decimal(divisor) if divisor else number


def expected_number(row: Row, column: str, may_lack: bool) -> Decimal | None:
    """In a mix, some sets `may_lack` the column."""
    if may_lack and not cells.has(row, plain(column)):
        return None
    value = cells.cell(row, column, "rl.answer")
    number = Decimal(str(value)) if type(value) in (int, float) else last_number(str(value))
    if number is None or not number.is_finite():
        raise JobError(
            f"{row.place}: the column {column!r} has no number for the reward final_number: {value!r:.80}. "
            "Mend the row, or set rl.answer."
        )
    return number
