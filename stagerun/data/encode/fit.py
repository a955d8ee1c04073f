"""Makes a row's tokens fit a pack, and counts what had to be cut or left out."""

import itertools
import sys
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from stagerun.common.errors import JobError
from stagerun.data.samples import SEPARATOR, Sample


@dataclass
class Tally:
    limit: int
    rows: int = 0
    tokens: int = 0
    labels: int = 0
    outcomes: Counter[str] = field(default_factory=Counter)
    """Rows by what became of them."""

    @property
    def overlong(self) -> int:
        """The rows that were over the limit."""
        return sum(self.outcomes[name] for name in ("truncate", "split", "drop"))

    def describe(self, empty: str = "left out for being empty") -> str:
        words = {
            "truncate": f"truncated to {self.limit} tokens",
            "split": f"split at {self.limit} tokens",
            "drop": f"dropped for having over {self.limit} tokens",
            "unlabelled": "left out for having no labelled token",
            "empty": empty,
        }
        counts = {words.get(name, name): self.outcomes[name] for name in [*words, *sorted(self.outcomes)]}
        notes = [f"{count:,} {text}" for text, count in counts.items() if count and text != "whole"]
        return f"{self.rows:,} rows" + (f" ({', '.join(notes)})" if notes else "")


class Fitted(NamedTuple):
    pieces: list[Sample]
    outcome: str
    """whole, a value of data.overlong, or the words for another outcome."""
    reason: str = ""
    """Why there are no pieces."""


@dataclass(frozen=True)
class Fit:
    """For rows of another kind, a subclass overrides `fitted`."""

    limit: int
    """The most tokens in one sample."""
    overlong: str
    needs_labels: bool = True
    """If so, a sample without a labelled token is left out."""
    advice: str = "raise data.micro_tokens"
    """How to raise the limit."""
    ends: tuple[Sequence[int], Sequence[int]] = ((), ())
    """The special tokens that the tokenizer puts before a text, and after it. Truncation keeps them."""
    splits_texts: bool = True
    """Whether auto may split a plain text."""
    cuts_start: bool = False
    """Whether truncation keeps the end of a row, and not its start."""
    context: int = sys.maxsize
    """The positions that the model was made for."""

    def fitted(self, sample: Sample) -> Fitted:
        """In a list of texts, each becomes a sample, and none does if one must be left out."""
        if not holds_list(sample):
            return self._fitted_document(sample)
        each, outcome = list(map(self._fitted_document, _texts_of(sample))), self.outcome(sample)
        for number, it in enumerate(each, 1):
            if not it.pieces and (outcome != "error" or it.outcome == "error"):
                return Fitted([], outcome, f"Text {number} of the list: {it.reason}")
        return Fitted([piece for it in each for piece in it.pieces], outcome)

    def pieces(self, sample: Sample) -> list[Sample]:
        return self.fitted(sample).pieces

    def why_left_out(self, sample: Sample) -> str:
        return self.fitted(sample).reason

    def counted_pieces(self, sample: Sample, place: str, tally: Tally) -> list[Sample]:
        pieces, outcome, reason = self.fitted(sample)
        if outcome == "error":
            raise JobError(f"{place}: {reason}")
        tally.rows += 1
        tally.tokens += sum(map(len, pieces))
        tally.labels += sum(int(piece.labelled.sum()) for piece in pieces)
        tally.outcomes[outcome] += 1
        if not pieces and outcome in ("whole", "truncate", "split"):
            tally.outcomes["unlabelled" if self.needs_labels else "empty"] += 1
        return pieces

    def outcome(self, sample: Sample) -> str:
        """whole, or what becomes of a sample that is over the limit."""
        if max(map(len, _texts_of(sample))) <= self.limit:
            return "whole"
        if sample.images and self.overlong != "error":
            # A row keeps all of its images, whole.
            keeps = self.overlong == "truncate" and self.keeps_images(sample, self.limit)
            return "truncate" if keeps else "drop"
        if self.overlong != "auto":
            return self.overlong
        # A completion that is cut has no end token, and one that is split loses its prompt.
        return "split" if self.splits_texts and sample.labelled[1:].all() else "drop"

    def keeps_images(self, sample: Sample, length: int) -> bool:
        return len(self.truncated(sample, length).images) == len(sample.images)

    def replayed(self, row: Sample, start: int, length: int) -> Sample:
        """The sample that a saved packer knew by its start and length. `pieces` then fits it again."""
        # A truncated sample keeps its special tokens, so it is no one stretch of its row.
        is_cut = self.outcome(row) == "truncate" and length >= self.limit and (self.cuts_start or not start)
        return row if is_cut else row.part(start, length)

    def truncated(self, sample: Sample, length: int) -> Sample:
        excess, (before, after) = len(sample) - length, self.ends
        if excess <= 0:
            return sample
        if self.cuts_start:
            kept = len(before) if len(before) < length and _are(sample.tokens[: len(before)], before) else 0
            return replace(sample.without(kept, kept + excess), start=sample.start + excess)
        tail = sample.tokens[len(sample) - len(after) :]
        kept = len(after) if len(after) < length and _are(tail, after) else 0
        return sample.without(length - kept, len(sample) - kept)

    def _fitted_document(self, sample: Sample) -> Fitted:
        outcome, pieces = self.outcome(sample), []
        if outcome == "whole":
            pieces = [sample]
        elif outcome == "truncate":
            pieces = [self.truncated(sample, self.limit)]
        elif outcome == "split":
            # Pieces overlap by one token, so that each label is predicted exactly once.
            starts = range(0, len(sample) - 1, max(1, self.limit - 1))
            pieces = [sample.part(start, self.limit) for start in starts]
        if pieces := [it for it in pieces if (it.labelled.any() if self.needs_labels else len(it))]:
            return Fitted(pieces, outcome)
        size = f"has {len(sample)} tokens, and the limit is {self.limit}."
        if outcome == "error":
            advice = f"Set data.overlong to truncate, split or drop, or {self.advice}."
            return Fitted([], outcome, f"the row {size} {advice}")
        if outcome != "whole" and sample.labelled.any():
            return Fitted([], outcome, f"It {size}")
        return Fitted([], outcome, "It has no token to predict." if self.needs_labels else "It is empty.")


def holds_list(sample: Sample) -> bool:
    """Each text of a list ends in a separator."""
    return bool(len(sample) and sample.tokens[-1] == SEPARATOR)


def _texts_of(sample: Sample) -> list[Sample]:
    if not holds_list(sample):
        return [sample]
    ends = np.flatnonzero(sample.tokens == SEPARATOR).tolist()
    return [sample.part(before + 1, end - before - 1) for before, end in itertools.pairwise([-1, *ends])]


def _are(tokens: np.ndarray, wanted: Sequence[int]) -> bool:
    return tokens.tolist() == list(wanted)
