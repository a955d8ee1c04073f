"""Settings that a row has, and that must agree with the job's. `batch_file.py` has those that need not.

A column named temperature may only record how a data set was made, so it never overrides a key.
"""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from stagerun.common.errors import JobError
from stagerun.data.read import cells
from stagerun.data.read.rows import Row
from stagerun.spec.job import Job

READ = {"messages", "prompt", "input", "instructions", "system"}
READ |= {"tools", "functions", "chat_template_kwargs"}
READ |= {"continue_final_message", "add_generation_prompt", "enable_thinking", "reasoning_effort"}
# They route, bill or transport a request, and leave its answer as it is.
HARMLESS = {"model", "user", "metadata", "store", "stream", "stream_options", "service_tier", "priority"}
HARMLESS |= {"safety_identifier", "prompt_cache_key", "prompt_cache_retention", "cache_salt", "request_id"}
HARMLESS |= {"encoding_format", "prediction", "prompt_cache_options"}
LIMITS = ("max_tokens", "max_completion_tokens", "max_output_tokens")
_KEYS = dict.fromkeys(LIMITS, "max_new_tokens")
_KEYS |= {"stop_sequences": "stop", "n": "samples", "response_format": "schema", "logprobs": "token_logprobs"}
_KEYS |= {name: name for name in ("temperature", "top_k", "top_p", "min_p", "repetition_penalty", "seed")}
_KEYS |= {"stop": "stop"}
_ONLY_IF_SAMPLING = ("top_k", "top_p", "min_p", "seed")
# Settings of generation that have no key, each with the value at which it does nothing.
OFF: dict[str, Any] = {"frequency_penalty": 0, "presence_penalty": 0, "logit_bias": {}, "top_logprobs": 0}
OFF |= {"echo": False, "best_of": 1, "min_tokens": 0, "ignore_eos": False, "use_beam_search": False}
OFF |= {"tool_choice": "auto", "function_call": "auto", "parallel_tool_calls": True, "modalities": ["text"]}
OFF |= {"skip_special_tokens": True, "stop_token_ids": []}
# Data sets have such columns too, so they count only beside a model's name or another setting.
_AMBIGUOUS = {"n", "seed", "echo", "logprobs", "modalities", "function_call"}


def generation_settings(job: Job, defaults: Mapping[str, Any]) -> dict[str, Any]:
    """`defaults` are what the sampling keys mean when they are unset, unless the model's own are taken."""
    keys = job.infer
    found = {key: getattr(keys, key) for key in _KEYS.values()}
    if not keys.generation_config:
        found |= {key: usual for key, usual in defaults.items() if found[key] is None}
    return found | {"seed": job.train.seed if keys.seed is None else keys.seed}


def body_of(row: Row) -> dict[str, Any]:
    body = cells.parsed(cells.optional(row, "body"))
    return body if isinstance(body, dict) else {}


def settings_beside(row: Row, column: str) -> dict[str, Any]:
    """Those of a request that has no body: a flat one, or Anthropic's, whose column is params.messages."""
    beside = cells.by_name(cells.with_neighbours(row, column))
    found = {
        name: value if name == "stop" and not str(value).startswith("[") else cells.parsed(value)
        for name, value in beside.items()
        if (name in _KEYS or name in OFF or (name == "thinking" and isinstance(value, dict)))
        and not cells.is_empty(value)
    }
    return found if "model" in beside or found.keys() - _AMBIGUOUS else {}


def has_token_limit(row: Row, column: str) -> bool:
    """A chat with max_tokens or the like is a request, so the assistant's last message is a prefill."""
    return not settings_beside(row, column).keys().isdisjoint(LIMITS)


def check_settings(
    row: Row, request: Mapping[str, Any], settings: Mapping[str, Any], ignored: Sequence[str]
) -> None:
    generates = "max_new_tokens" in settings
    for name, value in request.items():
        if value is None or name in READ or name in HARMLESS or name in ignored:
            continue
        if not generates and (name in _KEYS or name in OFF):
            continue
        key, asked = _KEYS.get(name, name), _as_key(name, value)
        if asked is None or (name in OFF and value == OFF[name]):
            continue
        if name in _ONLY_IF_SAMPLING and settings["temperature"] == 0:
            continue
        ignoring = f"data.ignore={','.join([*ignored, name])}"
        if key not in settings:
            advice = f"which stagerun has no setting for. To pass over it, set {ignoring}."
        elif asked == _as_key(key, settings[key]):
            continue
        else:
            typed = f"'{json.dumps(asked)}'" if isinstance(asked, list | dict) else json.dumps(asked)
            advice = (
                f"and the job's keys hold for all rows. To give every request that value, set "
                f"infer.{key}={typed:.200} {ignoring}. If they all have it, the first key is enough."
            )
        raise JobError(f"{row.place}: the request has {name}={json.dumps(value, default=str):.80}, {advice}")


def _as_key(name: str, value: Any) -> Any:
    """In a form in which a request's value and a key's can be compared. None asks for nothing."""
    if name in ("stop", "stop_sequences"):
        return sorted(map(str, value if isinstance(value, list) else [value])) if value else None
    if name == "top_k" and value == -1:
        return 0
    if name == "logprobs":
        return None if value is False else value == 0 or value
    if name == "schema":
        return cells.parsed(value)
    if name == "response_format" and isinstance(value, dict):
        if isinstance(named := value.get("json_schema"), dict):
            return named.get("schema", named)
        return {"text": None, "json_object": {"type": "object"}}.get(str(value.get("type")), value)
    return value
