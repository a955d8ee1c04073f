"""How a job draws its tokens, from its keys and the model's generation config."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from stagerun.common.errors import JobError
from stagerun.spec.generation_config import RULES, followed_fields, stated_fields, unused_defaults
from stagerun.spec.job import Infer, Job, Kind
from stagerun.spec.key_rules import split_list
from stagerun.tasks.generate import GREEDY, MAX_NEW_TOKENS
from stagerun.tasks.rl.grpo import NEEDS_A_TEMPERATURE

# What transformers samples with, where a generation_config.json does not say.
_TRANSFORMERS_DEFAULTS = {"temperature": 1.0, "top_k": 50}
_RARE_FILTERS = ("top_h", "typical_p", "epsilon_cutoff", "eta_cutoff")


class Sampling(NamedTuple):
    """As it stands, it is greedy. The fields are transformers', and their values survive JSON."""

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
    """The model's own, beside infer.stop."""
    max_new_tokens: int = 0
    """The model's own, where it is below infer.max_new_tokens."""
    max_length: int = 0

    @classmethod
    def of(cls, keys: Infer, published: Any, temperature: float = 0.0) -> "Sampling":
        """`published` is the model's generation config, or None. `temperature` is the job's default."""
        ignored = split_list(keys.generation_config_ignore)
        fields = followed_fields(stated_fields(published, ignored), keys.generation_config, ignored)
        values: dict[str, Any] = _rules(fields, keys) | _length_limit(fields, keys)
        values["temperature"] = temperature
        values |= {name: fields[name] for name in (*GREEDY, *_RARE_FILTERS) if name in fields}
        if fields.get("do_sample"):
            values |= {name: it for name, it in _TRANSFORMERS_DEFAULTS.items() if name not in fields}
        elif "temperature" in fields:
            values["temperature"] = 0.0
        values |= {name: it for name in GREEDY if (it := getattr(keys, name)) is not None}
        values["top_k"] = max(0, values.get("top_k", 0))
        return cls(**{name: it for name, it in values.items() if it != []})

    @property
    def has_rare_filters(self) -> bool:
        return any(getattr(self, name) != self._field_defaults[name] for name in _RARE_FILTERS)

    def longest_reply(self, max_new_tokens: int, prompt_length: int) -> int:
        """`max_new_tokens` is the job's."""
        most = self.max_new_tokens or max_new_tokens
        return max(1, min(most, self.max_length - prompt_length)) if self.max_length else most


def sampling_of(job: Job, kind: Kind, published: Any) -> Sampling:
    """Refuses a generation config that the job cannot follow, unless it generates nothing."""
    if not job.draws_replies(kind):
        return Sampling()
    if not job.reinforces(kind):
        return Sampling.of(job.infer, published)
    sampling = Sampling.of(job.infer, published, temperature=1.0)
    if not sampling.temperature:
        raise JobError(f"The model's generation_config.json is greedy. {NEEDS_A_TEMPERATURE}")
    return sampling


def described(sampling: Sampling, keys: Infer, published: Any) -> list[str]:
    """For the log: what a job takes from the generation config, and what it leaves."""
    shown = GREEDY if keys.generation_config else {}
    taken = {
        name: value
        for name, value in sampling._asdict().items()
        if name in shown or (name not in GREEDY and value != Sampling._field_defaults[name])
    }
    lines = [f"With generation_config.json, the sampling is: {_listed(taken)}."] if taken else []
    left = unused_defaults(stated_fields(published, split_list(keys.generation_config_ignore)))
    if left and not keys.generation_config:
        lines.append(f"The model recommends {_listed(left)}. That holds with infer.generation_config=true.")
    return lines


def _listed(fields: dict[str, Any]) -> str:
    shown = {name: f"{it:g}" if isinstance(it, float) else repr(it) for name, it in fields.items()}
    return ", ".join(f"{name} {it if len(it) <= 40 else it[:40] + '...'}" for name, it in shown.items())


def _rules(fields: dict[str, Any], keys: Infer) -> dict[str, Any]:
    rules = {name: it for name, it in fields.items() if name in RULES}
    if "min_new_tokens" in rules:
        rules.pop("min_length", None)
    if keys.schema:
        # A reply that follows a schema ends where that is complete.
        rules.pop("stop_strings", None)
    # JSON has no infinity, so such a bias becomes the ban that it is.
    biases = {tuple(tokens): bias for tokens, bias in rules.get("sequence_bias", ())}
    rules["sequence_bias"] = [[list(tokens), it] for tokens, it in biases.items() if it > -math.inf]
    for tokens in (list(tokens) for tokens, it in biases.items() if it == -math.inf):
        name, entry = ("bad_words_ids", tokens) if tokens[1:] else ("suppress_tokens", tokens[0])
        rules[name] = [*rules.get(name, ()), entry]
    return rules


def _length_limit(fields: dict[str, Any], keys: Infer) -> dict[str, int]:
    """The model's limit can lower the key's default, by which the job has planned its memory."""
    if keys.max_new_tokens != MAX_NEW_TOKENS:
        return {}
    if most := fields.get("max_new_tokens"):
        return {"max_new_tokens": most} if most < MAX_NEW_TOKENS else {}
    return {"max_length": fields.get("max_length", 0)}
