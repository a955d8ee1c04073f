"""The rows that reward functions see, found by their numbers."""

import pickle
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from stagerun.data.chat.messages import Chat
from stagerun.data.corpus import Corpus
from stagerun.data.pack.batches import Feed
from stagerun.data.read.rows import Row
from stagerun.data.read.shapes import Texts
from stagerun.data.read.tokens import Tokens


class Question(NamedTuple):
    prompt: str | list[dict[str, Any]]
    """A chat is a list of messages."""
    row: Row


class Questions:
    """Data files are read only from start to end, and may not fit the memory. So rows wait in a file."""

    def __init__(self, feed: Feed, tokenizer: Any, folder: Path) -> None:
        self._tokenizer, self._sets = tokenizer, []
        # It has no name, so it goes with the process.
        self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        self.columns: dict[str, None] = {}
        """Those of any row, in order."""
        for own in feed.sets().values():
            corpus = own.rows
            assert isinstance(corpus, Corpus)
            shape = feed.format.open(corpus.reader.files, corpus.reader.data)[1]
            self._sets.append((corpus.reader.data.system, shape, self._store(corpus)))

    def __getitem__(self, number: int) -> Question:
        """`number` is as a mix counts its rows."""
        number, index = divmod(number, len(self._sets))
        system, shape, offsets = self._sets[index]
        self._file.seek(offsets[number])
        row = pickle.load(self._file)
        content = shape.read(row)
        if isinstance(content, Texts):
            return Question(content.whole, row)
        if isinstance(content, Chat):
            return Question(content.with_system(system).for_generation().messages, row)
        assert isinstance(content, Tokens)
        return Question(self._tokenizer.decode(content.ids), row)

    def _store(self, corpus: Corpus) -> np.ndarray:
        offsets = np.zeros(len(corpus.stored.index), np.int64)
        for number, row in enumerate(corpus.reader.rows()):
            if corpus.chosen is None or corpus.chosen[number]:
                offsets[number] = self._file.tell()
                pickle.dump(row, self._file)
                self.columns |= dict.fromkeys(row.cells)
        return offsets
