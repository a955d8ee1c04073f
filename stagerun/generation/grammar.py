"""Constrains completions to a grammar, through llguidance. Each sequence has a matcher of its own."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stagerun.common.errors import JobError
from stagerun.common.transfer import integers_on


class Grammars:
    """llguidance is optional, so it is imported only when a request has a grammar."""

    def __init__(self, tokenizer: Any, end_tokens: frozenset[int]) -> None:
        self._tokenizer, self._end_tokens = tokenizer, end_tokens

    def matcher(self, grammar: str) -> Any:
        """One that has read no token yet."""
        import llguidance

        matcher = llguidance.LLMatcher(self._vocabulary, grammar, log_level=0)
        if matcher.is_error():
            raise JobError(f"infer.schema cannot be followed: {matcher.get_error()}")
        return matcher

    def masked(self, matchers: Sequence[Any], logits: Tensor) -> Tensor:
        """A model may have more logits than its tokenizer has tokens. Those are never allowed."""
        from llguidance.numpy import allocate_token_bitmask, fill_next_token_bitmask_par

        words = allocate_token_bitmask(len(matchers), self._vocabulary.vocab_size)
        fill_next_token_bitmask_par(self._executor, [(it, row) for row, it in enumerate(matchers)], words)
        octets = words.view(np.uint8)
        octets = np.pad(octets, [(0, 0), (0, max(0, -(-logits.shape[1] // 8) - octets.shape[1]))])
        bits = torch.arange(8, dtype=torch.uint8, device=logits.device)
        allowed = (integers_on(logits.device, octets, torch.uint8)[..., None] >> bits & 1).flatten(1)
        return logits.masked_fill(allowed[:, : logits.shape[1]] == 0, -torch.inf)

    @functools.cached_property
    def _vocabulary(self) -> Any:
        import llguidance.hf

        try:
            return llguidance.hf.from_tokenizer(self._tokenizer, eos_token=sorted(self._end_tokens))
        except ValueError as error:
            raise JobError(f"infer.schema cannot be used with this model's tokenizer: {error}.") from None

    @functools.cached_property
    def _executor(self) -> Any:
        import llguidance

        return llguidance.LLExecutor(torch.get_num_threads())


def accepts(matcher: Any, token: int) -> bool:
    """Moves the matcher on by the token, if the grammar allows that."""
    return not matcher.is_error() and (matcher.is_stopped() or matcher.consume_token(token))
