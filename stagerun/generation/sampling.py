"""Chooses each row's next token. A draw depends on the seed, the row, the sample and the position alone."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from torch import Tensor

from stagerun.common.transfer import integers_on
from stagerun.generation.plan import DecodePlan, Entrant, Step
from stagerun.generation.schema import SchemaGuide
from stagerun.generation.token_rules import TokenRules
from stagerun.models.seeds import hashed_uniform, seed_by, seed_for
from stagerun.spec.sampling import Sampling

NOT_FINITE, NO_MATCH = -1, -2
# A token that the model rules out would give 0 times infinity, and a CPU is slow on tinier numbers.
_LEAST_LOGPROB = -60.0


class Draws(NamedTuple):
    """For reinforcement learning, whose prompts are numbered anew in each step."""

    seed: int
    rows: Sequence[int]
    """For each prompt, its row in the data."""
    samples: int

    def first_samples(self) -> list[int]:
        """For each prompt. A row that a mix gives twice in one step numbers its samples on."""
        seen, firsts = Counter[int](), []
        for row in self.rows:
            firsts.append(seen[row])
            seen[row] += self.samples
        return firsts


class Sampler:
    def __init__(
        self,
        sampling: Sampling,
        rules: TokenRules,
        seed: int,
        slots: int,
        gives_logprobs: bool,
        guide: SchemaGuide | None,
        draws: Draws | None = None,
    ) -> None:
        self._draws, self._first_samples = draws, draws.first_samples() if draws else []
        self.entropy: Tensor | float = 0.0
        """With `draws`: the sum over all tokens so far, at the temperature and before any filter."""
        self.sampling, self._rules, self._seed, self._slots = sampling, rules, seed, slots
        self._gives_logprobs, self._guide = gives_logprobs, guide
        self._has_token: Tensor | None = None
        """Slots by tokens, for the repetition penalty."""
        self.looks_back = sampling.repetition_penalty != 1 or guide is not None or rules.looks_back

    def draw(self, plan: DecodePlan, logits: Tensor) -> tuple[np.ndarray, np.ndarray]:
        """A token for each step that draws, and its log-probability under the model, if that is wanted."""
        for entrant in plan.entrants:
            self._begin(entrant, logits)
        if not (steps := [step for step in plan.steps if step.draws]):
            return np.empty(0), np.empty(0)
        slots = [step.slot for step in steps]
        scores = self._rules.biased(slots, logits)
        if self._has_token is not None:
            own, penalty = integers_on(logits.device, slots), self.sampling.repetition_penalty
            scores = scores.float()
            scores = torch.where(scores < 0, scores * penalty, scores / penalty).where(
                self._has_token[own], scores
            )
        scores = self._allowed(slots, scores)
        if self._draws:
            self.entropy += _entropy(logits, self.sampling.temperature)
        chosen = choose(scores, list(map(self._place, steps)), self.sampling, self._seed)
        if scores is not logits:
            chosen.masked_fill_((chosen < 0) & logits.amax(1).isfinite(), NO_MATCH)
        valid = chosen.clamp(min=0)[:, None]
        if self._has_token is not None:
            self._has_token[own, valid[:, 0]] = True
        logprobs = np.zeros(len(steps))
        if self._gives_logprobs:
            logprobs = logits.log_softmax(1, dtype=torch.float32).gather(1, valid)[:, 0].cpu().numpy()
        tokens = chosen.cpu().numpy()
        for number, (slot, token) in enumerate(zip(slots, tokens.tolist(), strict=True)):
            if self._rules.looks_back:
                self._rules.add(slot, token)
            if self._guide and token >= 0 and not self._guide.accepts(slot, token):
                tokens[number] = NO_MATCH
        return tokens, logprobs

    def _allowed(self, slots: list[int], scores: Tensor) -> Tensor:
        if not self._guide:
            return self._rules.limited(slots, scores)
        scores = self._guide.masked(slots, scores)
        limited = self._rules.limited(slots, scores)
        # The schema wins where both cannot hold, as when it is complete before min_new_tokens.
        return scores if limited is scores else limited.where(limited.amax(1, True).isfinite(), scores)

    def _place(self, step: Step) -> tuple[int, ...]:
        row, sample = step.row, step.sample
        if self._draws:
            row, sample = self._draws.rows[row], self._first_samples[row] + sample
        return (row, step.total, sample) if sample else (row, step.total)

    def _begin(self, entrant: Entrant, logits: Tensor) -> None:
        if self._rules.looks_back:
            self._rules.begin(entrant)
        if self._guide:
            self._guide.begin(entrant.slot, entrant.tokens[entrant.prompt_length :])
        if self.sampling.repetition_penalty != 1:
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
        if keys.has_rare_filters:
            scores, keys = _filtered(scores, keys), Sampling()
        if 0 < keys.top_k < scores.shape[1]:
            scores.masked_fill_(scores < scores.topk(keys.top_k).values[:, -1:], -torch.inf)
        noise = _noise(scores, places, seed)
        if keys.min_p:
            # It comes after top_p, so what it rules out still counts towards the nucleus.
            noise.masked_fill_(scores < math.log(keys.min_p), -torch.inf)
        tokens = _race(scores, noise, keys.top_p)
    return torch.where(finite, tokens, NOT_FINITE)


def _filtered(scores: Tensor, keys: Sampling) -> Tensor:
    """By transformers' own filters, in its order. Unlike the usual three, these sort the vocabulary."""
    filters: list[Any] = [
        keys.top_h and transformers.TopHLogitsWarper(keys.top_h),
        keys.top_k and transformers.TopKLogitsWarper(keys.top_k),
        keys.top_p < 1 and transformers.TopPLogitsWarper(keys.top_p),
        keys.min_p and transformers.MinPLogitsWarper(keys.min_p),
        keys.typical_p < 1 and transformers.TypicalLogitsWarper(keys.typical_p),
        keys.epsilon_cutoff and transformers.EpsilonLogitsWarper(keys.epsilon_cutoff),
        keys.eta_cutoff and transformers.EtaLogitsWarper(keys.eta_cutoff, device=str(scores.device)),
    ]
    for apply in filter(None, filters):
        scores = apply(None, scores)
    return scores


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
