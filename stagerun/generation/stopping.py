"""Decides when a sequence has finished, and makes its completion."""

import functools
import math
from typing import Any

from stagerun.generation.detokenizer import Detokenizer
from stagerun.generation.plan import NO_MATCH, NOT_FINITE
from stagerun.generation.request import Completion, NoAllowedToken, NotFiniteOutput
from stagerun.generation.scheduler import Sequence


class StopChecker:
    def __init__(self, tokenizer: Any, end_tokens: frozenset[int]) -> None:
        self._end_tokens = end_tokens
        self._detokenizer = functools.lru_cache(functools.partial(Detokenizer, tokenizer))

    def completion(self, sequence: Sequence) -> Completion | None:
        """None while it goes on. This runs after each answer for the sequence."""
        if sequence.request.targets is not None:
            return _scored(sequence)
        tokens, start, sampling = sequence.tokens, sequence.prompt_length, sequence.request.sampling
        count, is_plain = len(tokens) - start, tokens[-1] >= 0 and tokens[-1] not in self._end_tokens
        if is_plain and count > 1 and len(tokens) < sequence.max_length and not sampling.stop_strings:
            return None
        if tokens[-1] == NOT_FINITE:
            return Completion(
                [], [], error=NotFiniteOutput(f"The model's output for token {count} is not finite.")
            )
        if tokens[-1] == NO_MATCH:
            rules = "infer.schema" if sampling.grammar else "the model's generation_config.json"
            return Completion(
                [], [], error=NoAllowedToken(f"No token {count} could be found that follows {rules}.")
            )
        detokenizer = self._detokenizer(tuple(sampling.stop_strings), sampling.special_tokens)
        if count == 1:
            # A grammar spells out the whole text, with any space at its start.
            sequence.opens_message = not sampling.grammar and detokenizer.opens_message(tokens[:start])
        is_full, has_end_token = count >= sampling.max_tokens(start), tokens[-1] in self._end_tokens
        if has_end_token:
            # An end token that was forced has cut the completion off all the same.
            finish = "length" if is_full and sampling.forced_eos_token_id else "eos"
        elif detokenizer.has_just_stopped(tokens, start, sequence.opens_message):
            finish = "stop"
        elif is_full:
            finish = "length"
        elif len(tokens) >= sequence.max_length:
            finish = "context"
        else:
            return None
        text = detokenizer.text(tokens[start:], sequence.opens_message, has_end_token)
        logprobs = sequence.logprobs if sampling.logprobs else []
        return Completion(tokens[start:], logprobs, text, finish, sequence.entropy, top=sequence.top[:count])


def _scored(sequence: Sequence) -> Completion | None:
    if len(sequence.logprobs) < len(sequence.scored):
        return None
    is_finite = all(map(math.isfinite, sequence.logprobs))
    error = None if is_finite else NotFiniteOutput("The model's output is not finite.")
    return Completion(
        sequence.scored, sequence.logprobs, error=error, top=sequence.top, is_greedy=sequence.is_greedy
    )
