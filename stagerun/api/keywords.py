"""Turns Python keywords into a job's key=value words, and the objects that must travel with them."""

import functools
import json
import os
from collections.abc import Iterator, Mapping
from typing import Any

from stagerun.common.errors import JobError
from stagerun.spec.job import INPUT_KEYS
from stagerun.spec.mix import listed_as
from stagerun.storage.places import Place
from stagerun.user_code.payload import PREFIX

_TAKE_CODE = ("code.", "packing.", "report.tracker", "train.eval_metric", "rl.environment")
_TAKE_REWARDS = ("rl.rewards", "infer.rewards", "rl.tools")
_TAKE_JSON = ("infer.schema", "rl.response_template")
_FLAGS = {"model": "model.name", "data": "data.path", "task": "code.task"}
_CODE_FOR_NAMES = {"model.name": "code.model", "data.path": "code.data"}
# The keys that name files: those that this process reads, and those that the workers read.
_READ_HERE = ("data.chat_template", *_TAKE_JSON)
_PATHS = (*_READ_HERE, "model.name", "data.path", "data.eval_path", *INPUT_KEYS)


def flattened(keywords: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in keywords.items():
        if isinstance(value, Mapping) and prefix + name not in _TAKE_JSON:
            yield from flattened(value, f"{prefix}{name}.")
        else:
            yield _FLAGS.get(prefix + name, prefix + name), value


def path_as_text(value: Any) -> Any:
    if isinstance(value, Place):
        return str(value)
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def as_words(
    keys: Mapping[str, Any], files: Mapping[str, str], sent: Mapping[str, str] | None = None
) -> tuple[list[str], dict[str, Any]]:
    """`files` gives the real path of each of the workspace's files, and `sent` where the workers find it."""
    words, objects = [], dict[str, Any]()
    for key, value in keys.items():
        value = path_as_text(value)
        if key in _TAKE_REWARDS and value is not None:
            value = _reward_paths(key, value, objects)
        if value is not None and not isinstance(value, str):
            key = _CODE_FOR_NAMES.get(key, key)
            if key.startswith(_TAKE_CODE):
                objects[key] = _as_code(key, value)
                value = PREFIX + key
        is_schema = key in _TAKE_JSON and isinstance(value, Mapping | list | tuple)
        if is_schema or key.startswith("data.chat_template_kwargs."):
            value = json.dumps(value)
        elif isinstance(value, list | tuple):
            value = json.dumps(value) if key == "infer.stop" else ",".join(map(str, value))
        elif isinstance(value, str) and key == "infer.stop":
            value = json.dumps([value])
        elif isinstance(value, str) and listed_as(key) in _PATHS:
            value = (sent if sent and key not in _READ_HERE else files).get(value, value)
        words.append(f"{key}={'' if value is None else value}")
    return words, objects


def _reward_paths(key: str, given: Any, objects: dict[str, Any]) -> str:
    """Names and functions may be mixed. The functions are added to `objects`."""
    paths = []
    for number, reward in enumerate(given if isinstance(given, list | tuple) else [given]):
        if not isinstance(reward := path_as_text(reward), str):
            if not callable(reward):
                raise JobError(f"{key} takes functions and their names, and not {reward!r:.80}.")
            objects[f"{key}.{number}"] = reward
            reward = f"{PREFIX}{key}.{number}"
        paths.append(reward)
    return ",".join(paths)


def _as_code(key: str, value: Any) -> Any:
    if key == "code.model" and hasattr(value, "state_dict") and not isinstance(value, type):
        raise JobError("A model in memory cannot be sent. Save it with save_pretrained, and give its folder.")
    if key == "code.data" and not callable(value):
        if hasattr(value, "iloc"):
            # An empty cell would otherwise be trained on as the text "nan".
            value = value.astype(object).where(value.notna(), None).to_dict("records")
        return functools.partial(_given_rows, list(value))
    return value


def _given_rows(rows: list[Any], split: str) -> list[Any] | None:
    return None if split == "eval" else rows
