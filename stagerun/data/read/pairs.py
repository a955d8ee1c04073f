"""Rows that hold a preference: a prompt, the chosen reply and the rejected one."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from stagerun.data.chat.messages import Chat, history_of, read_chat, said_by
from stagerun.data.read import cells
from stagerun.data.read.extras import ExtraColumns
from stagerun.data.read.formats.base import plain
from stagerun.data.read.rows import Reader, Row
from stagerun.data.read.shapes import Shape, Texts, Tokens, open_rows, text_or_messages
from stagerun.errors import JobError, listed
from stagerun.spec.job import Data, Purpose

_KEYS = ("data.prompt", "data.chosen", "data.rejected")
_EARLIER_TURNS = ("conversations", "messages")
_LIKE_PROMPTS = ("question", "instruction", "input", "query", "context")


@dataclass(frozen=True)
class PairShape(Shape):
    """Its templates are the prompt's, which may be empty, and then each side's. `read` gives one side."""

    side: int = 0

    def read(self, row: Row) -> Texts | Chat | Tokens:
        """A pair with an empty side gives no tokens."""
        prompt, *both = self.parts(row)
        if not all(map(_says_something, both)):
            return Tokens([], [])
        if _are_whole_chats(both) and not (prompt and isinstance(prompt, list)):
            common = _common_length(*both)
            if not all(_says_something(side[common:]) for side in both):
                return Tokens([], [])
            own = both[self.side]
            return read_chat(row, history_of(row) + own[:common], own[common:])
        if self.kind == "exchange" or any(isinstance(part, list) for part in (prompt, *both)):
            if not prompt:
                raise JobError(
                    f"{row.place}: these replies have no prompt, which a chat needs. Set data.prompt."
                )
            row = cells.with_neighbours(row, cells.lone_column(self.templates[0], row) or "")
            return self._as_chat(row, [prompt, both[self.side]])
        if self.templates[0]:
            return Texts(prompt, both[self.side])
        # The last word that they share goes with the replies, so that no word is cut in two.
        shared = re.match(r"(.*\S)\s", both[0][: _common_length(*both)], re.DOTALL)
        start = shared.end(1) if shared else 0
        return Texts(both[0][:start], both[self.side][start:])

    def parts(self, row: Row) -> list[Any]:
        """The prompt and both sides, each a text or messages."""
        return [_part(template, row, key) for template, key in zip(self.templates, _KEYS, strict=True)]

    def is_usable(self, row: Row) -> bool:
        """As far as can be told without a tokenizer."""
        return self.read(row) != replace(self, side=1).read(row)


def open_rows_or_pairs(
    files: list[str], data: Data, purpose: Purpose, extras: ExtraColumns
) -> tuple[Reader, Shape]:
    """The first row decides the shape of all."""
    if purpose != "compare":
        return open_rows(files, data, purpose, extras)
    replies = (data.chosen or "chosen", data.rejected or "rejected")
    shape = PairShape("exchange" if data.chat else "prompt", (data.prompt or "", *replies), extras)
    reader = Reader(files, data, [shape.columns])
    first = reader.first()
    if not (data.chosen or data.rejected or all(cells.has(first, column) for column in replies)):
        raise JobError(
            f"{first.place}: this task needs the columns chosen and rejected. The columns are "
            f"{listed(first.cells)}. Name yours with data.chosen and data.rejected."
            + cells.header_advice(first)
        )
    prompt = data.prompt or _prompt_column(first, shape)
    return reader, replace(shape, templates=(prompt, *replies))


def _prompt_column(row: Row, shape: PairShape) -> str:
    """Empty if the sides hold their prompt."""
    _, *both = shape.parts(row)
    if cells.has(row, "prompt"):
        return "prompt"
    if _are_whole_chats(both):
        return ""
    if turns := next((column for column in _EARLIER_TURNS if cells.has(row, column)), None):
        return turns
    for name, value in row.cells.items():
        is_candidate = plain(name) in _LIKE_PROMPTS and plain(name) not in shape.roots
        if is_candidate and value and str(value) not in str(both[0]):
            raise JobError(
                f"{row.place}: there is no column prompt. If {name!r} is that, set data.prompt={name}."
            )
    return ""


def _part(template: str, row: Row, key: str) -> Any:
    """A side that is null, or a list of no messages, is empty."""
    if not template:
        return ""
    column = plain(cells.lone_column(template, row) or "")
    for name, value in row.cells.items():
        if plain(name) == column and isinstance(value, dict) and "messages" in value:
            raise JobError(f"{row.place}: {name!r} has its messages inside it. Set {key}={name}.messages.")
    is_null = any(plain(name) == column and value in (None, []) for name, value in row.cells.items())
    return "" if is_null and key != "data.prompt" else text_or_messages(template, row, key)


def _says_something(side: Any) -> bool:
    if isinstance(side, str):
        return bool(side.strip())
    if not side:
        return False
    _, content = said_by(side[-1])
    calls_a_tool = side[-1].get("tool_calls") or side[-1].get("function_call")
    return bool(calls_a_tool or (content.strip() if isinstance(content, str) else content))


def _are_whole_chats(both: list[Any]) -> bool:
    return all(isinstance(side, list) and said_by(side[0])[0] != "assistant" for side in both)


def _common_length(chosen: Sequence[Any], rejected: Sequence[Any]) -> int:
    """Equal sides keep their last item, so that they count as equal and not as empty."""
    if chosen == rejected:
        return len(chosen) - 1
    unlike = (n for n, (one, other) in enumerate(zip(chosen, rejected, strict=False)) if one != other)
    return next(unlike, min(len(chosen), len(rejected)))
