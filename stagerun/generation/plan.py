"""What the first stage tells the others about a batch, and what the last stage answers."""

from typing import NamedTuple

import numpy as np

NO_TARGET = -1


class Step(NamedTuple):
    """What one row does in a batch."""

    slot: int
    start: int
    length: int
    total: int
    """The tokens that the row has so far."""
    row: int
    sample: int
    draws: bool
    """Whether these are its last tokens so far, so that the next is drawn."""


class Entrant(NamedTuple):
    """A row that has taken a slot, for a sampler that looks back at its tokens."""

    slot: int
    prompt_length: int
    tokens: list[int]


class DecodePlan(NamedTuple):
    steps: list[Step]
    tokens: np.ndarray
    targets: np.ndarray
    """For scoring: for each token, the next if that is scored, or NO_TARGET."""
    assigned: np.ndarray
    """New entries of the block table: a slot, an index among its blocks, and a block."""
    copies: np.ndarray
    """Pairs of blocks. The first is copied to the second before the batch runs."""
    entrants: list[Entrant]
    recorded: bool = False
    """It runs a finished row again, whole, to capture its activations."""

    def to_array(self) -> np.ndarray:
        parts = [np.ravel(it) for it in (self.steps, self.tokens, self.targets, self.assigned, self.copies)]
        parts += [np.array([slot, length, *tokens]) for slot, length, tokens in self.entrants]
        return np.concatenate([[self.recorded, len(parts)], [len(it) for it in parts], *parts]).astype(
            np.int64
        )

    @classmethod
    def from_array(cls, array: np.ndarray) -> "DecodePlan":
        sizes, rest = np.split(array[2:], [array[1]])
        steps, tokens, targets, assigned, copies, *entrants = np.split(rest, sizes.cumsum()[:-1])
        return cls(
            [Step(*fields) for fields in steps.reshape(-1, len(Step._fields)).tolist()],
            tokens,
            targets,
            assigned.reshape(-1, 3),
            copies.reshape(-1, 2),
            [Entrant(int(it[0]), int(it[1]), it[2:].tolist()) for it in entrants],
            bool(array[0]),
        )


def to_answer(tokens: np.ndarray, logprobs: np.ndarray) -> np.ndarray:
    """The tokens that were drawn or scored, and their log-probabilities, as one array of integers."""
    return np.concatenate([tokens.astype(np.int64), logprobs.astype(np.float64).view(np.int64)])


def from_answer(answer: np.ndarray) -> tuple[list[int], list[float]]:
    tokens, logprobs = np.split(answer, 2)
    return tokens.tolist(), logprobs.view(np.float64).tolist()
