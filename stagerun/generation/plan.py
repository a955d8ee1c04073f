"""The messages that go round the pipeline: the first stage's plan of a batch, and the last stage's answer."""

import itertools
from typing import Any, NamedTuple

import numpy as np

from stagerun.data.images.image import Images, without_sources
from stagerun.spec.sampling import Sampling

NOT_FINITE, NO_MATCH = -1, -2
"""What an answer has in place of a token that could not be sampled."""
UNUSED = -3
"""What it has after a wrong guess of a draft."""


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
    images: Images = ()


class BatchPlan(NamedTuple):
    chunks: np.ndarray
    """For each sequence in the batch, the fields of a `PromptChunk`."""
    tokens: np.ndarray
    """In a plan that is made ahead, a negative one is an index into the tokens of the answer that is due."""
    predictors: np.ndarray
    """The indices of the tokens whose logits are needed."""
    targets: np.ndarray
    """For scoring: the token that follows each of those. With drafts: the guess of it, or NO_TARGET."""
    sampled_slots: np.ndarray
    """For sampling: the slot of each of those."""
    assigned: np.ndarray
    """New entries of the block table: a slot, an index among its blocks, and a block."""
    copies: np.ndarray
    """Pairs of blocks. The first is copied to the second before the batch runs."""
    admissions: list[Admission]
    captured_row: int | None
    """If set, the batch runs this row's finished sequence again, whole, to capture its activations."""
    captured_images: Images = ()

    def packed(self) -> list[Any]:
        """With all its integers in one array, which is several times as quick to send."""
        *arrays, admissions, captured_row, images = self
        admissions = [it._replace(images=without_sources(it.images)) for it in admissions]
        ends = itertools.accumulate(it.size for it in arrays)
        return [
            np.concatenate([it.ravel() for it in arrays]),
            admissions,
            captured_row,
            without_sources(images),
            *ends,
        ]

    @classmethod
    def unpacked(cls, message: list[Any]) -> "BatchPlan":
        integers, admissions, captured_row, images, *ends = message
        arrays = (integers[start:end] for start, end in itertools.pairwise([0, *ends]))
        chunks, tokens, predictors, targets, slots, assigned, copies = arrays
        chunks, assigned, copies = chunks.reshape(-1, 4), assigned.reshape(-1, 3), copies.reshape(-1, 2)
        return cls(
            chunks, tokens, predictors, targets, slots, assigned, copies, admissions, captured_row, images
        )


def fill_in(tokens: Any, sampled: Any) -> None:
    """Completes the tokens of a plan that was made ahead. Both are arrays, or tensors on one device."""
    if len(sampled):
        # A sequence that has just failed runs once more, on token 0.
        tokens += (tokens < 0) * (sampled[tokens.clip(max=-1)].clip(min=0) - tokens)


class Answer(NamedTuple):
    """Each has a value for each of the plan's predictors."""

    tokens: np.ndarray
    """In scoring: the target if it is the likeliest token, or else NO_MATCH."""
    logprobs: np.ndarray
    entropies: np.ndarray
    top: np.ndarray
    """The likeliest tokens, each as its id and log-probability. Often there are none."""

    @classmethod
    def blank(cls, count: int, top: int = 0) -> "Answer":
        return cls(np.zeros(count, np.int64), np.zeros(count), np.zeros(count), np.zeros((count, top, 2)))

    def packed(self) -> np.ndarray:
        top = self.top.reshape(len(self.top), 2 * self.top.shape[1])
        return np.vstack([*self[:3], top.T], dtype=np.float64)

    @classmethod
    def unpacked(cls, message: np.ndarray) -> "Answer":
        top = message[3:].T.reshape(message.shape[1], (len(message) - 3) // 2, 2)
        return cls(message[0].astype(np.int64), message[1], message[2], top)
