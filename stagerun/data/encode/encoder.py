"""Turns rows of any shape into tokens and labels, many at a time."""

import functools
import hashlib
import json
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np

from stagerun.common.errors import JobError
from stagerun.data.chat.messages import Chat
from stagerun.data.encode.chats import ChatEncoder
from stagerun.data.encode.notes import PROMPT_AS_MESSAGES, PROMPT_AS_TEXT
from stagerun.data.encode.settings import EncoderSettings, Prepared
from stagerun.data.encode.texts import TextEncoder
from stagerun.data.images.processor import FoundImages, RowImages
from stagerun.data.read.batch_file import RowRequest, id_of
from stagerun.data.read.rows import Row
from stagerun.data.read.shapes import Content, Shape, TextList, Texts
from stagerun.data.read.tokens import Tokens
from stagerun.data.samples import SEPARATOR
from stagerun.tasks.registry import key_for

VERSION = 4
"""It is part of the token cache's key. Raise it whenever a row's tokens change."""
_NEEDS_IN_KEY = {"labels": "predict", "text": "pool", "prompt": "continue"}
_ROWS_AT_ONCE, _CHARACTERS_AT_ONCE = 256, 2**20


class Encoded(NamedTuple):
    row: Row
    tokens: np.ndarray
    labelled: np.ndarray
    remarks: list[str]
    """What the user should hear about this row."""
    request: RowRequest = RowRequest()
    images: RowImages = RowImages()


class Encoder(EncoderSettings):
    @cached_property
    def tokenizer_digest(self) -> str:
        """Of everything in the model's files that can change a row's tokens."""
        tokenizer = self.tokenizer
        # Any call resets the padding and truncation that it was saved with, which would change the digest.
        probe = tokenizer("a b")["input_ids"]
        rules = (
            tokenizer.backend_tokenizer.to_str()
            if tokenizer.is_fast
            else sorted(tokenizer.get_vocab().items())
        )
        parts = [type(tokenizer).__name__, rules, tokenizer.special_tokens_map, probe]
        parts += [tokenizer.split_special_tokens, str(tokenizer.chat_template), self.escapes_chats]
        parts += [self.vocabulary, sorted(self.stop_tokens)]
        return hashlib.sha256(json.dumps(parts, default=str).encode()).hexdigest()

    @cached_property
    def digest(self) -> str:
        """Of that, and of the job's own settings."""
        data = self.data
        keys = [data.system, data.chat_template_kwargs, data.control_tokens, bool(data.chat_template)]
        date = str(self.today) if "strftime_now" in str(self.tokenizer.chat_template) else None
        parts = [VERSION, self.tokenizer_digest, date, self.end_token, _NEEDS_IN_KEY[self.needs], keys]
        parts += [
            self.input_prefix,
            self.ends_plain_texts,
            *([self.processor.digest] if self.processor else []),
            *([] if self.tools is None else [self.tools]),
        ]
        return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()

    def encode(self, rows: Iterable[Row], shape: Shape) -> Iterator[Encoded]:
        """One result for each row, in order."""
        for chunk in self._chunks(rows, shape):
            finished = self._tokenized([prepared for _, prepared, _ in chunk])
            for (row, prepared, request), (tokens, labelled) in zip(chunk, finished, strict=True):
                if self.needs != "labels":
                    labelled = np.ones(len(tokens), bool)
                labelled[:1] = False
                encoded = Encoded(row, tokens, labelled, prepared.remarks, request, prepared.images)
                try:
                    encoded = self._with_images_placed(self._checked(encoded), shape)
                except JobError as error:
                    encoded = Encoded(
                        row, tokens[:0], labelled[:0], encoded.remarks, _failed(row, shape, error)
                    )
                yield encoded

    def encode_chat(self, row: Row, chat: Chat, shape: Shape) -> Encoded:
        """For a prompt that has changed since its row was read."""
        prepared = self._prepare(row, chat, shape)
        [(tokens, labelled)] = self._tokenized([prepared])
        return self._with_images_placed(Encoded(row, tokens, labelled, [], images=prepared.images), shape)

    def _checked(self, encoded: Encoded) -> Encoded:
        if len(encoded.tokens) and (highest := encoded.tokens.max()) >= self.vocabulary:
            raise JobError(
                f"{encoded.row.place}: token {highest} is outside the model's {self.vocabulary} "
                "embeddings. The tokenizer that made it does not belong to this model."
            )
        return encoded

    def _with_images_placed(self, encoded: Encoded, shape: Shape) -> Encoded:
        row, tokens, labelled, *_, found = encoded
        if why := found.error:
            if not (shape.extras.images and shape.extras.images.fail_alone):
                raise JobError(f"{row.place}: {why}")
            found = found._replace(error=why[0].upper() + why[1:])
            request = encoded.request._replace(error=found.error)
            return encoded._replace(tokens=tokens[:0], labelled=labelled[:0], request=request, images=found)
        if not (found.images and self.processor):
            return encoded
        try:
            images = self.processor.placed(found.images, tokens)
        except JobError as error:
            raise JobError(f"{row.place}: {error}") from None
        for image in images:
            labelled[image.start : image.end] &= self.needs != "labels"
        return encoded._replace(images=found._replace(images=images))

    def _chunks(self, rows: Iterable[Row], shape: Shape) -> Iterator[list[tuple[Row, Prepared, RowRequest]]]:
        chunk, size = list[tuple[Row, Prepared, RowRequest]](), 0
        for row in rows:
            try:
                request, content = shape.request_in(row), shape.read(row)
                prepared = self._prepare(row, content, shape)
            except FoundImages:
                raise
            except JobError as error:
                request, content = _failed(row, shape, error), Tokens([], [])
                prepared = self._prepare(row, content, shape)
            if isinstance(content, Chat) and self.needs == "prompt":
                request = request._replace(is_chat=True, tools=content.tools)
            chunk.append((row, prepared, request))
            size += len(content.ids if isinstance(content, Tokens) else prepared.text)
            size += sum(len(it.source) for it in prepared.images.images)
            if len(chunk) == _ROWS_AT_ONCE or size >= _CHARACTERS_AT_ONCE:
                yield chunk
                chunk, size = [], 0
        yield chunk

    def _prepare(self, row: Row, content: Content, shape: Shape) -> Prepared:
        is_row = not (isinstance(content, Tokens) and not content.ids)
        if self.tools is not None and is_row and (shape.is_batch_file or not isinstance(content, Chat)):
            raise JobError(
                f"{row.place}: rl.tools and rl.environment need rows that are chats. "
                "For prompts, set data.chat=true."
            )
        if isinstance(content, Tokens):
            return Prepared(lambda _: (np.array(content.ids, np.int32), np.array(content.labelled, bool)), [])
        if isinstance(content, TextList):
            if self.needs != "text":
                raise JobError(
                    f"{row.place}: the request's input is a list, as one for embeddings has. "
                    f"Set {key_for('infer', 'pooled')}, or give each text a line of its own."
                )
            items = [self._prepare(row, item, shape) for item in content.items]
            return Prepared(functools.partial(self._joined, items), [])
        shape = shape.of(shape.cleaned(row))
        if isinstance(content, Texts):
            prepared, form = self._texts.prepare(row, content, shape), PROMPT_AS_TEXT
        else:
            prepared, form = self.chats.prepare(row, content, shape), PROMPT_AS_MESSAGES
        if shape.kind == "prompt":
            prepared.remarks.append(form)
        return prepared

    def _tokenized(self, chunk: list[Prepared]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        wholes = self.tokenizing.batch([it.text for it in chunk], [it.escaped for it in chunk])
        return (prepared.finish(whole) for prepared, whole in zip(chunk, wholes, strict=True))

    def _joined(self, items: list[Prepared], _: object) -> tuple[np.ndarray, np.ndarray]:
        tokens = np.concatenate([np.append(own, SEPARATOR) for own, _ in self._tokenized(items)])
        return tokens.astype(np.int32), np.ones(len(tokens), bool)

    @cached_property
    def _texts(self) -> TextEncoder:
        return TextEncoder(self)

    @cached_property
    def chats(self) -> ChatEncoder:
        return ChatEncoder(self)


def _failed(row: Row, shape: Shape, error: JobError) -> RowRequest:
    """In a batch file, the fault is that request's alone. Anywhere else it stops the job."""
    if not shape.is_batch_file:
        raise error from None
    why = str(error).removeprefix(row.place).lstrip(":, ")
    return RowRequest(id=id_of(row), error=why[:1].upper() + why[1:])
