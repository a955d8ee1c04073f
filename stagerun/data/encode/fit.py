"""Makes a row's tokens fit a pack, and counts what had to be cut or left out."""

import itertools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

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
    """Rows by what became of them. A subclass of `Fit` names further outcomes by the words to print."""

    @property
    def overlong(self) -> int:
        """The rows that were over the limit."""
        return sum(self.outcomes[name] for name in ("truncate", "split", "drop"))

    def add(self, pieces: list[Sample], outcome: str) -> None:
        """Counts a row."""
        self.rows += 1
        self.tokens += sum(map(len, pieces))
        self.labels += sum(int(piece.labelled.sum()) for piece in pieces)
        self.outcomes[outcome] += 1

    def describe(self) -> str:
        words = {
            "truncate": f"truncated to {self.limit} tokens",
            "split": f"split at {self.limit} tokens",
            "drop": f"dropped for having over {self.limit} tokens",
            "unlabelled": "left out for having no labelled token",
            "empty": "left out for being empty",
        }
        counts = {words.get(name, name): self.outcomes[name] for name in [*words, *sorted(self.outcomes)]}
        notes = [f"{count:,} {text}" for text, count in counts.items() if count and text != "whole"]
        return f"{self.rows:,} rows" + (f" ({', '.join(notes)})" if notes else "")


@dataclass(frozen=True)
class Fit:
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

    def outcome(self, sample: Sample) -> str:
        """whole, or what becomes of a sample that is over the limit."""
        if len(sample) <= self.limit:
            return "whole"
        if self.overlong != "auto":
            return self.overlong
        # A completion that is cut has no end token, and one that is split loses its prompt.
        return "split" if self.splits_texts and sample.labelled[1:].all() else "drop"

    def replayed(self, row: Sample, start: int, length: int) -> Sample:
        """The sample that a saved packer knew by its start and length. `pieces` then fits it again."""
        # A truncated sample keeps its special tokens, so it is no one stretch of its row.
        is_cut = self.outcome(row) == "truncate" and length >= self.limit and (self.cuts_start or not start)
        return row if is_cut else row.part(start, length)

    def pieces(self, sample: Sample) -> list[Sample]:
        """A piece with no label would teach and score nothing."""
        outcome, pieces = self.outcome(sample), []
        if outcome == "whole":
            pieces = [sample]
        elif outcome == "truncate":
            pieces = [self.truncated(sample, self.limit)]
        elif outcome == "split":
            # Pieces overlap by one token, so that each label is predicted exactly once.
            starts = range(0, len(sample) - 1, max(1, self.limit - 1))
            pieces = [sample.part(start, self.limit) for start in starts]
        return [piece for piece in pieces if (piece.labelled.any() if self.needs_labels else len(piece))]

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

    def counted_pieces(self, sample: Sample, place: str, tally: Tally) -> list[Sample]:
        outcome = self.outcome(sample)
        if outcome == "error":
            raise JobError(
                f"{place}: the row has {len(sample)} tokens, and the limit is {self.limit}. "
                f"Set data.overlong to truncate, split or drop, or {self.advice}."
            )
        pieces = self.pieces(sample)
        tally.add(pieces, outcome)
        tally.outcomes["unlabelled" if self.needs_labels else "empty"] += not pieces and outcome != "drop"
        return pieces

    def why_left_out(self, sample: Sample) -> str:
        if len(sample) > self.limit and sample.labelled.any():
            return f"It has {len(sample)} tokens, and the limit is {self.limit}."
        return "It has no token to predict." if self.needs_labels else "It is empty."


@dataclass(frozen=True)
class ListFit(Fit):
    """A row may hold a list of texts. Each becomes a sample, and none does if one must be left out."""

    def outcome(self, sample: Sample) -> str:
        return super().outcome(max(texts_of(sample), key=len))

    def pieces(self, sample: Sample) -> list[Sample]:
        found = [Fit.pieces(self, text) for text in texts_of(sample)]
        return [piece for [piece] in found] if all(found) else []

    def why_left_out(self, sample: Sample) -> str:
        for number, text in enumerate(texts_of(sample), 1):
            if holds_list(sample) and not Fit.pieces(self, text):
                return f"Text {number} of the list: {Fit.why_left_out(self, text)}"
        return super().why_left_out(sample)


def holds_list(sample: Sample) -> bool:
    """Each text of a list ends in a separator."""
    return bool(len(sample) and sample.tokens[-1] == SEPARATOR)


def texts_of(sample: Sample) -> list[Sample]:
    if not holds_list(sample):
        return [sample]
    ends = np.flatnonzero(sample.tokens == SEPARATOR).tolist()
    return [sample.part(before + 1, end - before - 1) for before, end in itertools.pairwise([-1, *ends])]


def _are(tokens: np.ndarray, wanted: Sequence[int]) -> bool:
    return tokens.tolist() == list(wanted)
