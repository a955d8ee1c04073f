"""Samples each sequence's next token, with its own settings. The rest of the batch never changes it."""

import math
import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from torch import Tensor

from stagerun.common.transfer import integers_on
from stagerun.generation.fusing import fused
from stagerun.generation.grammar import Grammars, accepts
from stagerun.generation.plan import NO_MATCH, NOT_FINITE, UNUSED, Admission, Answer, BatchPlan
from stagerun.generation.request import NO_TARGET
from stagerun.generation.token_rules import History, TokenRules
from stagerun.models.head import likeliest
from stagerun.models.seeds import hashed_uniform, seed_by, seed_for
from stagerun.spec.sampling import Sampling

# A token that the model rules out would give 0 times infinity, and a CPU is slow on tinier numbers.
_LEAST_LOGPROB = -60.0
# Sequences that differ only in these settings can have their logits processed together.
_PER_SEQUENCE = dict.fromkeys(
    ("seed", "samples", "max_new_tokens", "max_length", "stop_strings", "special_tokens")
)


class _Group:
    """What the sequences with the same settings share."""

    def __init__(self, sampling: Sampling, end_tokens: frozenset[int], grammars: Grammars) -> None:
        self.sampling, self.rules = sampling, TokenRules(sampling, end_tokens)
        self.matcher = grammars.matcher(sampling.grammar) if sampling.grammar else None


class _Slot(NamedTuple):
    admission: Admission
    sampling: Sampling
    group: _Group
    history: History
    matcher: Any

    @property
    def noise_key(self) -> tuple[int, ...]:
        row, sample = self.admission.row, self.admission.sample
        key = (self.sampling.seed, row, len(self.history.tokens))
        return (*key, sample) if sample else key


class Sampled(NamedTuple):
    """A batch's tokens, which the device may still be computing."""

    tokens: Tensor
    answer: Callable[[], Answer]
    """Waits for them. It must be called once, before the next batch is sampled."""


class Sampler:
    def __init__(self, slots: int, end_tokens: frozenset[int], grammars: Grammars) -> None:
        self._slot_count, self._end_tokens, self._grammars = slots, end_tokens, grammars
        self._slots: dict[int, _Slot] = {}
        self._groups = weakref.WeakValueDictionary[str, _Group]()
        self._has_token: Tensor | None = None
        """Slots by tokens, for the repetition penalty."""
        self._top = 0
        """The most `top_logprobs` that any sequence has asked for."""

    def sample(self, admissions: Sequence[Admission], slots: Sequence[int], logits: Tensor) -> Sampled:
        """`logits` has a row for each of `slots`. Of the usual settings, only top_p waits for the device."""
        for admission in admissions:
            self._admit(admission, logits)
        states, members = [self._slots[slot] for slot in slots], defaultdict[_Group, list[int]](list)
        for index, state in enumerate(states):
            members[state.group].append(index)
        tokens, parts = logits.new_empty(len(states), dtype=torch.long), list[tuple[Any, list[Any]]]()
        rows: slice | list[int]
        for group, indices in members.items():
            if len(members) == 1:
                rows, found = slice(None), self._sample_group(group, states, logits)
                tokens = found[0]
            else:
                rows, own = indices, integers_on(logits.device, indices)
                found = self._sample_group(group, [states[index] for index in indices], logits[own])
                tokens[own] = found[0]
            parts.append((rows, [it if it is None else it.to("cpu", non_blocking=True) for it in found]))
        top = self._top
        arrived = torch.get_device_module(logits.device).Event()
        arrived.record()

        def answer() -> Answer:
            arrived.synchronize()
            answer = Answer.blank(len(states), top)
            for rows, found in parts:
                for whole, part in zip(answer, found, strict=True):
                    if part is not None:
                        whole[rows] = part.numpy()
            for index, (state, token) in enumerate(zip(states, answer.tokens.tolist(), strict=True)):
                state.history.tokens.append(token)
                if state.matcher and token >= 0 and not accepts(state.matcher, token):
                    answer.tokens[index] = NO_MATCH
            return answer

        return Sampled(tokens, answer)

    def check_drafts(self, plan: BatchPlan, logits: Tensor) -> Answer:
        """Samples as it would in separate batches, for as long as a sequence's guesses are right."""
        for admission in plan.admissions:
            self._admit(admission, logits)
        answer, is_guessed = Answer.blank(len(logits), self._top), plan.targets != NO_TARGET
        answer.tokens[:] = UNUSED
        rows = np.flatnonzero(np.append(True, ~is_guessed[:-1]))
        while len(rows):
            own = logits[integers_on(logits.device, rows)]
            found = self.sample((), plan.sampled_slots[rows].tolist(), own).answer()
            for whole, part in zip(answer, found, strict=True):
                whole[rows] = part
            rows = rows[is_guessed[rows] & (found.tokens == plan.targets[rows])] + 1
        return answer

    def _sample_group(
        self, group: _Group, slots: list[_Slot], logits: Tensor
    ) -> tuple[Tensor, Tensor | None, Tensor | None, Tensor | None]:
        """The fields of an `Answer`, or None for those that are not wanted."""
        sampling, histories = group.sampling, [it.history for it in slots]
        scores, penalty = group.rules.biased(histories, logits), sampling.repetition_penalty
        has_token = self._has_token if penalty != 1 else None
        if has_token is not None:
            own, scores = integers_on(logits.device, [it.admission.slot for it in slots]), scores.float()
            scores = torch.where(scores < 0, scores * penalty, scores / penalty).where(has_token[own], scores)
        if group.matcher:
            scores = self._grammars.masked([it.matcher for it in slots], scores)
        limited = group.rules.limited(histories, scores)
        if group.matcher and limited is not scores:
            # The grammar wins where both cannot hold, as when it is complete before min_new_tokens.
            limited = limited.where(limited.amax(1, True).isfinite(), scores)
        tokens = choose(limited, [it.noise_key for it in slots] if sampling.temperature else [], sampling)
        if limited is not logits:
            tokens.masked_fill_((tokens < 0) & logits.amax(1).isfinite(), NO_MATCH)
        logprobs = top = None
        if has_token is not None:
            # Assigning a plain True would wait for the device.
            has_token[own, tokens.clamp(min=0)] = has_token.new_ones(())
        if sampling.logprobs:
            every = logits.log_softmax(1, dtype=torch.float32)
            logprobs = every.gather(1, tokens.clamp(min=0)[:, None])[:, 0]
            top = likeliest(every, self._top) if sampling.top_logprobs else None
        entropies = _entropies(logits, sampling.temperature or 1) if sampling.entropy else None
        return tokens, logprobs, entropies, top

    def _admit(self, admission: Admission, logits: Tensor) -> None:
        slot, tokens = admission.slot, admission.tokens
        if sampling := admission.sampling:
            key = repr(sampling._asdict() | _PER_SEQUENCE)
            group = self._groups.get(key) or _Group(sampling, self._end_tokens, self._grammars)
            self._groups[key] = group
            self._top = min(max(self._top, sampling.top_logprobs), logits.shape[1])
        else:
            sampling, group = self._slots[slot].sampling, self._slots[slot].group
        history = History(
            tokens.tolist(), admission.prompt_length, sampling.max_tokens(admission.prompt_length)
        )
        if matcher := group.matcher and group.matcher.deep_copy():
            matcher.consume_tokens(history.tokens[admission.prompt_length :])
        self._slots[slot] = _Slot(admission, sampling, group, history, matcher)
        if sampling.repetition_penalty != 1:
            vocabulary = logits.shape[1]
            if self._has_token is None:
                self._has_token = logits.new_zeros(self._slot_count, vocabulary, dtype=torch.bool)
            seen = integers_on(logits.device, tokens[tokens < vocabulary])
            self._has_token[slot].zero_().index_fill_(0, seen, True)


def choose(logits: Tensor, noise_keys: Sequence[tuple[int, ...]], sampling: Sampling) -> Tensor:
    """A token for each row of `logits`, whose random numbers depend on its noise key alone."""
    best, tokens = logits.max(1)
    if sampling.temperature:
        scores = _scaled(logits, best[:, None], sampling.temperature)
        if sampling.has_rare_filters:
            scores, sampling = _filtered(scores, sampling), Sampling()
        if 0 < sampling.top_k < scores.shape[1]:
            scores.masked_fill_(scores < scores.topk(sampling.top_k).values[:, -1:], -torch.inf)
        # min_p comes after top_p, so what it rules out still counts towards the nucleus.
        tokens = _argmax_in_nucleus(scores, _noisy(scores, noise_keys, sampling.min_p), sampling.top_p)
    return torch.where(best.isfinite(), tokens, NOT_FINITE)


@fused
def _scaled(logits: Tensor, best: Tensor, temperature: float) -> Tensor:
    return torch.where(best.isfinite(), logits.float() - best.float(), 0) / temperature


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


@fused
def _entropies(logits: Tensor, temperature: float) -> Tensor:
    logprobs = (logits.float() / temperature).log_softmax(1).clamp_(min=_LEAST_LOGPROB)
    return -torch.linalg.vecdot(logprobs.exp(), logprobs)


def _noisy(scores: Tensor, keys: Sequence[tuple[int, ...]], min_p: float) -> Tensor:
    """With one random number for each token, rounding can change the choice only at a near-tie."""
    floor = math.log(min_p) if min_p else None
    if not scores.is_cpu:
        seeds = integers_on(scores.device, [seed_for("sample", *key) >> 1 for key in keys])
        # Made in the fused kernel, these would have too few bits for the hash.
        indices = torch.arange(scores.shape[1], device=scores.device)[None]
        return _with_hashed_noise(scores, seeds, indices, floor)
    uniform = torch.empty_like(scores)
    for values, key in zip(uniform, keys, strict=True):
        seed_by(scores.device, "sample", *key)
        values.uniform_()
    return _with_gumbel_noise(scores, uniform, floor)


@fused
def _with_hashed_noise(scores: Tensor, seeds: Tensor, indices: Tensor, floor: float | None) -> Tensor:
    return _with_gumbel_noise(scores, hashed_uniform(seeds, indices), floor)


def _with_gumbel_noise(scores: Tensor, uniform: Tensor, floor: float | None) -> Tensor:
    noisy = uniform.clamp_(min=1e-30).log_().neg_().log_().neg_().add_(scores)
    return noisy if floor is None else noisy.masked_fill_(scores < floor, -torch.inf)


def _argmax_in_nucleus(scores: Tensor, noisy: Tensor, top_p: float) -> Tensor:
    """Top-p with no sort: a winner from outside the nucleus is dropped, with all less likely tokens."""
    winners = noisy.argmax(1)
    if top_p == 1:
        return winners
    probabilities = scores.softmax(1)
    while True:
        least = scores.gather(1, winners[:, None])
        outside = _mass_above(scores, probabilities, least) >= top_p
        if not outside.any():
            return winners
        winners = noisy.masked_fill_(scores <= least.where(outside[:, None], -torch.inf), -torch.inf).argmax(
            1
        )


@fused
def _mass_above(scores: Tensor, probabilities: Tensor, least: Tensor) -> Tensor:
    return (probabilities * (scores > least)).sum(1)
