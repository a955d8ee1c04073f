"""What decides a row's tokens, and the form in which a row waits for the tokenizer."""

import datetime
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from stagerun.data.encode.tokenizing import Tokenized, Tokenizing
from stagerun.data.images.processor import Processor, RowImages
from stagerun.data.read.shapes import Needs
from stagerun.spec.job import Data


class Prepared(NamedTuple):
    """The tokenizer takes the texts of many rows at once."""

    finish: Callable[[Tokenized], tuple[np.ndarray, np.ndarray]]
    """From the tokenized `text` to the row's tokens, and which of them have labels."""
    remarks: list[str]
    text: str = ""
    escaped: bool = False
    images: RowImages = RowImages()


@dataclass(frozen=True)
class EncoderSettings:
    tokenizer: Any
    vocabulary: int
    """The size of the model's embedding table."""
    end_token: int | None
    """It ends each text and completion in training, and for a model that scores completions."""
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
    processor: Processor | None = None
    """Only once rows are known to have images."""
    tools: list[Any] | None = None
    """For a job with episodes: the schemas of its tools, of which there may be none."""

    @cached_property
    def tokenizing(self) -> Tokenizing:
        return Tokenizing(self.tokenizer)

    @property
    def finds_completions(self) -> bool:
        """A model that scores completions must get the tokens of its training, though none has a label."""
        return self.needs == "labels" or self.end_token is not None

    @property
    def escapes_chats(self) -> bool:
        """A model can ask for that in its tokenizer's config."""
        return bool(getattr(self.tokenizer, "sanitize_control_tokens", False))
