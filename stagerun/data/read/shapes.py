"""What a row is: a text, a prompt and its completion, a chat, or tokens. No tokenizer is needed here."""

import itertools
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple, Self

from stagerun.data.chat.messages import Chat, as_messages, history_of, read_chat, said_by
from stagerun.data.read import cells
from stagerun.data.read.extras import ExtraColumns
from stagerun.data.read.formats.base import MOST_CHARACTERS, roots
from stagerun.data.read.rows import Reader, Row
from stagerun.errors import JobError, listed
from stagerun.spec.job import Data, Purpose

_NO_LABEL = -100
_NO_EXTRAS = ExtraColumns()


class Texts(NamedTuple):
    prompt: str | None
    """A plain text has none."""
    completion: str


class Tokens(NamedTuple):
    ids: list[int]
    labelled: list[bool]


@dataclass(frozen=True)
class Shape:
    kind: Literal["tokens", "messages", "prompt", "text", "exchange", "opening", "question"]
    """An opening is a prompt alone. As chats, a prompt becomes an exchange, and an opening a question."""
    templates: tuple[str, ...]
    extras: ExtraColumns = field(default=_NO_EXTRAS, repr=False)
    """Left out of the repr, which is part of the key of every stored cache and inference run."""

    @classmethod
    def candidates(cls, data: Data, purpose: Purpose) -> list[Self]:
        """The shape that the keys give, or else those that need no key, in order of preference."""
        given = [cls("tokens", (data.tokens,))] if data.tokens else []
        given += [cls("messages", (data.messages,))] if data.messages else []
        pair = cls("prompt", (data.prompt or "prompt", data.completion or "completion"))
        given += [pair] if data.prompt or data.completion else []
        given += [cls("text", (data.text,))] if data.text else []
        if len(given) > 1:
            raise JobError(f"Set either data.{given[0].kind} or data.{given[1].kind}, but not both.")
        usual = [
            cls("tokens", ("input_ids",)),
            cls("messages", ("messages",)),
            cls("messages", ("conversations",)),
        ]
        shapes = given or [*usual, pair, cls("text", ("text",))]
        if pair in shapes and purpose != "predict":
            opening, at = cls("opening", pair.templates[:1]), shapes.index(pair)
            if purpose == "continue" or (data.prompt and not data.completion):
                shapes[at] = opening
            elif not given:
                shapes.append(opening)
        if not given:
            shapes += cls._of_batch_files(purpose)
        as_chat: dict[str, Any] = {"prompt": "exchange", "opening": "question"}
        as_chat |= {} if purpose == "predict" else {"text": "question"}
        return [cls(as_chat.get(it.kind, it.kind), it.templates) for it in shapes] if data.chat else shapes

    @classmethod
    def _of_batch_files(cls, purpose: Purpose) -> list[Self]:
        """OpenAI's: of requests for chats, for completions and for embeddings."""
        shapes = [cls("messages", ("body.messages",))]
        if purpose != "predict":
            shapes += [cls("opening", ("body.prompt",)), cls("text", ("body.input",))]
        return shapes

    @cached_property
    def roots(self) -> set[str]:
        """Its columns, and those that its paths could start in."""
        return {root for column in self.columns for root in roots(column)}

    @cached_property
    def columns(self) -> set[str]:
        return {column for template in filter(None, self.templates) for column in cells.columns_of(template)}

    def read(self, row: Row) -> Texts | Chat | Tokens:
        first = self.templates[0]
        if self.kind == "tokens":
            return read_tokens(row, first)
        if self.kind == "messages":
            messages = cells.as_list(cells.cell(row, first, "data.messages"), row, first)
            return read_chat(cells.with_neighbours(row, first), [], messages)
        if self.templates[1:] == ("completion",) and not cells.has(row, "completion"):
            _refuse_pairs(row)
            raise JobError(
                f"{row.place}: there is no column 'completion' to go with the prompt. The columns are "
                f"{listed(row.cells)}. Set data.completion, or run prompts alone with infer.task=generate."
            )
        keys = ("data.text",) if self.kind == "text" else ("data.prompt", "data.completion")
        parts = [
            text_or_messages(template, row, key) for template, key in zip(self.templates, keys, strict=False)
        ]
        if self.kind in ("exchange", "question") or any(isinstance(part, list) for part in parts):
            return self._as_chat(cells.with_neighbours(row, cells.lone_column(first, row) or ""), parts)
        return Texts(parts[0] if len(parts) > 1 else None, parts[-1])

    def _as_chat(self, row: Row, parts: list[Any]) -> Chat:
        if not any(parts):
            return read_chat(row, [], [])
        asked = parts[0] if isinstance(parts[0], list) else [{"role": "user", "content": parts[0]}]
        history = [] if "history" in self.columns else history_of(row)
        if len(parts) == 1:
            return read_chat(row, history, asked)
        answered = parts[1] if isinstance(parts[1], list) else [{"role": "assistant", "content": parts[1]}]
        if parts[0] in ("", "[]") and isinstance(parts[1], list):
            return read_chat(row, history, answered)
        # In preference data such as UltraFeedback, the completion's messages repeat the prompt.
        said, prompt = list(map(said_by, answered)), list(map(said_by, asked))
        for start in range(len(said) - len(prompt)):
            if said[start : start + len(prompt)] == prompt:
                return read_chat(
                    row, history + answered[: start + len(prompt)], answered[start + len(prompt) :]
                )
        return read_chat(row, history + asked, answered)


def text_or_messages(template: str, row: Row, key: str) -> Any:
    column = cells.lone_column(template, row)
    messages = None if column is None else as_messages(cells.cell(row, column, key))
    return messages or cells.fill(template, row, key)


def open_rows(
    files: list[str], data: Data, purpose: Purpose = "predict", extras: ExtraColumns = _NO_EXTRAS
) -> tuple[Reader, Shape]:
    """The first row decides the shape of all."""
    shapes = Shape.candidates(data, purpose)
    # A batch file is JSON, and a table's column named body is no sign of one.
    headers = [it.columns for it in shapes if len(shapes) == 1 or not it.templates[0].startswith("body.")]
    reader = Reader(files, data, headers)
    first = reader.first()
    for shape in shapes:
        if len(shapes) == 1 or all(cells.has(first, column) for column in shape.columns):
            return reader, replace(shape, extras=extras)
    if purpose != "predict":
        raise JobError(
            f"{first.place}: there is no column text, prompt, messages, conversations or input_ids. "
            f"The columns are {listed(first.cells)}. Name yours with data.text, data.prompt or data.messages."
            + cells.header_advice(first)
        )
    _refuse_pairs(first)
    raise JobError(
        f"{first.place}: there is no column text, messages, conversations or input_ids, nor prompt and "
        f"completion. The columns are {listed(first.cells)}. Name yours with data.text, with data.messages, "
        f"or with data.prompt and data.completion.{cells.header_advice(first)}"
    )


def _refuse_pairs(row: Row) -> None:
    if cells.has(row, "chosen") and cells.has(row, "rejected"):
        raise JobError(
            f"{row.place}: these rows are preference pairs. Set train.task to dpo, orpo or reward. "
            "Or name one side with data.completion or data.messages."
        )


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

    labelled = [True] * len(ids)
    if labels := beside("labels"):
        if any(label not in (token, _NO_LABEL) for label, token in zip(labels, ids, strict=True)):
            raise JobError(
                f"{row.place}: each label must be its own token or {_NO_LABEL}. Do not shift them."
            )
        labelled = [label != _NO_LABEL for label in labels]
    for mask in filter(None, map(beside, ("completion_mask", "assistant_masks"))):
        labelled = [before and bool(value) for before, value in zip(labelled, mask, strict=True)]
    if real := beside("attention_mask"):
        return Tokens(list(itertools.compress(ids, real)), list(itertools.compress(labelled, real)))
    return Tokens(ids, labelled)
