"""The messages that go round the pipeline: the first stage's plan of a batch, and the last stage's answer."""

from typing import NamedTuple

import numpy as np

from stagerun.spec.sampling import Sampling

NOT_FINITE, NO_MATCH = -1, -2
"""What an answer has in place of a token that could not be sampled."""


class Admission(NamedTuple):
    """Tells the sampler about a sequence that has taken a slot."""

    slot: int
    tokens: np.ndarray
    """Its prompt, and what it generated before it was preempted."""
    prompt_length: int
    row: int
    sample: int
    sampling: Sampling | None
    """None if the slot's previous sequence had the same settings, which can be large."""


class BatchPlan(NamedTuple):
    chunks: np.ndarray
    """For each sequence in the batch, the fields of a `PromptChunk`."""
    tokens: np.ndarray
    predictors: np.ndarray
    """The indices of the tokens whose logits are needed."""
    targets: np.ndarray | None
    """For scoring: the token that follows each of those."""
    sampled_slots: list[int]
    """For sampling: the slot of each of those."""
    assigned: np.ndarray
    """New entries of the block table: a slot, an index among its blocks, and a block."""
    copies: np.ndarray
    """Pairs of blocks. The first is copied to the second before the batch runs."""
    admissions: list[Admission]
    captured_row: int | None
    """If set, the batch runs this row's finished sequence again, whole, to capture its activations."""


class Answer(NamedTuple):
    """Each has a value for each of the plan's predictors."""

    tokens: np.ndarray
    logprobs: np.ndarray
    entropies: np.ndarray

    @classmethod
    def blank(cls, count: int) -> "Answer":
        return cls(np.zeros(count, np.int64), np.zeros(count), np.zeros(count))
