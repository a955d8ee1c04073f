"""A job's sampling settings, from its keys and the model's generation_config.json.

Each field of that file is followed, or is known to be harmless, or is refused.
"""

import math
from collections.abc import Collection, Iterable
from typing import Annotated, Any

from pydantic import (
    BeforeValidator,
    Field,
    FiniteFloat,
    NonNegativeInt,
    PositiveInt,
    TypeAdapter,
    ValidationError,
)

from stagerun.common.errors import JobError
from stagerun.spec.job import Infer, Job, Kind
from stagerun.spec.key_rules import split_list
from stagerun.spec.sampling import GREEDY, MAX_NEW_TOKENS, RARE_FILTERS, Sampling

_Listed = BeforeValidator(lambda it: [it] if isinstance(it, int | str) else it)
_Tokens = Annotated[list[NonNegativeInt], _Listed]
_Sequence = Annotated[list[NonNegativeInt], Field(min_length=1)]
_Share = Annotated[float, Field(ge=0, le=1)]

_RULES: dict[str, Any] = {
    "suppress_tokens": _Tokens,
    "begin_suppress_tokens": _Tokens,
    "bad_words_ids": list[_Sequence],
    "sequence_bias": list[tuple[_Sequence, Annotated[float, Field(lt=math.inf)]]],
    "no_repeat_ngram_size": NonNegativeInt,
    "min_new_tokens": NonNegativeInt,
    "min_length": NonNegativeInt,
    "forced_bos_token_id": NonNegativeInt,
    "forced_eos_token_id": _Tokens,
    "stop_strings": Annotated[list[Annotated[str, Field(min_length=1)]], _Listed],
}
"""Which tokens a model may give, and where it stops. They always hold."""

_DEFAULTS: dict[str, Any] = {
    "do_sample": bool,
    "temperature": Annotated[FiniteFloat, Field(ge=0)],
    # vLLM writes -1 for off.
    "top_k": Annotated[int, Field(ge=-1)],
    "top_p": Annotated[float, Field(gt=0, le=1)],
    "min_p": _Share,
    "top_h": Annotated[float, Field(gt=0, le=1)],
    "typical_p": Annotated[float, Field(gt=0, le=1)],
    "epsilon_cutoff": Annotated[float, Field(ge=0, lt=1)],
    "eta_cutoff": Annotated[float, Field(ge=0, lt=1)],
    "repetition_penalty": Annotated[FiniteFloat, Field(gt=0)],
    "max_new_tokens": PositiveInt,
    "max_length": PositiveInt,
}
"""How its makers would decode. They hold with infer.generation_config=true."""

# More of that kind, which stagerun does not implement.
_OTHER_DEFAULTS = {
    *("num_beams", "num_beam_groups", "num_return_sequences", "penalty_alpha", "dola_layers", "max_time"),
    *("guidance_scale", "encoder_repetition_penalty", "presence_penalty", "frequency_penalty"),
}
_HARMLESS = {
    # These only name a token. The end tokens are read with the model.
    *("bos_token_id", "eos_token_id", "pad_token_id", "unk_token_id", "mask_token_id"),
    *("decoder_start_token_id", "sep_token_id", "user_token_id", "assistant_token_id"),
    # Only beam search reads these.
    *("early_stopping", "length_penalty", "diversity_penalty", "low_memory"),
    # How the same tokens are computed.
    *("use_cache", "cache_implementation", "cache_config", "max_cache_len", "prefill_chunk_size"),
    *("compile_config", "disable_compile", "continuous_batching_config", "attn_implementation"),
    *("renormalize_logits", "trust_remote_code"),
    # Speculative decoding gives the same tokens too.
    *("use_mtp", "speculation_type", "prompt_lookup_num_tokens", "max_matching_ngram_size"),
    *("num_assistant_tokens", "num_assistant_tokens_schedule", "assistant_confidence_threshold"),
    *("assistant_early_exit", "assistant_lookbehind", "target_lookbehind"),
    # What else `generate` returns.
    *("output_attentions", "output_hidden_states", "output_scores", "output_logits"),
    *("return_dict_in_generate", "return_legacy_cache", "output_router_logits"),
    # A row whose logits are not finite gets an error.
    "remove_invalid_values",
    # Only the chat method in the first Qwen's own code reads these.
    *("chat_format", "max_window_size"),
    # Notes of the tool that wrote the file.
    *("transformers_version", "unsloth_version", "_from_model_config", "_original_object_hash"),
    *("_commit_hash", "_from_pipeline", "_from_auto", "_name_or_path"),
}
# The values at which a field does nothing, besides null and an empty list or object.
_OFF = {
    **dict.fromkeys(("num_beams", "num_beam_groups", "num_return_sequences", "guidance_scale"), 1),
    **dict.fromkeys(("encoder_repetition_penalty", "repetition_penalty", "typical_p"), 1),
    **dict.fromkeys(("penalty_alpha", "presence_penalty", "frequency_penalty"), 0),
    **dict.fromkeys(("encoder_no_repeat_ngram_size", "epsilon_cutoff", "eta_cutoff"), 0),
    **dict.fromkeys(("token_healing", "is_assistant", "do_sample"), False),
    # Older releases of transformers wrote their default into every file.
    "max_length": 20,
}
# What transformers samples with, where a generation_config.json does not say.
_TRANSFORMERS_DEFAULTS = {"temperature": 1.0, "top_k": 50}


def sampling_of(job: Job, kind: Kind, published: Any) -> Sampling:
    """The settings in which the model has a say, which a run records. `published` is its config, or None.

    Refuses a generation config that the job cannot follow, unless the job generates nothing.
    """
    if not job.samples_completions(kind):
        return Sampling()
    task = job.task(kind)
    sampling = sampling_from(job.infer, published, task.default_temperature)
    task.check_sampling(sampling)
    return sampling


def sampling_from(keys: Infer, published: Any, default_temperature: float = 0.0) -> Sampling:
    ignored = split_list(keys.generation_config_ignore)
    fields = _followed_fields(stated_fields(published, ignored), keys.generation_config, ignored)
    values: dict[str, Any] = _rules(fields, keys) | _length_limit(fields, keys)
    values["temperature"] = default_temperature
    values |= {name: fields[name] for name in (*GREEDY, *RARE_FILTERS) if name in fields}
    if fields.get("do_sample"):
        values |= {name: it for name, it in _TRANSFORMERS_DEFAULTS.items() if name not in fields}
    elif "temperature" in fields:
        values["temperature"] = 0.0
    values |= {name: it for name in GREEDY if (it := getattr(keys, name)) is not None}
    values["top_k"] = max(0, values.get("top_k", 0))
    return Sampling(**{name: it for name, it in values.items() if it != []})


def described(sampling: Sampling, keys: Infer, published: Any) -> list[str]:
    """For the log: what a job takes from the generation config, and what it leaves."""
    shown = GREEDY if keys.generation_config else {}
    taken = {
        name: value
        for name, value in sampling._asdict().items()
        if name in shown or (name not in GREEDY and value != Sampling._field_defaults[name])
    }
    lines = [f"With generation_config.json, the sampling is: {_listed(taken)}."] if taken else []
    left = _unused_defaults(stated_fields(published, split_list(keys.generation_config_ignore)))
    if left and not keys.generation_config:
        lines.append(f"The model recommends {_listed(left)}. That holds with infer.generation_config=true.")
    return lines


def _listed(fields: dict[str, Any]) -> str:
    shown = {name: f"{it:g}" if isinstance(it, float) else repr(it) for name, it in fields.items()}
    return ", ".join(f"{name} {it if len(it) <= 40 else it[:40] + '...'}" for name, it in shown.items())


def _rules(fields: dict[str, Any], keys: Infer) -> dict[str, Any]:
    rules = {name: it for name, it in fields.items() if name in _RULES}
    if "min_new_tokens" in rules:
        rules.pop("min_length", None)
    if keys.schema:
        # A completion that follows a schema ends where that is complete.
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


def stated_fields(config: Any, ignored: Collection[str]) -> dict[str, Any]:
    """Those of a GenerationConfig, or of None, that would change a completion."""
    if "eos_token_id" in ignored:
        raise JobError(
            "infer.generation_config_ignore cannot take eos_token_id: an end token ends a completion."
        )
    fields = vars(config) if config else {}
    if "*" in ignored:
        fields = {name: it for name, it in fields.items() if name == "do_sample" or name in GREEDY}
    return {
        name: value
        for name, value in fields.items()
        if value not in (None, [], {}, _OFF.get(name)) and name not in _HARMLESS and name not in ignored
    }


def _unused_defaults(stated: dict[str, Any]) -> dict[str, Any]:
    """What a job passes over without infer.generation_config."""
    return {name: it for name, it in stated.items() if name in _DEFAULTS or name in _OTHER_DEFAULTS}


def _followed_fields(stated: dict[str, Any], takes_defaults: bool, ignored: Iterable[str]) -> dict[str, Any]:
    """Checked, and as plain values. A field that stagerun cannot follow is refused."""
    unused = {} if takes_defaults else _unused_defaults(stated)
    wanted, types = {name: it for name, it in stated.items() if name not in unused}, _RULES | _DEFAULTS
    if unknown := [name for name in wanted if name not in types]:
        values = ", ".join(f"{name}={wanted[name]!r:.60}" for name in unknown)
        raise _refusal(f"{values}, which stagerun does not implement", [*ignored, *unknown])
    for name, value in wanted.items():
        try:
            wanted[name] = TypeAdapter(types[name]).validate_python(value)
        except ValidationError as error:
            why = error.errors()[0]["msg"]
            raise _refusal(f"{name}={value!r:.60}, which is malformed: {why}", [*ignored, name]) from None
    return wanted


def _refusal(what: str, names: list[str]) -> JobError:
    return JobError(
        f"The model's generation_config.json has {what}. To generate without that, set "
        f"infer.generation_config_ignore={','.join(names)}."
    )
