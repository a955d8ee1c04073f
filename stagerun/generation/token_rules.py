"""A model's own rules about its next token, as transformers' logits processors apply them.

Those need sequences of one length, and read them whole at every step. These keep a history for each.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from stagerun.common.transfer import integers_on
from stagerun.spec.sampling import Sampling

_Tokens = tuple[int, ...]


@dataclass
class History:
    """A sequence's tokens so far."""

    tokens: list[int]
    prompt_length: int
    max_new_tokens: int
    _followers: dict[_Tokens, set[int]] = field(default_factory=lambda: defaultdict(set))
    """The last token of each n-gram, by the tokens before it."""
    _indexed: int = 0

    def last(self, count: int) -> _Tokens:
        return tuple(self.tokens[-count:]) if count else ()

    def repeating(self, size: int) -> Collection[int]:
        """The tokens that would repeat an n-gram of that size."""
        for end in range(max(self._indexed, size - 1), len(self.tokens)):
            self._followers[tuple(self.tokens[end - size + 1 : end])].add(self.tokens[end])
        self._indexed = len(self.tokens)
        return self._followers.get(self.last(size - 1), ())


class TokenRules:
    """A token that the model has no logit for can never be sampled, so rules about it are left out."""

    def __init__(self, sampling: Sampling, end_tokens: frozenset[int]) -> None:
        self._sampling, self._end_tokens = sampling, end_tokens
        # As in transformers, an end token alone is no bad word.
        banned = [it for it in sampling.bad_words_ids if len(it) > 1 or it[0] not in end_tokens]
        banned += [[token] for token in sampling.suppress_tokens]
        self._biases: dict[_Tokens, dict[int, float]] = defaultdict(dict)
        """By the tokens that must come just before."""
        for (*before, token), bias in (*sampling.sequence_bias, *((it, -math.inf) for it in banned)):
            self._biases[tuple(before)][token] = bias
        self._always = self._biases.pop((), {})
        self._always_added: Tensor | None = None
        self._lengths = sorted(set(map(len, self._biases)))
        self._has_limits = sampling.forced_bos_token_id is not None or any(
            (
                sampling.begin_suppress_tokens,
                sampling.no_repeat_ngram_size,
                sampling.min_new_tokens,
                sampling.min_length,
                sampling.forced_eos_token_id,
            )
        )

    def biased(self, rows: Sequence[History], logits: Tensor) -> Tensor:
        """With sequence_bias, bad_words_ids and suppress_tokens."""
        if not (self._always or self._biases):
            return logits
        if self._always_added is None:
            self._always_added = logits.new_zeros(1, logits.shape[1], dtype=torch.float32)
            _add(self._always_added, [self._always])
        scores = logits + self._always_added
        for length in self._lengths:
            _add(scores, [self._biases.get(row.last(length), {}) for row in rows])
        return scores

    def limited(self, rows: Sequence[History], scores: Tensor) -> Tensor:
        """With the rules about a completion's start, its length, and repeated n-grams."""
        if not self._has_limits:
            return scores
        scores = scores.to(torch.float32, copy=True)
        forced = list(map(self._forced, rows))
        if any(forced):
            gaps = integers_on(scores.device, [-math.inf if it else 0 for it in forced], torch.float32)
            is_forced = torch.zeros_like(scores)
            _add(is_forced, [dict.fromkeys(it, 1) for it in forced])
            # A forced token counts as 0, unless it is ruled out or the model's output is not finite.
            scores = torch.where((is_forced > 0) & scores.isfinite(), 0, scores + gaps[:, None])
        bans = (self._banned(row, bool(it)) for row, it in zip(rows, forced, strict=True))
        _add(scores, [dict.fromkeys(it, -math.inf) for it in bans])
        return scores

    def _forced(self, row: History) -> Sequence[int]:
        keys, length = self._sampling, len(row.tokens)
        if keys.forced_eos_token_id and length - row.prompt_length == row.max_new_tokens - 1:
            return keys.forced_eos_token_id
        return [keys.forced_bos_token_id] if length == 1 and keys.forced_bos_token_id is not None else []

    def _banned(self, row: History, is_forced: bool) -> Collection[int]:
        keys, length = self._sampling, len(row.tokens)
        start = max(row.prompt_length, 1 + (keys.forced_bos_token_id is not None))
        banned = list(keys.begin_suppress_tokens) if length == start else []
        if is_forced:
            return banned
        if length < max(keys.min_length, row.prompt_length + keys.min_new_tokens):
            banned += self._end_tokens
        if keys.no_repeat_ngram_size:
            banned += row.repeating(keys.no_repeat_ngram_size)
        return banned


def _add(scores: Tensor, biases: Sequence[dict[int, float]]) -> None:
    """`biases` has, for each row, a number by token. It takes the same few operations for any batch."""
    width, device = scores.shape[1], scores.device
    entries = [(row, *entry) for row, own in enumerate(biases) for entry in own.items() if entry[0] < width]
    if entries:
        rows, tokens, values = zip(*entries, strict=True)
        places = tuple(integers_on(device, [rows, tokens]))
        scores[places] += integers_on(device, values, torch.float32)
