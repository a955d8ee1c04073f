"""Turns rows of any shape into tokens and labels."""

import datetime
import hashlib
import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from stagerun.data.chat.messages import HOLDS_MEDIA, Chat
from stagerun.data.chat.rendering import render
from stagerun.data.chat.replies import ReplyFinder, Span
from stagerun.data.chat.template import Template, TemplateRefusal, any_of
from stagerun.data.chat.turns import Turns
from stagerun.data.encode.ignored import has_media_column, ignored_columns
from stagerun.data.encode.notes import PAIR_OF_MESSAGES, PAIR_OF_TEXTS, Notes
from stagerun.data.encode.tokenizing import Tokenized, Tokenizing
from stagerun.data.read import cells
from stagerun.data.read.formats.base import plain
from stagerun.data.read.rows import Row
from stagerun.data.read.shapes import Shape, Texts, Tokens
from stagerun.errors import JobError
from stagerun.spec.job import Data, Purpose

VERSION = 2
"""It is part of the token cache's key. Raise it whenever a row's tokens change."""
_ROWS_AT_ONCE, _CHARACTERS_AT_ONCE = 256, 2**20

Encoded = tuple[np.ndarray, np.ndarray]
"""A row's tokens, and which of them have labels."""


@dataclass
class _Prepared:
    """A row on its way to the tokenizer."""

    row: Row
    content: Texts | Chat | Tokens
    text: str = ""
    escaped: bool = False
    spans: list[Span] = field(default_factory=list)
    stop: int | None = None
    """For a last reply that the template leaves open."""
    remarks: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Encoder:
    tokenizer: Any
    vocabulary: int
    """The size of the model's embedding table."""
    end_token: int | None
    """In training, it ends each text and completion."""
    stop_tokens: frozenset[int]
    """Those on which the model stops generating."""
    today: datetime.date
    """For chat templates that print the date. A run keeps the one that it began with."""
    data: Data
    purpose: Purpose = "predict"
    refuses_media: bool = False
    """A model that takes images would get their placeholders, with nothing in them."""

    @cached_property
    def tokenizer_digest(self) -> str:
        """Of all that the model's files have a say in."""
        tokenizer = self.tokenizer
        # Any call resets the padding and truncation that it was saved with, which would change the digest.
        probe = tokenizer("a b")["input_ids"]
        rules = (
            tokenizer.backend_tokenizer.to_str()
            if tokenizer.is_fast
            else sorted(tokenizer.get_vocab().items())
        )
        parts = [type(tokenizer).__name__, rules, tokenizer.special_tokens_map, probe]
        parts += [tokenizer.split_special_tokens, str(tokenizer.chat_template), self._escapes_chats]
        parts += [self.vocabulary, sorted(self.stop_tokens)]
        return hashlib.sha256(json.dumps(parts, default=str).encode()).hexdigest()

    @cached_property
    def digest(self) -> str:
        """Of all that decides a row's tokens."""
        data = self.data
        keys = [data.system, data.chat_template_kwargs, data.control_tokens, bool(data.chat_template)]
        date = str(self.today) if "strftime_now" in str(self.tokenizer.chat_template) else None
        parts = [VERSION, self.tokenizer_digest, date, self.end_token, self.purpose, keys]
        if self.refuses_media:
            parts.append("no media")
        return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()

    @property
    def special_ends(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """What the tokenizer itself puts before a text, and after it."""
        before, after = self._tokenizing.around
        return tuple(before), tuple(after)

    def encode(
        self, rows: Iterable[Row], shape: Shape, notes: Notes
    ) -> Iterator[tuple[Row, np.ndarray, np.ndarray]]:
        for chunk in self._chunks(rows, shape):
            wholes = self._tokenizing.batch([it.text for it in chunk], [it.escaped for it in chunk])
            for prepared, whole in zip(chunk, wholes, strict=True):
                row, content = prepared.row, prepared.content
                if isinstance(content, Tokens):
                    tokens, labelled = np.array(content.ids, np.int32), np.array(content.labelled, bool)
                elif isinstance(content, Texts):
                    tokens, labelled = self._text_tokens(content, whole)
                else:
                    tokens, labelled = self._chat_tokens(prepared, whole)
                if self.purpose != "predict":
                    labelled = np.ones(len(tokens), bool)
                labelled[:1] = False
                if len(tokens) and tokens.max() >= self.vocabulary:
                    raise JobError(
                        f"{row.place}: token {tokens.max()} is outside the model's {self.vocabulary} "
                        "embeddings. The tokenizer that made it does not belong to this model."
                    )
                notes.add(row, prepared.remarks)
                yield row, tokens, labelled

    def _chunks(self, rows: Iterable[Row], shape: Shape) -> Iterator[list[_Prepared]]:
        chunk: list[_Prepared] = []
        size = 0
        for row in rows:
            content = shape.read(row)
            if isinstance(content, Tokens):
                prepared = _Prepared(row, content)
                size += len(content.ids)
            elif isinstance(content, Texts):
                prepared = self._prepare_texts(row, content, shape)
            elif self.refuses_media and (HOLDS_MEDIA in content.warnings or has_media_column(row, shape)):
                raise JobError(
                    f"{row.place}: this chat has an image, a sound or a file, and only the model's text part "
                    "runs here. Remove those from the rows."
                )
            else:
                prepared = self._prepare_chat(row, content)
            if not isinstance(content, Tokens):
                is_chat = isinstance(content, Chat)
                prepared.remarks += ignored_columns(row, shape, is_chat, has_loss=self.end_token is not None)
                if shape.kind == "prompt":
                    prepared.remarks.append(PAIR_OF_MESSAGES if is_chat else PAIR_OF_TEXTS)
            chunk.append(prepared)
            size += len(prepared.text)
            if len(chunk) == _ROWS_AT_ONCE or size >= _CHARACTERS_AT_ONCE:
                yield chunk
                chunk, size = [], 0
        yield chunk

    def _prepare_texts(self, row: Row, texts: Texts, shape: Shape) -> _Prepared:
        prepared = _Prepared(row, texts, (texts.prompt or "") + texts.completion)
        keys = ["system", "chat_template_kwargs"]
        # Inference has a notice of its own for plain prompts.
        if self.end_token is not None:
            keys.append("chat_template")
        for key in keys:
            if getattr(self.data, key):
                prepared.remarks.append(f"data.{key} is not used. It needs chats: set data.chat=true.")
        if not self._special_tokens.search(prepared.text):
            return prepared
        # The control tokens of a template in data.prompt are meant as such, so only cells count.
        used = {name: value for name, value in row.cells.items() if plain(name) in shape.roots}
        if self.data.control_tokens == "text":
            escaped = shape.read(row._replace(cells=row.cells | _escaped(used, self._special_tokens)))
            assert isinstance(escaped, Texts)
            prepared.content, prepared.text = escaped, (escaped.prompt or "") + escaped.completion
            prepared.escaped = escaped != texts
        elif any(self._special_tokens.search(self._without_ends(str(value))) for value in used.values()):
            prepared.remarks.append(_CONTROL_TOKENS)
        return prepared

    def _prepare_chat(self, row: Row, chat: Chat) -> _Prepared:
        chat = chat.with_system(self.data.system)
        chat = replace(chat, arguments=(self.data.chat_template_kwargs or {}) | chat.arguments)
        if self.purpose != "predict":
            messages = list(chat.messages)
            while self.purpose == "continue" and messages and messages[-1]["role"] == "assistant":
                messages.pop()
            chat = replace(chat, messages=messages, replies=[])
        prepared = _Prepared(row, chat, remarks=list(chat.warnings))
        if self._control_tokens.search(str([chat.messages, chat.tools])):
            if self.data.control_tokens == "text" or self._escapes_chats:
                messages, tools = _escaped([chat.messages, chat.tools], self._control_tokens)
                chat, prepared.escaped = replace(chat, messages=messages, tools=tools), True
            else:
                prepared.remarks.append(_CONTROL_TOKENS)
        if not chat.messages:
            return prepared
        try:
            rendering = render(self._template, chat, prompt=self.purpose == "continue")
        except TemplateRefusal as refusal:
            raise JobError(f"{row.place}: the chat template refuses this chat: {refusal}") from None
        prepared.text = cells.checked(rendering.text, row)
        prepared.remarks += rendering.omissions()
        prepared.remarks += [
            f"the chat template cannot take the chat as it is, so {it}." for it in rendering.repairs
        ]
        prepared.spans = ReplyFinder(rendering, self._turns).spans()
        if self.end_token is not None:
            self._end_replies(prepared, chat)
        return prepared

    def _end_replies(self, prepared: _Prepared, chat: Chat) -> None:
        """A model learns to stop only from replies that end in a stop token."""
        turns = self._turns
        for span in {span.message: span for span in prepared.spans}.values():
            following = chat.messages[span.message + 1 :][:1]
            if not following and span.terminator is None:
                token = turns.after_call if chat.messages[-1].get("tool_calls") else turns.after_reply
                prepared.stop = self.tokenizer.convert_tokens_to_ids(token) if token else self.end_token
            elif following and following[0]["role"] != "assistant" and span.terminator not in turns.stops:
                prepared.remarks.append(
                    "the chat template ends an earlier reply in no token on which generation can stop. "
                    "Only a chat's last reply teaches the model to stop."
                )

    def _chat_tokens(self, prepared: _Prepared, whole: Tokenized) -> Encoded:
        labelled = np.zeros(len(whole.ids), bool)
        for span in prepared.spans:
            if span.start < span.end:
                labelled[self._tokenizing.covering(whole, span.start, span.end)] = True
        if prepared.stop is None:
            return whole.ids, labelled
        return np.append(whole.ids, np.int32(prepared.stop)), np.append(labelled, True)

    def _text_tokens(self, texts: Texts, whole: Tokenized) -> Encoded:
        if self.purpose != "predict" and not whole.text:
            return whole.ids, np.zeros(0, bool)
        tokenizing, ids, prompt_length = self._tokenizing, whole.ids, 0
        if texts.prompt:
            boundary = tokenizing.boundary(whole, len(texts.prompt))
            if boundary is None and self.purpose == "predict":
                head = tokenizing.one(texts.prompt, whole.escaped).ids
                ids = np.concatenate([head, tokenizing.continuation(texts.completion, whole.escaped)])
                boundary = len(head)
            prompt_length = boundary or 0
        before, after = self._ends_for(texts, whole.text)
        tokens = np.concatenate([np.array(before, np.int32), ids, np.array(after, np.int32)])
        first_label = prompt_length if texts.prompt is None else len(before) + prompt_length
        return tokens, np.arange(len(tokens)) >= first_label

    def _ends_for(self, texts: Texts, text: str) -> tuple[list[int], list[int]]:
        """The start and end tokens that a text does not have yet."""
        before, after = self._tokenizing.around
        if self.end_token is not None:
            after = after if self.end_token in after else [*after, self.end_token]
        elif self.purpose == "continue" or (self.purpose == "predict" and texts.prompt is not None):
            after = []
        starts, ends = self._end_texts
        if text.lstrip().startswith(starts):
            before = []
        if texts.completion.rstrip().endswith(ends):
            after = []
        return before, after

    def _without_ends(self, text: str) -> str:
        starts, ends = self._end_texts
        text = text.strip()
        for start in (*starts, self.tokenizer.bos_token or ""):
            text = text.removeprefix(start)
        for end in ends:
            text = text.removesuffix(end)
        return text

    @cached_property
    def _end_texts(self) -> tuple[tuple[str, ...], tuple[str, ...]]:
        """How a text looks that has its start token, and one that has an end token."""
        before, after = self._tokenizing.around
        names = self.tokenizer.convert_ids_to_tokens
        added = self.tokenizer.get_added_vocab()
        ends = [name for name in names([*self.stop_tokens, *after[-1:]]) if name in added]
        return ("".join(names(before)),) if before else (), tuple(ends)

    @cached_property
    def _tokenizing(self) -> Tokenizing:
        return Tokenizing(self.tokenizer)

    @cached_property
    def _template(self) -> Template:
        return Template(self.tokenizer, self.today)

    @cached_property
    def _turns(self) -> Turns:
        return Turns.of(self._template, self.stop_tokens)

    @property
    def _escapes_chats(self) -> bool:
        """A model can ask for that in its tokenizer's config."""
        return bool(getattr(self.tokenizer, "sanitize_control_tokens", False))

    @cached_property
    def _special_names(self) -> set[str]:
        return {token.content for token in self.tokenizer.added_tokens_decoder.values() if token.special}

    @cached_property
    def _special_tokens(self) -> re.Pattern[str]:
        return any_of(self._special_names)

    @cached_property
    def _control_tokens(self) -> re.Pattern[str]:
        if self._escapes_chats:
            return any_of(self.tokenizer._get_control_tokens(self.tokenizer.get_chat_template()))
        # A reply is meant to hold the tags around its reasoning.
        return any_of(
            it for it in self._special_names | self._turns.control_tokens if "think" not in it.lower()
        )


_CONTROL_TOKENS = (
    "the text holds a control token, such as one that ends a turn, and the model reads it as that token. "
    "To keep it as plain text, set data.control_tokens=text."
)


def _escaped(value: Any, tokens: re.Pattern[str]) -> Any:
    from transformers.utils.chat_template_utils import mark_control_tokens

    return mark_control_tokens(value, tokens)
