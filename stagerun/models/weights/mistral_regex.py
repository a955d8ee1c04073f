"""Mistral Small 3.1 and its kin were published with a tokenizer.json that splits words as Llama 3 does.

transformers' `fix_mistral_regex` makes the same change. But it also rewrites tokenizers that are not
Mistral's, passes over an adapter's, and for a hub model depends on the hub's tags.
"""

import json
import logging
from collections.abc import Mapping
from typing import Any

from tokenizers import Regex, pre_tokenizers

_MODEL_TYPES = ("mistral", "mistral3", "ministral", "pixtral", "voxtral")
_LEAST_VOCABULARY = 100_000
_IN_THE_WRONG_PATTERN = "(?i:'s|'t|"
_LEAD, _UPPER, _LOWER = (
    r"[^\r\n\p{L}\p{N}]?",
    r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]",
    r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]",
)
_WORDS = f"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*"
_TEKKEN_PATTERN = _WORDS + r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"

logging.getLogger("transformers.tokenization_utils_tokenizers").addFilter(
    lambda record: "fix_mistral_regex" not in record.getMessage()
)


def fix_mistral_regex(tokenizer: Any, config: Mapping[str, Any]) -> None:
    """`config` is the content of config.json. What transformers 5 saved is taken to be as it was trained."""
    is_old = str(config.get("transformers_version") or "4.").startswith("4.")
    is_tekken = tokenizer.is_fast and tokenizer.bos_token == "<s>" and len(tokenizer) > _LEAST_VOCABULARY
    if not (config.get("model_type") in _MODEL_TYPES and is_old and is_tekken):
        return
    steps = tokenizer.backend_tokenizer.pre_tokenizer
    if not isinstance(steps, pre_tokenizers.Sequence):
        return
    first = json.loads(steps.__getstate__())["pretokenizers"][0]
    if _IN_THE_WRONG_PATTERN in first.get("pattern", {}).get("Regex", ""):
        steps[0] = pre_tokenizers.Split(Regex(_TEKKEN_PATTERN), behavior="isolated")
        # So that transformers does not warn of an export, whose tokenizer.json is right.
        tokenizer.init_kwargs["fix_mistral_regex"] = True
