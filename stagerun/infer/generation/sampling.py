"""Chooses each row's next token. A draw depends on the seed, the row, the sample and the position alone."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from stagerun.infer.generation.plan import DecodePlan, Entrant
from stagerun.infer.generation.schema import SchemaGuide
from stagerun.models.seeds import hashed_uniform, seed_by, seed_for
from stagerun.spec.sampling import Sampling
from stagerun.transfer import integers_on

NOT_FINITE, NO_MATCH = -1, -2
# A token that the model rules out would give 0 times infinity, and a CPU is slow on tinier numbers.
_LEAST_LOGPROB = -60.0


class Draws(NamedTuple):
    """For reinforcement learning, whose prompts are numbered anew in each step."""

    seed: int
    rows: Sequence[int]
    """For each prompt, its row in the data."""
    samples: int


class Sampler:
    def __init__(
        self,
        sampling: Sampling,
        seed: int,
        slots: int,
        gives_logprobs: bool,
        guide: SchemaGuide | None,
        draws: Draws | None = None,
    ) -> None:
        self._draws = draws
        self.entropy: Tensor | float = 0.0
        """With `draws`: the sum over all tokens so far, at the temperature and before any filter."""
        self._sampling, self._seed, self._slots = sampling, seed, slots
        self._gives_logprobs, self._guide = gives_logprobs, guide
        self._has_token: Tensor | None = None
        """Slots by tokens, for the repetition penalty."""
        self.looks_back = sampling.repetition_penalty != 1 or guide is not None

    def draw(self, plan: DecodePlan, logits: Tensor) -> tuple[np.ndarray, np.ndarray]:
        """A token for each step that draws, and its log-probability under the model, if that is wanted."""
        for entrant in plan.entrants:
            self._begin(entrant, logits)
        if not (steps := [step for step in plan.steps if step.draws]):
            return np.empty(0), np.empty(0)
        slots, scores = [step.slot for step in steps], logits
        if self._has_token is not None:
            own, penalty = integers_on(logits.device, slots), self._sampling.repetition_penalty
            scores = scores.float()
            scores = torch.where(scores < 0, scores * penalty, scores / penalty).where(
                self._has_token[own], scores
            )
        if self._guide:
            scores = self._guide.masked(slots, scores)
        places: list[tuple[int, ...]] = [
            (step.row, step.total, step.sample) if step.sample else (step.row, step.total) for step in steps
        ]
        if self._draws:
            places = [(self._draws.rows[row], *rest) for row, *rest in places]
            self.entropy += _entropy(logits, self._sampling.temperature)
        chosen = choose(scores, places, self._sampling, self._seed)
        valid = chosen.clamp(min=0)[:, None]
        if self._has_token is not None:
            self._has_token[own, valid[:, 0]] = True
        logprobs = np.zeros(len(steps))
        if self._gives_logprobs:
            logprobs = logits.log_softmax(1, dtype=torch.float32).gather(1, valid)[:, 0].cpu().numpy()
        tokens = chosen.cpu().numpy()
        if self._guide:
            for number, (slot, token) in enumerate(zip(slots, tokens.tolist(), strict=True)):
                if token >= 0 and not self._guide.accepts(slot, token):
                    tokens[number] = NO_MATCH
        return tokens, logprobs

    def _begin(self, entrant: Entrant, logits: Tensor) -> None:
        if self._guide:
            self._guide.begin(entrant.slot, entrant.tokens[entrant.prompt_length :])
        if self._sampling.repetition_penalty != 1:
            vocabulary = logits.shape[1]
            if self._has_token is None:
                self._has_token = logits.new_zeros(self._slots, vocabulary, dtype=torch.bool)
            tokens = integers_on(logits.device, [token for token in entrant.tokens if token < vocabulary])
            self._has_token[entrant.slot].zero_().index_fill_(0, tokens, True)


def choose(logits: Tensor, places: Sequence[tuple[int, ...]], keys: Sampling, seed: int) -> Tensor:
    """`places` has each row's number and position, and its sample if that is not the first."""
    best, tokens = logits.max(1)
    finite = best.isfinite()
    if keys.temperature and len(logits):
        scores = torch.where(finite[:, None], logits.float() - best[:, None].float(), 0) / keys.temperature
        if 0 < keys.top_k < scores.shape[1]:
            scores.masked_fill_(scores < scores.topk(keys.top_k).values[:, -1:], -torch.inf)
        noise = _noise(scores, places, seed)
        if keys.min_p:
            # It comes after top_p, so what it rules out still counts towards the nucleus.
            noise.masked_fill_(scores < math.log(keys.min_p), -torch.inf)
        tokens = _race(scores, noise, keys.top_p)
    return torch.where(finite, tokens, NOT_FINITE)


def _entropy(logits: Tensor, temperature: float) -> Tensor:
    logprobs = (logits.float() / temperature).log_softmax(1).clamp_(min=_LEAST_LOGPROB)
    return -torch.linalg.vecdot(logprobs.exp(), logprobs).sum(dtype=torch.float64)


def _noise(like: Tensor, places: Sequence[tuple[int, ...]], seed: int) -> Tensor:
    """Gumbel noise. With one number for each token, rounding can change the choice only at a near-tie."""
    if like.is_cpu:
        uniform = torch.empty_like(like)
        for values, place in zip(uniform, places, strict=True):
            seed_by(like.device, "sample", seed, *place)
            values.uniform_()
    else:
        seeds = [seed_for("sample", seed, *place) >> 1 for place in places]
        uniform = hashed_uniform(integers_on(like.device, seeds), like.shape[1])
    return uniform.clamp_(min=1e-30).log_().neg_().log_().neg_()


def _race(scores: Tensor, noise: Tensor, top_p: float) -> Tensor:
    """The winner among the nucleus. Dropping a winner from outside it, with all below it, spares a sort."""
    noisy = noise.add_(scores)
    winners = noisy.argmax(1)
    if top_p == 1:
        return winners
    probabilities = scores.softmax(1)
    while True:
        likelier = scores > scores.gather(1, winners[:, None])
        outside = (probabilities * likelier).sum(1) >= top_p
        if not outside.any():
            return winners
        winners = noisy.masked_fill_(outside[:, None] & ~likelier, -torch.inf).argmax(1)
