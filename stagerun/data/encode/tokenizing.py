"""Runs a tokenizer, and tells which tokens a stretch of the text became."""

import itertools
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from stagerun.common.errors import JobError
from stagerun.data.samples import common_length

# A tokenizer takes about 200 bytes for each character, so a longer text goes through it in windows.
_WINDOW, _OVERLAP = 2**18, 2**12


class Tokenized(NamedTuple):
    text: str
    ids: np.ndarray
    offsets: np.ndarray | None
    """Each token's start and end in the text, where the tokenizer tells them."""
    escaped: bool = False
    """Whether the text has transformers' marks around control tokens that must stay text."""


@dataclass(frozen=True)
class Tokenizing:
    """It adds no start or end token."""

    tokenizer: Any

    def batch(self, texts: list[str], escaped: list[bool]) -> list[Tokenized]:
        usual = [len(text) <= _WINDOW and not flag for text, flag in zip(texts, escaped, strict=True)]
        together = iter(self._call([text for text, flag in zip(texts, usual, strict=True) if flag]))
        return [
            next(together) if is_usual else self.one(text, is_escaped)
            for text, is_usual, is_escaped in zip(texts, usual, escaped, strict=True)
        ]

    def one(self, text: str, escaped: bool = False) -> Tokenized:
        if escaped:
            try:
                ids = self.tokenizer(
                    text, add_special_tokens=False, sanitize_control_tokens=True, verbose=False
                )
            except ValueError as error:
                raise JobError(
                    f"A row holds a control token that cannot stay text ({error}). Remove it from the rows, "
                    "or set data.control_tokens=parse."
                ) from None
            return Tokenized(text, np.array(ids["input_ids"], np.int32), None, escaped)
        if len(text) <= _WINDOW or not self.tokenizer.is_fast:
            return self._call([text])[0]
        return self._in_windows(text)

    def continuation(self, text: str, escaped: bool) -> np.ndarray:
        """The tokens of a text that follows another, so without the space that SentencePiece puts first."""
        alone = self.one(text, escaped).ids
        if not self._adds_space:
            return alone
        lead, led = self.one("\n").ids, self.one("\n" + text, escaped).ids
        return led[len(lead) :] if np.array_equal(led[: len(lead)], lead) else alone

    def covering(self, whole: Tokenized, start: int, end: int) -> slice:
        """The tokens that hold any of the characters from `start` to `end`."""
        if whole.offsets is not None:
            starts, ends = whole.offsets.T
            return slice(int(np.searchsorted(ends, start, "right")), int(np.searchsorted(starts, end)))
        first, _ = self._shared_with_beginning(whole, start)
        last, exact = self._shared_with_beginning(whole, end)
        return slice(first, last if exact else last + 1)

    def boundary(self, whole: Tokenized, position: int) -> int | None:
        """How many tokens come before `position`. None if one lies across it."""
        if whole.offsets is not None:
            count = int(np.searchsorted(whole.offsets[:, 1], position, "right"))
            if count and whole.offsets[count - 1, 1] == position:
                return count
        count, exact = self._shared_with_beginning(whole, position)
        return count if exact else None

    @cached_property
    def around(self) -> tuple[list[int], list[int]]:
        """The tokens that the tokenizer itself would put before a text, and after it."""
        bare, full = self.one("a").ids.tolist(), self.tokenizer("a")["input_ids"]
        at = next((at for at in range(len(full)) if full[at : at + len(bare)] == bare), 0)
        return full[:at], full[at + len(bare) :]

    @cached_property
    def special_names(self) -> frozenset[str]:
        return frozenset(it.content for it in self.tokenizer.added_tokens_decoder.values() if it.special)

    @cached_property
    def _adds_space(self) -> bool:
        return self.tokenizer.tokenize("a")[0].startswith(("▁", "Ġ"))

    def _shared_with_beginning(self, whole: Tokenized, position: int) -> tuple[int, bool]:
        beginning = self.one(whole.text[:position], whole.escaped).ids.tolist()
        shared = common_length(beginning, whole.ids[: len(beginning)].tolist())
        return shared, shared == len(beginning)

    def _call(self, texts: list[str]) -> list[Tokenized]:
        if not texts:
            return []
        fast = self.tokenizer.is_fast
        found = self.tokenizer(
            texts,
            add_special_tokens=False,
            return_attention_mask=False,
            return_offsets_mapping=fast,
            verbose=False,
        )
        return [
            Tokenized(
                text,
                np.array(found["input_ids"][number], np.int32),
                _as_array(found["offset_mapping"][number]) if fast else None,
            )
            for number, text in enumerate(texts)
        ]

    def _in_windows(self, text: str) -> Tokenized:
        """Windows overlap, and are joined only where both give the same tokens."""
        done = []
        start, end, taken = 0, _WINDOW, 0
        window = self._window(text, start, end)
        while end < len(text):
            ends = window[:, 2]
            restart = int(ends[ends <= end - 2 * _OVERLAP].max(initial=start))
            seam = restart + _OVERLAP
            following = self._window(text, restart, end + _WINDOW)
            ours, theirs = (_ending_in(tokens, seam - _OVERLAP // 2, seam) for tokens in (window, following))
            if len(ours) and np.array_equal(ours, theirs):
                done.append(_ending_in(window, taken, seam))
                start, end, taken, window = restart, end + _WINDOW, seam, following
            else:
                end += end - start
                window = self._window(text, start, end)
        tokens = np.concatenate([*done, _ending_in(window, taken, len(text))])
        return Tokenized(text, tokens[:, 0].copy(), tokens[:, 1:])

    def _window(self, text: str, start: int, end: int) -> np.ndarray:
        """A row for each token: its id, its start and its end."""
        [found] = self._call([text[start:end]])
        assert found.offsets is not None
        return np.column_stack([found.ids, found.offsets + start])


def _as_array(offsets: list[tuple[int, int]]) -> np.ndarray:
    """Three times as fast as `np.array`."""
    return np.fromiter(itertools.chain.from_iterable(offsets), np.int32, 2 * len(offsets)).reshape(-1, 2)


def _ending_in(tokens: np.ndarray, after: int, until: int) -> np.ndarray:
    # At the very start, a token may have no characters.
    return tokens[((tokens[:, 2] > after) | (after == 0)) & (tokens[:, 2] <= until)]
