"""Makes a row's tokens fit a pack, and counts what had to be cut or left out."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from stagerun.data.samples import Sample
from stagerun.errors import JobError
from stagerun.spec.job import Purpose


@dataclass
class Tally:
    limit: int
    rows: int = 0
    tokens: int = 0
    labels: int = 0
    outcomes: Counter[str] = field(default_factory=Counter)

    def describe(self) -> str:
        words = {
            "truncate": f"truncated to {self.limit} tokens",
            "split": f"split at {self.limit} tokens",
            "drop": f"dropped for having over {self.limit} tokens",
            "unlabelled": "left out for having no labelled token",
            "empty": "left out for being empty",
            "equal sides": "left out for having equal sides",
            "empty side": "left out for having an empty side",
            "cut side": "left out since truncation leaves a side without labels, or the sides equal",
        }
        notes = [f"{self.outcomes[name]:,} {text}" for name, text in words.items() if self.outcomes[name]]
        return f"{self.rows:,} rows" + (f" ({', '.join(notes)})" if notes else "")


@dataclass(frozen=True)
class Fit:
    limit: int
    """The most tokens in one sample."""
    overlong: str
    purpose: Purpose = "predict"
    advice: str = "raise data.micro_tokens"
    """How to raise the limit."""

    @property
    def needs_labels(self) -> bool:
        return self.purpose in ("predict", "compare")

    def truncates(self, sample: Sample) -> bool:
        return self.overlong == "truncate" and len(sample) > self.limit

    def pieces(self, sample: Sample) -> list[Sample]:
        """A piece with no label would teach and score nothing."""
        pieces = [sample]
        if len(sample) > self.limit:
            # Pieces overlap by one token, so that each label is predicted exactly once.
            starts: dict[str, Sequence[int]] = {"split": range(0, len(sample) - 1, max(1, self.limit - 1))}
            # A prompt's end is what the reply follows on from.
            starts["truncate"] = [len(sample) - self.limit if self.purpose == "continue" else 0]
            pieces = [sample.part(start, self.limit) for start in starts.get(self.overlong, ())]
        return [piece for piece in pieces if (piece.labelled.any() if self.needs_labels else len(piece))]

    def counted_pieces(self, sample: Sample, place: str, tally: Tally) -> list[Sample]:
        too_long = len(sample) > self.limit
        if too_long and self.overlong == "error":
            raise JobError(
                f"{place}: the row has {len(sample)} tokens, and the limit is {self.limit}. "
                f"Set data.overlong to truncate, split or drop, or {self.advice}."
            )
        pieces = self.pieces(sample)
        tally.rows += 1
        tally.tokens += sum(map(len, pieces))
        tally.labels += sum(int(piece.labelled.sum()) for piece in pieces)
        tally.outcomes[self.overlong] += too_long
        tally.outcomes["unlabelled" if self.needs_labels else "empty"] += not pieces and not (
            too_long and self.overlong == "drop"
        )
        return pieces

    def why_left_out(self, sample: Sample) -> str:
        if len(sample) > self.limit and sample.labelled.any():
            return f"It has {len(sample)} tokens, and the limit is {self.limit}."
        return "It has no token to predict." if self.needs_labels else "It is empty."
