"""The reward functions that have a plain name."""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass
from decimal import Decimal
from typing import Any, NoReturn

from stagerun.common.errors import JobError
from stagerun.data.read import cells
from stagerun.data.read.formats.base import plain
from stagerun.data.read.rows import Row
from stagerun.rewards.numbers import Number, final_number, number_in
from stagerun.spec.job import Job
from stagerun.spec.rewards import READ_ANSWERS, RewardSpec

# Such as 10 000, or 18 dollars. As LaTeX, those would be products.
_WORDED_NUMBER = re.compile(r"-?\$?\d(?:[ ,.]?\d)*(?: [A-Za-z]{3,})*\.?")


@dataclass(frozen=True)
class BuiltinRewards:
    """A method with a reward's name scores one completion, from its text, token count and row."""

    job: Job
    spec: RewardSpec

    def final_number(self, text: str, tokens: int, row: Row) -> float | None:
        if (expected := self._expected_number(row)) is None:
            return None
        given = final_number(text)
        return float(given is not None and given.matches(expected))

    def exact_match(self, text: str, tokens: int, row: Row) -> float | None:
        expected = self._expected_texts(row)
        return None if expected is None else float(_after_reasoning(text) in expected)

    def math_verify(self, text: str, tokens: int, row: Row) -> float | None:
        """None where the library cannot read the right answer."""
        from math_verify import parse, verify

        expected = self._expected_latex(row)
        if not (parsed := expected and parse(expected, fallback_mode="no_fallback")):
            return None
        if "<think>" in (given := _after_reasoning(text)):
            return 0.0
        return float(verify(parsed, parse(_delimited(given) if "\\" in given else given)))

    def json_valid(self, text: str, tokens: int, row: Row) -> float:
        try:
            json.loads(_after_reasoning(text), parse_constant=_no_json, parse_int=str)
        except (ValueError, RecursionError):
            return 0.0
        return 1.0

    def regex(self, text: str, tokens: int, row: Row) -> float:
        return float(bool(re.search(str(self.spec.regex), text)))

    def length_penalty(self, text: str, tokens: int, row: Row) -> float:
        return -tokens / self.job.infer.max_new_tokens

    def check_row(self, row: Row) -> bool:
        """Refuses an answer that cannot be read. Returns whether the row has one."""
        readers = zip(
            READ_ANSWERS, (self._expected_number, self._expected_texts, self._expected_latex), strict=True
        )
        return None not in [read(row) for name, read in readers if name in self.spec.paths]

    def check_rows(self, rows: Iterable[Row]) -> None:
        names = [it for it in READ_ANSWERS if it in self.spec.paths]
        if names and not sum(map(self.check_row, rows)):
            raise JobError(
                f"No set has the column {self.spec.answer!r}, for the reward {names[0]}. Set {self._key}."
            )

    @property
    def _key(self) -> str:
        return f"{self.spec.section}.answer"

    def answer(self, row: Row) -> Any:
        """In a mix, some sets may lack the column."""
        if self.job.data.mix and not cells.has(row, plain(self.spec.answer)):
            return None
        return cells.cell(row, self.spec.answer, self._key)

    def _expected_number(self, row: Row) -> Number | None:
        if (value := self.answer(row)) is None:
            return None
        return number_in(value) or self._refuse(row, value, "final_number", "one number")

    def _expected_texts(self, row: Row) -> list[str] | None:
        if (value := self.answer(row)) is None:
            return None
        listed = value if isinstance(value, list) else [value]
        if not listed or any(isinstance(it, dict | list | None) for it in listed):
            self._refuse(row, value, "exact_match", "a text, or a list of right texts")
        # pandas saves a column of whole numbers as floats, if one is missing.
        listed = [*listed, *(int(it) for it in listed if isinstance(it, float) and it.is_integer())]
        return [json.dumps(it) if isinstance(it, bool) else str(it).strip() for it in listed]

    def _expected_latex(self, row: Row) -> str | None:
        if (value := self.answer(row)) is None:
            return None
        # In LaTeX, the e of an exponent would be Euler's number.
        value = f"{Decimal(repr(value)):f}" if isinstance(value, float) else value
        # GSM8K has its answer after these marks.
        if isinstance(value, dict | list) or not (text := str(value).rpartition("####")[2].strip()):
            self._refuse(row, value, "math_verify", "a number or an expression")
        return text if " " in text and _WORDED_NUMBER.fullmatch(text) else _delimited(text)

    def _refuse(self, row: Row, value: Any, reward: str, form: str) -> NoReturn:
        column = self.spec.answer
        path = f" It takes a path too, such as {column}.NAME." if isinstance(value, dict | list) else ""
        raise JobError(
            f"{row.place}: the reward {reward} cannot read the column {column!r} as {form}: "
            f"{value!r:.80}. Fix the row, write a reward function of your own, or set {self._key}.{path}"
        )


def _delimited(text: str) -> str:
    """The library finds LaTeX only between delimiters."""
    return text if re.search(r"\\boxed|\\[(\[]|(?<!\\)\$.+\$", text, re.DOTALL) else f"${text}$"


def _after_reasoning(text: str) -> str:
    return text.rpartition("</think>")[2].strip()


def _no_json(constant: str) -> NoReturn:
    raise ValueError(constant)
