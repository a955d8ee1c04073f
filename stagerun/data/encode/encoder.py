"""Turns rows of any shape into tokens and labels."""

import contextlib
import datetime
import hashlib
import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from stagerun.common.errors import JobError
from stagerun.data.chat.assistant_spans import ReplyFinder, Span
from stagerun.data.chat.escaping import escaped, escaped_chat
from stagerun.data.chat.messages import TOOL_ROLES, Chat, is_opaque
from stagerun.data.chat.rendering import Rendering, render
from stagerun.data.chat.template import Template, TemplateRefusal, any_of
from stagerun.data.chat.turns import Turns
from stagerun.data.chat.written_out import without_repeats
from stagerun.data.encode.notes import PROMPT_AS_MESSAGES, PROMPT_AS_TEXT, Notes
from stagerun.data.encode.tokenizing import Tokenized, Tokenizing
from stagerun.data.read import cells
from stagerun.data.read.formats.base import plain
from stagerun.data.read.rows import Row
from stagerun.data.read.shapes import Content, Needs, Several, Shape, Texts, Tokens
from stagerun.data.samples import SEPARATOR
from stagerun.spec.job import Data
from stagerun.tasks.registry import names_of_tasks

VERSION = 4
"""It is part of the token cache's key. Raise it whenever a row's tokens change."""
_NEEDS_IN_KEY = {"labels": "predict", "text": "pool", "prompt": "continue"}
_ROWS_AT_ONCE, _CHARACTERS_AT_ONCE = 256, 2**20
_LIKE_A_ROLE = re.compile(r"<[|\uff5c].+[|\uff5c]>")
_USERS_WORDS = "What a user asks"

Encoded = tuple[np.ndarray, np.ndarray]
"""A row's tokens, and which of them have labels."""


@dataclass
class _Prepared:
    """A row on its way to the tokenizer."""

    row: Row
    content: Content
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
    """In training, and for a reward model, it ends each text and completion."""
    stop_tokens: frozenset[int]
    """Those on which the model stops generating."""
    today: datetime.date
    """For chat templates that print the date. A run keeps the one that it began with."""
    data: Data
    needs: Needs = "labels"
    input_prefix: str = ""
    """An embedding model's prompt. It goes before a text, and is a chat's system message."""
    ends_plain_texts: bool = True
    """If not, only a completion gets `end_token`."""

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
        parts = [VERSION, self.tokenizer_digest, date, self.end_token, _NEEDS_IN_KEY[self.needs], keys]
        parts += [self.input_prefix, self.ends_plain_texts]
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
            for prepared, (tokens, labelled) in zip(chunk, self._encoded(chunk, shape), strict=True):
                row = prepared.row
                if self.needs != "labels":
                    labelled = np.ones(len(tokens), bool)
                labelled[:1] = False
                if len(tokens) and tokens.max() >= self.vocabulary:
                    raise JobError(
                        f"{row.place}: token {tokens.max()} is outside the model's {self.vocabulary} "
                        "embeddings. The tokenizer that made it does not belong to this model."
                    )
                notes.add(row, prepared.remarks)
                yield row, tokens, labelled

    def _encoded(self, chunk: list[_Prepared], shape: Shape) -> Iterator[Encoded]:
        wholes = self._tokenizing.batch([it.text for it in chunk], [it.escaped for it in chunk])
        for prepared, whole in zip(chunk, wholes, strict=True):
            content = prepared.content
            if isinstance(content, Tokens):
                yield np.array(content.ids, np.int32), np.array(content.labelled, bool)
            elif isinstance(content, Texts):
                yield self._text_tokens(content, whole)
            elif isinstance(content, Several):
                items = [self._prepare(prepared.row, it, shape) for it in content.items]
                tokens = np.concatenate([np.append(it, SEPARATOR) for it, _ in self._encoded(items, shape)])
                yield tokens.astype(np.int32), np.ones(len(tokens), bool)
            else:
                yield self._chat_tokens(prepared, whole)

    def _chunks(self, rows: Iterable[Row], shape: Shape) -> Iterator[list[_Prepared]]:
        chunk: list[_Prepared] = []
        size = 0
        for row in rows:
            content = shape.read(row)
            if isinstance(content, Several) and self.needs != "text":
                embedding = names_of_tasks("infer", lambda task: task.head == "pooled")
                raise JobError(
                    f"{row.place}: the request's input is a list, as one for embeddings has. "
                    f"Set infer.task={embedding}, or give each text a line of its own."
                )
            chunk.append(self._prepare(row, content, shape))
            size += len(content.ids if isinstance(content, Tokens) else chunk[-1].text)
            if len(chunk) == _ROWS_AT_ONCE or size >= _CHARACTERS_AT_ONCE:
                yield chunk
                chunk, size = [], 0
        yield chunk

    def _prepare(self, row: Row, content: Content, shape: Shape) -> _Prepared:
        if isinstance(content, Tokens | Several):
            return _Prepared(row, content)
        shape = shape.of(shape.cleaned(row))
        if isinstance(content, Texts):
            prepared = self._prepare_texts(row, content, shape)
        else:
            prepared = self._prepare_chat(row, content, shape)
        if shape.kind == "prompt":
            prepared.remarks.append(PROMPT_AS_TEXT if isinstance(content, Texts) else PROMPT_AS_MESSAGES)
        return prepared

    def _prepare_texts(self, row: Row, texts: Texts, shape: Shape) -> _Prepared:
        keys = ["system", "chat_template_kwargs"]
        # Inference has a notice of its own for plain prompts.
        if self.end_token is not None:
            keys.append("chat_template")
        remarks = [unused_key(key) for key in keys if getattr(self.data, key)]
        marked = texts
        if self._special_tokens.search(texts.whole):
            marked = self._with_cells_escaped(row, texts, shape)
            # The control tokens of a template in data.prompt are meant as such, so only cells count.
            used = (str(value) for name, value in row.cells.items() if plain(name) in shape.roots)
            if marked == texts and any(self._special_tokens.search(self._without_ends(it)) for it in used):
                remarks.append(_CONTROL_TOKENS)
        content = marked.after(self.input_prefix) if marked.whole else marked
        return _Prepared(row, content, content.whole, marked != texts, remarks=remarks)

    def _with_cells_escaped(self, row: Row, texts: Texts, shape: Shape) -> Texts:
        """By default, only those that data.prompt puts between control tokens, as a user's message."""
        mode, first, tokens = self.data.control_tokens, shape.templates[0], self._special_tokens
        before, after = first.partition("{")[0], first.rpartition("}")[2]
        frames_a_turn = shape.kind != "text" and tokens.search(before) and tokens.search(after)
        if mode == "parse" or (mode == "auto" and not frames_a_turn):
            return texts
        if shape.is_request:
            return Texts(*escaped(list(texts), tokens))
        used = {name: value for name, value in row.cells.items() if plain(name) in shape.roots}
        marked = shape.read(row._replace(cells=row.cells | escaped(used, tokens)))
        assert isinstance(marked, Texts)
        return marked if mode == "text" or texts.prompt is None else Texts(marked.prompt, texts.completion)

    def _prepare_chat(self, row: Row, chat: Chat, shape: Shape) -> _Prepared:
        if self.data.chat == "prompts" and shape.kind in ("exchange", "question"):
            self._refuse_rendered_prompt(row, chat)
        chat = chat.with_system(self.data.system or self.input_prefix)
        chat = replace(chat, arguments=(self.data.chat_template_kwargs or {}) | chat.arguments)
        if self.needs == "prompt":
            chat = chat.for_generation()
        elif not self._finds_replies:
            chat = replace(chat, replies=[])
        elif chat.continues and not shape.ignores("continue_final_message"):
            raise JobError(
                f"{row.place}: continue_final_message leaves the last reply open, and this task reads whole "
                "replies. To read it as whole, set data.ignore=continue_final_message."
            )
        else:
            chat = replace(chat, continues=False, opens_reply=False)
        prepared = _Prepared(row, chat, remarks=list(chat.warnings))
        if not chat.messages:
            return prepared
        chat = without_repeats(chat, self._template)
        mode = "text" if self._escapes_chats else self.data.control_tokens
        in_answers = self._template_tokens if mode == "auto" else self._control_tokens
        if mode != "parse" and (
            marked := escaped_chat(chat, self._control_tokens, in_answers, mode == "text")
        ):
            chat, prepared.escaped = marked, True
        parsed = [
            it for it in chat.messages if mode == "parse" or (mode, it["role"]) == ("auto", "assistant")
        ]
        if self._control_tokens.search(str([parsed, mode == "parse" and chat.tools])):
            prepared.remarks.append(_CONTROL_TOKENS)
        try:
            rendering = render(self._template, chat, prompt=bool(chat.opens_reply))
        except TemplateRefusal as refusal:
            raise JobError(f"{row.place}: the chat template refuses this chat: {refusal}") from None
        prepared.text = cells.checked(rendering.text, row)
        if not shape.ignores("*"):
            _refuse_content_as_json(row, chat, rendering)
        for text, name in rendering.omissions():
            if name and not shape.ignores(name):
                raise JobError(f"{row.place}: {text} To do without, set data.ignore={name}.")
            prepared.remarks += [] if name else [text]
        prepared.remarks += [
            f"the chat template cannot take the chat as it is, so {it}." for it in rendering.repairs
        ]
        prepared.spans = ReplyFinder(rendering, self._turns).spans()
        if self.end_token is not None:
            self._end_replies(prepared, chat)
        return prepared

    def _refuse_rendered_prompt(self, row: Row, chat: Chat) -> None:
        asked = [it.get("content") for it in chat.messages if it["role"] == "user"]
        if any(isinstance(it, str) and it.rstrip().endswith(self._after_question) for it in asked):
            raise JobError(
                f"{row.place}: the prompt is written out in the chat template's form, and this job would put "
                "it through the template again. Set data.chat=false, or true to make it a user's message."
            )

    @cached_property
    def _after_question(self) -> tuple[str, ...]:
        """What the template puts between a user's words and the reply, with the arguments and without."""
        messages, endings = [{"role": "user", "content": _USERS_WORDS}], []
        for arguments in ({}, self.data.chat_template_kwargs or {}):
            with contextlib.suppress(TemplateRefusal):
                text = self._template.text(Chat(messages, [], arguments=arguments), messages, prompt=True)
                endings.append(text.partition(_USERS_WORDS)[2].strip())
        # Without a tag, such an ending may be the user's own words.
        return tuple(it for it in endings if self._template.tags.search(it))

    @property
    def _finds_replies(self) -> bool:
        """A reward model reads a reply as it did in training, though nothing has labels."""
        return self.needs == "labels" or self.end_token is not None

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
        if self.needs != "labels" and not whole.text:
            return whole.ids, np.zeros(0, bool)
        tokenizing, ids, prompt_length = self._tokenizing, whole.ids, 0
        if texts.prompt:
            boundary = tokenizing.boundary(whole, len(texts.prompt))
            if boundary is None and self._finds_replies:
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
        if self.end_token is not None and (self.ends_plain_texts or texts.prompt is not None):
            after = after if self.end_token in after else [*after, self.end_token]
        elif self.needs == "prompt" or (self.needs == "labels" and texts.prompt is not None):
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
    def _template_tokens(self) -> re.Pattern[str]:
        """All that the template writes, such as the tags around a tool's answer."""
        return self._template.control_tokens()

    @cached_property
    def _control_tokens(self) -> re.Pattern[str]:
        if self._escapes_chats:
            return self._template_tokens
        names = self._special_names | self._turns.control_tokens
        if self.data.control_tokens == "auto":
            # Some models do not mark those that open a system's or a tool's turn as special.
            framing = filter(_LIKE_A_ROLE.fullmatch, self.tokenizer.get_added_vocab())
            names |= set(filter(self._template.reads, framing))
        # A reply is meant to hold the tags around its reasoning, and a system message to name them.
        return any_of(it for it in names if "think" not in it.lower())


_CONTROL_TOKENS = (
    "the text holds a control token, such as one that ends a turn, and the model reads it as that token. "
    "To keep it as plain text, set data.control_tokens=text."
)


def unused_key(key: str) -> str:
    return f"data.{key} is not used. It needs chats: set data.chat=true."


def _refuse_content_as_json(row: Row, chat: Chat, rendering: Rendering) -> None:
    """A tool's answer is often an object. In any other message, one is for a template that reads it."""
    for number, (given, used) in enumerate(zip(chat.messages, rendering.chat.messages, strict=True), 1):
        content = given.get("content")
        if given["role"] in TOOL_ROLES or not (content and is_opaque(content)):
            continue
        if used.get("content") != content or repr(content) in rendering.text:
            raise JobError(
                f"{row.place}, message {number}: its content is a list or an object, which the chat template "
                'cannot take. Store a string, or parts such as {"type": "text", "text": "..."}.'
            )
