"""The rows that reward functions see."""

import pickle
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from stagerun.data.chat.messages import Chat
from stagerun.data.corpus import Corpus
from stagerun.data.images.files import as_text
from stagerun.data.pack.batches import Feed
from stagerun.data.read.extras import ExtraColumns
from stagerun.data.read.rows import Row
from stagerun.data.read.shapes import Texts
from stagerun.data.read.tokens import Tokens


class Question(NamedTuple):
    prompt: str | list[dict[str, Any]]
    """A chat is a list of messages."""
    row: Row
    chat: Chat | None = None

    def with_completion(self, completion: Any) -> dict[str, Any]:
        """The columns of a row to train on. For a chat, `completion` is a list of messages."""
        if not self.chat:
            return {"prompt": self.prompt, "completion": completion}
        prompt = self.chat.messages
        if self.chat.continues:
            *prompt, begun = prompt
            [rest] = completion
            name = self.chat.continues if isinstance(self.chat.continues, str) else "content"
            start = begun[name] if isinstance(begun[name], str) else "".join(it["text"] for it in begun[name])
            completion = [begun | {name: start + rest["content"]}]
        extras: dict[str, Any] = {"tools": self.chat.tools, "chat_template_kwargs": self.chat.arguments}
        extras["images"] = list(map(as_text, self.chat.images))
        return {"prompt": prompt, "completion": completion} | {name: it for name, it in extras.items() if it}


class QuestionReader:
    """For the rows of one set."""

    def __init__(self, feed: Feed, tokenizer: Any) -> None:
        assert isinstance(feed.rows, Corpus)
        self.corpus, self._data, self._tokenizer = feed.rows, feed.rows.reader.data, tokenizer
        extras = ExtraColumns(images=self.corpus.image_rules)
        self._tools, self._has_labels = feed.format.task.tool_schemas(), feed.format.needs == "labels"
        self.shape = feed.format.open(self.corpus.reader.files, self._data, extras)[1]

    def rows(self) -> Iterator[Row]:
        return self.corpus.reader.rows()

    def opening(self, chat: Chat) -> Chat:
        """An episode of a row to train on begins before the row's first labelled message."""
        if not (self._tools is not None and self._has_labels and chat.labelled):
            return chat
        return replace(chat, messages=chat.messages[: chat.labelled[0]], labelled=[])

    def question(self, row: Row) -> Question:
        content, data = self.shape.read(row), self._data
        if isinstance(content, Chat):
            chat = self.opening(content).with_system(data.system).with_arguments(data.chat_template_kwargs)
            chat = chat.with_tools(self._tools, row).for_generation()
            return Question(chat.messages, row, chat)
        if isinstance(content, Tokens):
            return Question(self._tokenizer.decode(content.ids), row)
        # A task with rows of its own gives the prompt itself.
        return Question(content.whole if isinstance(content, Texts) else "", row)


class Questions:
    """By their numbers. Data files are read only from start to end, so rows wait in a temporary file."""

    def __init__(self, feed: Feed, tokenizer: Any, folder: Path) -> None:
        # It has no name, so it goes with the process.
        self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        self.columns: dict[str, None] = {}
        """Those of any row, in order."""
        readers = [QuestionReader(it, tokenizer) for it in feed.sets().values()]
        self._sets = [(it, self._store(it)) for it in readers]

    def __getitem__(self, number: int) -> Question:
        """`number` is as a mix counts its rows."""
        number, index = divmod(number, len(self._sets))
        reader, offsets = self._sets[index]
        self._file.seek(offsets[number])
        return reader.question(pickle.load(self._file))

    def reader_of(self, number: int) -> QuestionReader:
        return self._sets[number % len(self._sets)][0]

    def _store(self, reader: QuestionReader) -> np.ndarray:
        offsets, chosen = np.zeros(len(reader.corpus.stored.index), np.int64), reader.corpus.chosen
        for number, row in enumerate(reader.rows()):
            if chosen is None or chosen[number]:
                offsets[number] = self._file.tell()
                pickle.dump(row, self._file)
                self.columns |= dict.fromkeys(row.cells)
        return offsets
