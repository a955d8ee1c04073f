"""Rows that hold a preference: a prompt, the chosen completion and the rejected one."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from stagerun.common.errors import JobError, listed
from stagerun.data.chat.messages import (
    SYSTEM_COLUMNS,
    as_messages,
    calls_a_tool,
    extends_turn,
    history_of,
    read_chat,
    said_by,
)
from stagerun.data.read import cells
from stagerun.data.read.extras import ExtraColumns
from stagerun.data.read.formats.base import plain, roots
from stagerun.data.read.rows import Reader, Row
from stagerun.data.read.shapes import Content, Shape, Texts, ignored_by, text_or_messages
from stagerun.data.read.tokens import Tokens
from stagerun.data.samples import common_length
from stagerun.spec.job import Data

_KEYS = ("data.prompt", "data.chosen", "data.rejected")
# As TRL, ms-swift and OpenAI name them.
_SIDES = (
    ("chosen", "rejected"),
    ("messages", "rejected_response"),
    ("messages", "rejected_messages"),
    ("response", "rejected_response"),
    ("preferred_output", "non_preferred_output"),
)
_EARLIER_TURNS = ("conversations", "messages")
# Chinese, Japanese and their punctuation, Thai, Lao, Tibetan, Burmese and Khmer.
_UNSPACED = (
    "\u3001-\u30ff\u3400-\u9fff\uf900-\ufaff\uff00-\uffef\U00020000-\U0003ffff\u0e00-\u109f\u1780-\u17ff"
)
_LIKE_PROMPTS = ("question", "instruction", "input", "query", "context", "problem", "conversation")
_LIKE_METADATA = re.compile(
    r"(?:^|[\W_])(?:id|idx|index|uu?id|hash|key|source|src|origin|dataset|subset|split|lang|language|locale"
    r"|category|domain|topic|type|kind|tag|label|model|score|rating|difficulty|level|url|file|license|version"
    r"|date|time|timestamp|author|annotator)s?(?:$|[\W_])"
)
# Such as gpt-4, helpful_base, a hash, 007 or a date.
_LIKE_A_NAME = re.compile(
    r"(?=.*[a-z])\w+(?:[-_./:]+\w+)+|[\da-f]{8,}|\d+|\d{4}-\d\d-\d\d.*", re.IGNORECASE | re.ASCII
)
_LIKE_PROSE = re.compile(rf"[^\W\d]\S*\s+\S*[^\W\d]|[{_UNSPACED}]")
_WORD, _LEAST_WORDS_OF_A_PROMPT = re.compile(rf"[{_UNSPACED}]|[^\s{_UNSPACED}]+"), 5
_OPENS_ASSISTANT_TURN = re.compile(r"assistant\s*(?:[:|\n])|\[/INST\]|### Response", re.IGNORECASE)


@dataclass(frozen=True)
class PairShape(Shape):
    """Its templates are the prompt's, which may be empty, and then each side's. `read` gives one side."""

    side: int = 0
    finds_sides: bool = False
    finds_prompt: bool = False
    """Where no key names them, each row's own columns do."""
    needs_prompt: bool = True
    """If not, a pair of whole texts stays plain among chats."""

    def of(self, row: Row) -> "PairShape":
        prompt, *sides = self.templates
        if self.finds_sides:
            sides = list(side_columns(row) or sides)
        if self.finds_prompt:
            prompt = _prompt_column(row, sides, prompt, self.extras.columns)
        templates = (prompt, *sides)
        return self if templates == self.templates else replace(self, templates=templates)

    def _content(self, row: Row) -> Content:
        """A pair with an empty side gives no tokens."""
        prompt, *both = self.parts(row)
        if not all(map(_says_something, both)):
            return Tokens([], [])
        has_turns = bool(prompt) and isinstance(prompt, list)
        if not has_turns:
            both = [_as_last_turn_of(both[0], both[1]), _as_last_turn_of(both[1], both[0])]
        elif len(prompt) > 1 and said_by(prompt[-1]) == ("assistant", _text_of(both[0])):
            # That column has the whole chosen chat.
            prompt = prompt[:-1]
        if all(map(_is_whole_chat, both)) and not has_turns:
            common = _common_length(*both)
            if not all(_says_something(side[common:]) for side in both):
                return Tokens([], [])
            own = both[self.side]
            return read_chat(row, history_of(row) + own[:common], own[common:])
        is_exchange = self.kind == "exchange" and (prompt or self.needs_prompt)
        if is_exchange or self.image_columns(row) or any(isinstance(part, list) for part in (prompt, *both)):
            if not prompt:
                raise JobError(
                    f"{row.place}: these replies have no prompt, which a chat needs. Set data.prompt."
                )
            return self._as_chat(row, [prompt, both[self.side]])
        if self.templates[0]:
            return Texts(prompt, both[self.side])
        start = _end_of_prompt(both[0][: _common_length(*both)])
        return Texts(both[0][:start], both[self.side][start:])

    def parts(self, row: Row) -> list[Any]:
        """The prompt and both sides, each a text or messages."""
        return [_part(template, row, key) for template, key in zip(self.templates, _KEYS, strict=True)]

    def is_usable(self, row: Row) -> bool:
        """As far as can be told without a tokenizer."""
        return self.read(row) != replace(self, side=1).read(row)


def open_pairs(files: list[str], data: Data, extras: ExtraColumns) -> tuple[Reader, Shape]:
    has_keys = bool(data.chosen or data.rejected)
    sides = [(data.chosen or "chosen", data.rejected or "rejected")] if has_keys else _SIDES
    kind: Any = "exchange" if data.chat else "prompt"
    finding: dict[str, Any] = {"finds_sides": not has_keys, "finds_prompt": not data.prompt}
    finding["needs_prompt"] = data.chat != "prompts"
    shapes = [PairShape(kind, (data.prompt or "", *it), extras, ignored_by(data), **finding) for it in sides]
    reader = Reader(files, data, [it.columns for it in shapes])
    first = reader.first()
    if not (has_keys or side_columns(first)):
        raise JobError(
            f"{first.place}: this task needs the columns chosen and rejected. The columns are "
            f"{listed(first.cells)}. Name yours with data.chosen and data.rejected."
            + cells.header_advice(first)
        )
    return reader, shapes[0].of(shapes[0].cleaned(first))


def first_row(files: list[str], data: Data) -> Row:
    """For a task that takes other rows as well as pairs."""
    headers = [*map(set, _SIDES), *(shape.columns for shape in Shape.candidates(data, "labels"))]
    return Reader(files, data, headers).first()


def side_columns(row: Row) -> tuple[str, str] | None:
    named = cells.by_name(row)
    present = [sides for sides in _SIDES if all(name in named for name in sides)]
    return min(present, key=lambda sides: sum(cells.is_empty(named[it]) for it in sides), default=None)


def _prompt_column(row: Row, sides: list[str], of_first_row: str, extras: set[str]) -> str:
    """Empty if the sides hold their prompt. The job has another use for the columns in `extras`."""
    if cells.optional(row, "prompt") is not None:
        return "prompt"
    both = [_part(template, row, key) for template, key in zip(sides, _KEYS[1:], strict=True)]
    if any(map(_is_whole_chat, both)):
        return ""
    used = {column for template in sides for column in cells.columns_of(template)}
    for column in _EARLIER_TURNS:
        if column not in used and not cells.is_empty(cells.optional(row, column)):
            return column
    if "preferred_output" in used and cells.has(row, "input.messages"):
        return "input.messages"
    if any(plain(name) == "prompt" and value == "" for name, value in row.cells.items()):
        return "prompt"
    taken = {root for column in used | extras for root in roots(column)}
    others = {name: it for name, it in row.cells.items() if plain(name) not in taken}
    if others and all(map(_says_something, both)) and both[0] != both[1]:
        shared = both[0][: _common_length(*both)] if all(isinstance(it, str) for it in both) else ""
        for name in sorted(others, key=lambda it: plain(it) not in _LIKE_PROMPTS):
            if _could_be_prompt(plain(name), others[name], shared):
                raise JobError(
                    f"{row.place}: there is no column prompt. If {name!r} is that, set data.prompt={name}. "
                    f"If both sides begin with their prompt, set data.ignore={plain(name)}."
                )
    # Bare completions cannot be told from whole texts. So if the first row has a prompt, this one must too.
    return "prompt" if cells.has(row, "prompt") else of_first_row


def _could_be_prompt(column: str, value: Any, shared: str) -> bool:
    """`shared` is what both sides begin with, and would be taken for the prompt."""
    if not value or (text := str(value).strip()) in shared:
        return False
    if column in _LIKE_PROMPTS:
        return True
    if (
        column in SYSTEM_COLUMNS
        or re.search("chosen|rejected", column)
        or _OPENS_ASSISTANT_TURN.search(shared)
    ):
        return False
    if as_messages(value):
        return True
    # Completions often begin with the same few words, so those are no proof that the sides hold their prompt.
    is_text = isinstance(cells.parsed(value), str)
    if text.endswith("?") or (is_text and _LIKE_PROSE.search(text) and len(text) > len(shared)):
        return True
    if len(_WORD.findall(shared)) >= _LEAST_WORDS_OF_A_PROMPT:
        return False
    # The sides hold no prompt, so a short text may be it, unless its name or its form marks it as metadata.
    is_metadata = _LIKE_METADATA.search(column) or _LIKE_A_NAME.fullmatch(text)
    return is_text and not is_metadata and text.lower() not in ("true", "false", "none", "nan")


def _end_of_prompt(shared: str) -> int:
    """A word that the sides begin alike goes with the completions, so that it is not cut in two."""
    word = re.match(r"(.*\S)\s", shared, re.DOTALL) or re.match(r"(\S*[^\w\s])", shared)
    character = re.match(f"(.*[{_UNSPACED}])", shared, re.DOTALL)
    return max(found.end(1) if found else 0 for found in (word, character))


def _as_last_turn_of(side: Any, other: Any) -> Any:
    """A bare completion beside a whole chat replaces that chat's last turn, as in ms-swift."""
    if _is_whole_chat(side) or not _is_whole_chat(other) or said_by(other[-1])[0] != "assistant":
        return side
    if isinstance(side, str):
        start = len(other) - 1
        while extends_turn(other[start - 1], other[start]):
            start -= 1
        return [*other[:start], {"role": "assistant", "content": side}]
    asked = max((n for n, it in enumerate(other) if said_by(it)[0] == "user"), default=len(other) - 2)
    return other[: asked + 1] + side


def _text_of(side: Any) -> Any:
    return side if isinstance(side, str) else said_by(side[-1])[1]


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
    return bool(calls_a_tool(side[-1]) or (content.strip() if isinstance(content, str) else content))


def _is_whole_chat(side: Any) -> bool:
    return isinstance(side, list) and said_by(side[0])[0] != "assistant"


def _common_length(chosen: Sequence[Any], rejected: Sequence[Any]) -> int:
    """Equal sides keep their last item, so that they count as equal and not as empty."""
    if chosen == rejected:
        return len(chosen) - 1
    return common_length(chosen, rejected)
