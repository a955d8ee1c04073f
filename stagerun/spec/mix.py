"""Reads the keys data.mix.NAME.KEY into one mapping, with a set under each name."""

import re
from collections.abc import Callable, Iterable
from typing import Annotated, Any

from pydantic import Field, TypeAdapter, ValidationError

from stagerun.common.errors import JobError, suggestion
from stagerun.spec.key_rules import Kind
from stagerun.spec.keys.data import SET_KEYS, Data

KEY = "data.mix"
_EXAMPLE = "Write each set's keys under its name, such as data.mix.math.path=FILE data.mix.math.weight=3."
_WEIGHT: TypeAdapter[float] = TypeAdapter(Annotated[float, Field(gt=0, allow_inf_nan=False)])


def is_its_key(key: str) -> bool:
    return key == KEY or key.startswith(f"{KEY}.")


def listed_as(key: str) -> str:
    """A set's key has the type of the data.* key of its name."""
    return f"data.{key.rpartition('.')[2]}" if key.startswith(f"{KEY}.") else key


def joined(settings: Iterable[tuple[str, Any, str]]) -> dict[str, dict[str, Any]] | None:
    """Each setting is a key, its value, and where it stands. An empty value removes what the key names."""
    sets: dict[str, dict[str, Any]] = {}
    for key, value, origin in settings:
        name, _, leaf = key.removeprefix(KEY).removeprefix(".").partition(".")
        if value is not None and not leaf:
            raise JobError(f"{origin}{key} takes no value or list. {_EXAMPLE}")
        if not name:
            sets.clear()
        elif not leaf:
            sets.pop(name, None)
        elif not re.fullmatch(r"[\w-]+", name):
            raise JobError(f"{origin}{key}: a set's name takes only letters, digits, _ and -.")
        elif leaf not in SET_KEYS:
            hint = suggestion(leaf, SET_KEYS) or f" A set has {', '.join(SET_KEYS)}."
            raise JobError(f"{origin}Unknown key {key!r}.{hint}")
        elif value is None:
            sets.get(name, {}).pop(leaf, None)
        else:
            sets.setdefault(name, {})[leaf] = _typed(leaf, value, f"{origin}{key}")
    return sets or None


def resolved(data: Data, kind: Kind, with_paths: Callable[[Data], Data]) -> Data:
    """Inference has no mix, so that one job file can serve both kinds."""
    if not data.mix or kind == "infer":
        return with_paths(data.model_copy(update={"mix": None}))
    _check(data)
    sets = {}
    for name, keys in data.sets().items():
        own = with_paths(keys)
        paths = {"path": own.path} | ({"eval_path": own.eval_path} if own.eval_path else {})
        sets[name] = data.mix[name] | paths
    return with_paths(data).model_copy(update={"mix": sets})


def _typed(leaf: str, value: Any, key: str) -> Any:
    if leaf == "eval_fraction" and re.fullmatch(r"0(\.0*)?", str(value)):
        # The set holds no rows out, whatever data.eval_fraction is.
        return None
    try:
        if leaf == "weight":
            return _WEIGHT.validate_python(value)
        return getattr(Data.model_validate({leaf: value}), leaf)
    except ValidationError as error:
        hint = " To leave a set out, write data.mix.NAME= with no value." if leaf == "weight" else ""
        raise JobError(f"{key} cannot be {value!r:.200}. {error.errors()[0]['msg']}.{hint}") from None


def _check(data: Data) -> None:
    assert data.mix
    for key in ("path", "revision", "config", "split", *(() if data.eval_path else ("eval_split",))):
        if getattr(data, key):
            raise JobError(f"data.{key} is set beside data.mix. Give it to a set, as data.mix.NAME.{key}.")
    weighted = [name for name, keys in data.mix.items() if "weight" in keys]
    for name, keys in data.mix.items():
        if not keys.get("path"):
            raise JobError(f"The set {name!r} has no rows. Set data.mix.{name}.path, or check its name.")
        if "weight" not in keys and (weighted or data.streaming):
            why = f"{weighted[0]!r} has one" if weighted else "a stream's length is unknown"
            raise JobError(f"The set {name!r} needs a weight, since {why}. Set data.mix.{name}.weight.")
