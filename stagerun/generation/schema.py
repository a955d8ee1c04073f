"""Keeps replies to infer.schema, through llguidance."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stagerun.common.errors import JobError
from stagerun.common.transfer import integers_on
from stagerun.spec.schema import grammar_of


class SchemaGuide:
    """Each slot has a matcher, which has read its row's reply so far."""

    def __init__(self, schema: str, tokenizer: Any, end_tokens: frozenset[int]) -> None:
        grammar = grammar_of(schema)
        import llguidance.hf
        import llguidance.numpy

        try:
            self._vocabulary = llguidance.hf.from_tokenizer(tokenizer, eos_token=sorted(end_tokens))
        except ValueError as error:
            raise JobError(f"infer.schema cannot be used with this model's tokenizer: {error}.") from None
        self._fresh = llguidance.LLMatcher(self._vocabulary, grammar, log_level=0)
        if self._fresh.is_error():
            raise JobError(f"infer.schema cannot be followed: {self._fresh.get_error()}")
        self._masks, self._executor = llguidance.numpy, llguidance.LLExecutor(torch.get_num_threads())
        self._matchers: dict[int, Any] = {}

    def begin(self, slot: int, reply: list[int]) -> None:
        self._matchers[slot] = self._fresh.deep_copy()
        self._matchers[slot].consume_tokens(reply)

    def masked(self, slots: Sequence[int], logits: Tensor) -> Tensor:
        """A model may have more logits than its tokenizer has tokens. Those are never allowed."""
        words = self._masks.allocate_token_bitmask(len(slots), self._vocabulary.vocab_size)
        matchers = [(self._matchers[slot], number) for number, slot in enumerate(slots)]
        self._masks.fill_next_token_bitmask_par(self._executor, matchers, words)
        octets = words.view(np.uint8)
        octets = np.pad(octets, [(0, 0), (0, max(0, -(-logits.shape[1] // 8) - octets.shape[1]))])
        bits = torch.arange(8, dtype=torch.uint8, device=logits.device)
        allowed = (integers_on(logits.device, octets, torch.uint8)[..., None] >> bits & 1).flatten(1)
        return logits.masked_fill(allowed[:, : logits.shape[1]] == 0, -torch.inf)

    def accepts(self, slot: int, token: int) -> bool:
        matcher = self._matchers[slot]
        return not matcher.is_error() and (matcher.is_stopped() or matcher.consume_token(token))
