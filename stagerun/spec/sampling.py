"""The sampling settings of a request. `generation_config.py` derives a job's from its keys and its model."""

import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

FILTERS_OFF = {"top_k": 0, "top_p": 1.0, "min_p": 0.0}
GREEDY = {"temperature": 0.0, **FILTERS_OFF, "repetition_penalty": 1.0}
"""What the sampling keys mean when they are unset."""
MAX_NEW_TOKENS = 256
ROWS_IN_FLIGHT = 64
"""While infer.rows_in_flight is unset. A GPU takes more if its cache has room."""
MOST_TOP_LOGPROBS = 256
RARE_FILTERS = ("top_h", "typical_p", "epsilon_cutoff", "eta_cutoff")


class Sampling(NamedTuple):
    """The defaults are greedy. Up to `max_length` the fields are transformers'. All values survive JSON."""

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    top_h: float = 0.0
    typical_p: float = 1.0
    epsilon_cutoff: float = 0.0
    eta_cutoff: float = 0.0
    suppress_tokens: Sequence[int] = ()
    begin_suppress_tokens: Sequence[int] = ()
    bad_words_ids: Sequence[Sequence[int]] = ()
    sequence_bias: Sequence[Any] = ()
    """Pairs of a list of tokens and a finite number."""
    no_repeat_ngram_size: int = 0
    min_new_tokens: int = 0
    min_length: int = 0
    forced_bos_token_id: int | None = None
    forced_eos_token_id: Sequence[int] = ()
    stop_strings: Sequence[str] = ()
    max_new_tokens: int = 0
    max_length: int = 0
    """With the prompt. For both limits, 0 is none."""
    seed: int = 0
    samples: int = 1
    grammar: str = ""
    """In llguidance's format."""
    special_tokens: bool = False
    """Whether they stay in the text."""
    logprobs: bool = False
    top_logprobs: int = 0
    """How many of the likeliest tokens to report at each position."""
    entropy: bool = False
    """Whether to measure the entropy of each token's distribution, at the temperature and before filters."""

    @property
    def has_rare_filters(self) -> bool:
        return any(getattr(self, name) != self._field_defaults[name] for name in RARE_FILTERS)

    def max_tokens(self, prompt_length: int) -> int:
        """The most that a completion of such a prompt may have."""
        most = self.max_new_tokens or sys.maxsize
        return max(1, min(most, self.max_length - prompt_length)) if self.max_length else most
