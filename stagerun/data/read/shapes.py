"""What a row is: a text, a prompt and its completion, a chat, or tokens. No tokenizer is needed here."""

import re
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple, Self

from stagerun.common.errors import JobError, listed
from stagerun.data.chat.messages import Chat, as_messages, history_of, read_chat, said_by
from stagerun.data.images.rows import ImageRules, refuse_stray_images, refuse_stray_prompt, with_images
from stagerun.data.read import batch_file, cells, requests
from stagerun.data.read.extras import NO_EXTRAS, ExtraColumns
from stagerun.data.read.formats.base import plain, roots
from stagerun.data.read.responses_api import as_chat_request
from stagerun.data.read.rows import Reader, Row
from stagerun.data.read.tokens import Tokens, read_tokens
from stagerun.data.read.unused import refuse_unused
from stagerun.spec.job import Data
from stagerun.spec.key_rules import split_list
from stagerun.tasks.registry import OWN_ROWS, key_for, tasks_that_read

_COMPLETION_COLUMNS = ("completion", "response", "output")
# Also a list that pandas wrote into a CSV file, with Python's quotes.
_LIKE_MESSAGES = re.compile(
    r"""\s*\[\s*\{(?=\s*["'](role|from|content)["']).*?["'](role|from)["']\s*:\s*["'](system|user|human|assistant)""",
    re.DOTALL,
)

_NO_TEXT = ("",)
"""The templates of a row that has only an image."""
_LIKE_A_SENTENCE = re.compile(r"[^{}]+\s[^{}]+[.?!:]\s*")

Needs = Literal["labels", "text", "prompt"]
"""What a task needs of a row: tokens of which some have labels, its whole text, or a prompt to continue."""


class Texts(NamedTuple):
    prompt: str | None
    """A plain text has none."""
    completion: str

    @property
    def whole(self) -> str:
        return (self.prompt or "") + self.completion

    def after(self, prefix: str) -> "Texts":
        if self.prompt is None:
            return Texts(None, prefix + self.completion)
        return Texts(prefix + self.prompt, self.completion)


class TextList(NamedTuple):
    """The inputs of one request for embeddings."""

    items: list[Texts | Tokens]


Content = Texts | Chat | Tokens | TextList


@dataclass(frozen=True)
class Shape:
    kind: Literal["tokens", "messages", "prompt", "text", "exchange", "opening", "question"]
    """prompt is a prompt with its completion, and opening is a prompt alone. With data.chat they become
    exchange and question. The token cache's key holds a shape's repr, and so these names."""
    templates: tuple[str, ...]
    extras: ExtraColumns = field(default=NO_EXTRAS, repr=False)
    ignored: tuple[str, ...] = ()
    """As data.ignore has them."""
    others: tuple["Shape", ...] = ()
    """If no key names the columns: the shapes that a row may have, best first. This is the first row's."""

    @classmethod
    def candidates(cls, data: Data, needs: Needs) -> list[Self]:
        """The shape that the keys give, or else those that need no key, in order of preference."""
        given = [cls("tokens", (data.tokens,))] if data.tokens else []
        given += [cls("messages", (data.messages,))] if data.messages else []
        completed = cls("prompt", (data.prompt or "prompt", data.completion or "completion"))
        given += [completed] if data.prompt or data.completion else []
        given += [cls("text", (data.text,))] if data.text else []
        if len(given) > 1:
            raise JobError(f"Set either data.{given[0].kind} or data.{given[1].kind}, but not both.")
        usual = [
            cls("tokens", ("input_ids",)),
            cls("messages", ("messages",)),
            cls("messages", ("conversations",)),
        ]
        shapes = given or [*usual, completed, cls("text", ("text",))]
        if completed in shapes and needs != "labels":
            opening, at = cls("opening", completed.templates[:1]), shapes.index(completed)
            if needs == "prompt" or (data.prompt and not data.completion):
                shapes[at] = opening
            elif not given:
                shapes.append(opening)
        if not given:
            shapes += cls._of_batch_files(needs)
        as_chat: dict[str, Any] = {"prompt": "exchange", "opening": "question"}
        if needs == "prompt" or (needs != "labels" and data.chat is True):
            as_chat["text"] = "question"

        def kind(shape: Self) -> Any:
            # A request's endpoint says whether it is a chat.
            is_chat = data.chat is True or (data.chat and not shape.is_request)
            return as_chat.get(shape.kind, shape.kind) if is_chat else shape.kind

        return [cls(kind(it), it.templates, ignored=ignored_by(data)) for it in shapes]

    @classmethod
    def _of_batch_files(cls, needs: Needs) -> list[Self]:
        """OpenAI's: of requests for chats, for completions and for embeddings."""
        shapes = [cls("messages", ("body.messages",))]
        if needs != "labels":
            shapes += [cls("opening", ("body.prompt",)), cls("text", ("body.input",))]
        return shapes

    @cached_property
    def roots(self) -> set[str]:
        """Its columns, and those that its paths could start in."""
        return {root for column in self.columns for root in roots(column)}

    @cached_property
    def columns(self) -> set[str]:
        return {column for template in filter(None, self.templates) for column in cells.columns_of(template)}

    @cached_property
    def is_request(self) -> bool:
        return self.templates[0].startswith("body.")

    @property
    def is_batch_file(self) -> bool:
        """Whether each row gets a response of its own, even one that has a fault."""
        return self.is_request and bool(self.extras.endpoints)

    @cached_property
    def may_be_request(self) -> bool:
        """Whether it may be a request that has no body, with its settings in columns of their own."""
        return not self.is_request and self.templates[0].rpartition(".")[2] in ("messages", "prompt")

    def of(self, row: Row) -> "Shape":
        """The row's own shape. If it has none, the first row's, whose `read` then names what is missing."""
        if not self.others:
            return self
        named = cells.by_name(row)
        if self.is_request:
            named |= {f"body.{plain(name)}": value for name, value in requests.body_of(row).items()}
        complete = [it for it in self.others if all(named.get(name) is not None for name in it.columns)]
        filled = (it for it in complete if not all(cells.is_empty(named[name]) for name in it.columns))
        own = next(filled, complete[0] if complete else self)
        if own.templates == ("prompt",):
            # A null completion is an error, and so is none at all where the first row has one.
            both = next((it for it in self.others if it.templates == ("prompt", "completion")), None)
            return both if both and ("completion" in named or self.templates == both.templates) else own
        return own

    def read(self, row: Row) -> Content:
        given, row = row, self.cleaned(row)
        shape = self.of(row)
        if not shape.ignores("*"):
            shape.check_request(row)
        content, of_images = shape._content(row), shape.image_columns(row)
        if isinstance(content, Chat) and shape.image_rules:
            content = with_images(row, content, shape.image_rules, of_images)
        if (
            isinstance(content, Chat)
            and shape.is_request
            and requests.body_of(row).get("tool_choice") == "none"
        ):
            content = replace(content, tools=None)
        if isinstance(content, Chat) and shape.may_be_request and not shape.extras.has_loss:
            is_prompt = content.is_prompt or requests.has_token_limit(given, shape.templates[0])
            content = replace(content, is_prompt=is_prompt)
        if shape.ignores("*"):
            return content
        if isinstance(content, Chat):
            _refuse_unusable(row, content, shape)
        text = content.whole if isinstance(content, Texts) else None
        if isinstance(content, Chat) or text or shape.kind == "tokens":
            kind = "question" if isinstance(content, Chat) and shape.kind == "text" else shape.kind
            used = shape.used_columns.union(of_images)
            self._refuse_unseen(row, shape, used, content)
            refuse_unused(row, used, kind, text, shape.extras.has_loss, shape.extras.has_verdicts)
        return content

    def _refuse_unseen(self, row: Row, own: "Shape", used: set[str], content: Content) -> None:
        """An image, or the question about one, that the model would not get. `own` is the row's shape."""
        if not self.image_rules:
            return
        has_images = isinstance(content, Chat) and bool(content.images)
        refuse_stray_images(row, used, has_images)
        if own.templates == _NO_TEXT:
            refuse_stray_prompt(row, used)
        if has_images and self.image_rules.needs == "prompt" and self.others and own.templates == ("text",):
            raise JobError(
                f"{row.place}: the column 'text' may be the image's caption, or what to ask about it. "
                "Set data.prompt=text, or to a sentence such as 'Describe the image.'"
            )

    @property
    def image_rules(self) -> ImageRules | None:
        return None if "media" in self.ignored else self.extras.images

    def image_columns(self, row: Row) -> list[str]:
        """A request has its images in its messages, and a column that a key makes a text of is none."""
        if not self.image_rules or self.is_request or self.kind == "tokens":
            return []
        return [it for it in self.image_rules.columns_in(row) if it not in self.roots]

    def request_in(self, row: Row) -> batch_file.RowRequest:
        if not self.is_batch_file:
            return batch_file.RowRequest()
        return batch_file.request_in(self.cleaned(row), self.extras.endpoints)

    def check_request(self, row: Row) -> None:
        if (settings := self.extras.settings) is None or self.is_batch_file:
            return
        if self.is_request:
            requests.check_settings(row, requests.body_of(row), settings, self.ignored)
        elif self.may_be_request:
            beside = requests.settings_beside(row, self.templates[0])
            requests.check_settings(row, beside, settings, self.ignored)

    def ignores(self, name: str) -> bool:
        return name in self.ignored or "*" in self.ignored

    def cleaned(self, row: Row) -> Row:
        """Without what data.ignore names, and the nulls that a columnar file adds to objects."""
        if row.is_padded:
            row = row._replace(cells={name: cells.without_nulls(it) for name, it in row.cells.items()})
        if not self.ignored:
            return row
        unwanted = set(self.ignored) - self.roots
        kept = {name: it for name, it in row.cells.items() if plain(name) not in unwanted}
        if self.is_request and (body := requests.body_of(row)):
            kept["body"] = {name: it for name, it in body.items() if name not in unwanted}
        return row._replace(cells=kept)

    @cached_property
    def used_columns(self) -> set[str]:
        return self.roots | self.extras.columns | ({"loss_mask"} if self.kind == "tokens" else set())

    def _content(self, row: Row) -> Content:
        first = self.templates[0]
        if self.kind == "tokens":
            return read_tokens(row, first)
        if self.kind == "messages":
            messages = cells.as_list(cells.cell(row, first, "data.messages"), row, first)
            if self.is_batch_file:
                messages = batch_file.messages_in(row, messages)
            chat = read_chat(cells.with_neighbours(row, first), [], messages)
            return replace(chat, is_prompt=self.is_request)
        if self.templates in (("body.input",), ("body.prompt",)) and (found := self._of_request(row)):
            return found
        if self.templates[1:] == ("completion",) and not cells.has(row, "completion"):
            _refuse_rows_of_other_tasks(row)
            raise JobError(
                f"{row.place}: there is no column 'completion' to go with the prompt. The columns are "
                f"{listed(row.cells)}. Set data.completion, or run prompts alone with "
                f"{key_for('infer', 'sampler')}."
            )
        keys = ("data.text",) if self.kind == "text" else ("data.prompt", "data.completion")
        has_images = bool(self.image_columns(row))
        if self.image_rules and not has_images and _is_instruction(first, row):
            raise JobError(
                f"{row.place}: {keys[0]} is a sentence to ask about an image, and the row has none."
            )
        parts = [
            template
            if not template or (has_images and _is_instruction(template, row))
            else text_or_messages(template, row, key)
            for template, key in zip(self.templates, keys, strict=False)
        ]
        is_caption = self.kind == "text" and self.image_rules and self.image_rules.needs == "labels"
        if has_images and is_caption and isinstance(parts[0], str):
            parts.insert(0, "")
        if has_images or self.kind in ("exchange", "question") or any(isinstance(it, list) for it in parts):
            return self._as_chat(row, parts)
        return Texts(parts[0] if len(parts) > 1 else None, parts[-1])

    def _of_request(self, row: Row) -> Content | None:
        """A request's input or prompt. None where it is read as any other column is."""
        column = self.templates[0]
        value = cells.cell(row, column, "a request")
        if batch_file.endpoint_of(row) == batch_file.RESPONSES:
            request = as_chat_request(row, requests.body_of(row))
            row = cells.with_neighbours(row, column)
            chat = read_chat(row._replace(cells=row.cells | request), [], request["messages"])
            return replace(chat, is_prompt=True)
        if self.is_batch_file and (value == [] or isinstance(value, int | float)):
            raise JobError(
                f"{row.place}: {column} is {value}, and must be a text or a list of texts or tokens."
            )
        if value and isinstance(value, str) and self.is_batch_file and self.kind in ("opening", "text"):
            # Even one that looks like messages, such as a chat's log.
            return Texts(None, value)
        if not isinstance(value, list) or not value or as_messages(value):
            return None
        if isinstance(value[0], int):
            return read_tokens(row, column)
        items = [self._content(row._replace(cells={column: it})) for it in value]
        if len(items) > 1 and column == "body.prompt":
            raise JobError(f"{row.place}: the request has {len(items)} prompts. Give each a line of its own.")
        if column == "body.prompt":
            return items[0]
        texts = [it for it in items if isinstance(it, Texts | Tokens)]
        if len(texts) < len(items):
            raise JobError(f"{row.place}: the list in {column!r} must hold texts or token ids, and no chats.")
        return TextList(texts)

    def _as_chat(self, row: Row, parts: list[Any]) -> Chat:
        """`parts` are a prompt and perhaps its completion, each a text or messages."""
        row = cells.with_neighbours(row, cells.lone_column(self.templates[0], row) or "")
        if not any(parts):
            return read_chat(row, [], [])
        asked = parts[0] if isinstance(parts[0], list) else [{"role": "user", "content": parts[0]}]
        history = [] if "history" in self.columns else history_of(row)
        if len(parts) == 1:
            # A column that holds whole chats ends in the reference completion, whichever key names it.
            is_prompt = self.kind != "text" and bool(self.columns - {"messages", "conversations", "text"})
            return replace(read_chat(row, history, asked), is_prompt=is_prompt)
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


def ignored_by(data: Data) -> tuple[str, ...]:
    return tuple(sorted(map(plain, split_list(data.ignore))))


def text_or_messages(template: str, row: Row, key: str) -> Any:
    column = cells.lone_column(template, row)
    if column is not None and (messages := as_messages(cells.cell(row, column, key))):
        return messages
    stands_alone = cells.lone_column(template.strip(), row) is not None
    for name in cells.named_in(template, row):
        if fault := _why_no_text(cells.cell(row, name, key), name, stands_alone):
            raise JobError(
                f"{row.place}: {key} needs a text, and the column {name!r} {fault} "
                f"To take it as it is written, put {{{name}:json}} in {key}."
            )
    return cells.fill(template, row, key)


def _is_instruction(template: str, row: Row) -> bool:
    """Rows that differ only in their image may all have one sentence as their prompt."""
    return bool(_LIKE_A_SENTENCE.fullmatch(template)) and not cells.has(row, plain(template))


def _why_no_text(value: Any, column: str, stands_alone: bool) -> str | None:
    if isinstance(value, list | dict) and value:
        if as_messages(value):
            return "holds messages. For a chat, name it alone."
        if stands_alone:
            path = f"{column}[0]" if isinstance(value, list) else f"{column}.{next(iter(value))}"
            return (
                f"holds {'a list' if isinstance(value, list) else 'an object'}. Name a part, such as {path}."
            )
    elif isinstance(value, str) and column != "text" and _LIKE_MESSAGES.match(value):
        if as_messages(value):
            return "holds messages. For a chat, name it alone."
        return "looks like messages but is no valid JSON. Write such cells with json.dumps."
    return None


def _refuse_unusable(row: Row, chat: Chat, shape: Shape) -> None:
    for omission in sorted((it for it in chat.omissions if it.name), key=lambda it: (it.name, it.text)):
        if (shape.extras.has_loss or not omission.of_loss) and not shape.ignores(omission.name or ""):
            raise omission.refusal(row)
    if shape.kind == "messages" and shape.extras.has_loss and chat.messages:
        apart = (name for name in _COMPLETION_COLUMNS if not cells.is_empty(cells.optional(row, name)))
        if chat.messages[-1]["role"] != "assistant" and (name := next(apart, "")):
            raise JobError(
                f"{row.place}: the chat ends in no reply, and the column {name!r} would not be used. Set "
                f"data.prompt={shape.templates[0]} data.completion={name}, or else data.ignore={name}."
            )


def open_rows(
    files: list[str], data: Data, needs: Needs = "labels", extras: ExtraColumns = NO_EXTRAS
) -> tuple[Reader, Shape]:
    """The shape is the first row's. It reads every other row by that row's own columns."""
    shapes = Shape.candidates(data, needs)
    # A batch file is JSON, and a table's column named body is no sign of one.
    reader = Reader(files, data, [it.columns for it in shapes if len(shapes) == 1 or not it.is_request])
    first = reader.first()
    fitting = [it for it in shapes if len(shapes) == 1 or all(cells.has(first, name) for name in it.columns)]
    for name in split_list(data.images):
        if not cells.has(first, plain(name)):
            cells.cell(first, name, "data.images")
    if not fitting and needs != "labels" and ImageRules(data.images).columns_in(first):
        fitting = [Shape("question", _NO_TEXT, ignored=ignored_by(data))]
        shapes += fitting
    if extras.endpoints and batch_file.endpoint_of(first) and cells.has(first, "custom_id"):
        # A first request that lacks its input gets an error of its own, as any later one does.
        fitting += [it for it in shapes if it.is_request]
    if shape := next(iter(fitting), None):
        # The cache depends on the settings only where a row could contradict them.
        may_contradict = (
            not extras.endpoints if shape.is_request else needs == "prompt" and shape.may_be_request
        )
        if not may_contradict:
            extras = replace(extras, settings=None)
        alike = [replace(it, extras=extras) for it in shapes if it.is_request == shape.is_request]
        return reader, replace(shape, extras=extras, others=tuple(alike) if len(shapes) > 1 else ())
    usual = "text, prompt, messages, conversations or input_ids"
    keys = "data.text, data.prompt or data.messages"
    if needs == "labels":
        _refuse_rows_of_other_tasks(first)
        usual = "text, messages, conversations or input_ids, nor prompt and completion"
        keys = "data.text, with data.messages, or with data.prompt and data.completion"
    raise JobError(
        f"{first.place}: there is no column {usual}. The columns are {listed(first.cells)}. "
        f"Name yours with {keys}.{cells.header_advice(first)}"
    )


def _refuse_rows_of_other_tasks(row: Row) -> None:
    for rows in OWN_ROWS:
        if all(cells.has(row, column) for column in rows.columns):
            raise JobError(
                f"{row.place}: these rows are {rows.name}. Set train.task to {tasks_that_read(rows)}. "
                "Or name one of their columns with data.completion or data.messages."
            )
