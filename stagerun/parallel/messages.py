"""Turns the values that ranks send each other into bytes, and back. Unlike a pickle, a message calls nothing.

A message is JSON, and then the raw bytes of its arrays. All but JSON's own scalars is a list that starts with
its kind. A message can name only stagerun's records, enums and errors, and those of torch's checkpoints.
"""

import dataclasses
import datetime
import enum
import functools
import importlib
import json
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import torch
from pydantic import BaseModel
from pydantic_core import PydanticSerializationError, to_jsonable_python

from stagerun.common.errors import JobError

_TRUSTED_MODULES = ("stagerun.", "torch.distributed.checkpoint.")
_SCALARS = {type(None), bool, int, float, str}
_COLLECTIONS = {it.__name__: it for it in (list, torch.Size, tuple, set, frozenset)}
_TIMES: dict[str, Any] = {it.__name__: it for it in (datetime.datetime, datetime.date, datetime.time)}
_TORCH_CONSTANTS = (torch.dtype, torch.layout, torch.memory_format)
_LENGTH_BYTES = 8
# From this length, a list of floats such as an embedding is faster as raw bytes than as text.
_MANY_FLOATS = 16


def encode(value: Any) -> bytearray:
    arrays = bytearray()
    text = json.dumps(_flatten(value, arrays), separators=(",", ":"), check_circular=False).encode()
    arrays[:0] = len(text).to_bytes(_LENGTH_BYTES) + text
    return arrays


def decode(message: Any) -> Any:
    """`message` is any buffer of bytes."""
    view = memoryview(message)
    end = _LENGTH_BYTES + int.from_bytes(view[:_LENGTH_BYTES])
    return _rebuild(json.loads(bytes(view[_LENGTH_BYTES:end])), view[end:])


def _flatten(value: Any, arrays: bytearray) -> Any:
    cls = type(value)
    if cls in _SCALARS:
        return value
    if cls.__module__.startswith(_TRUSTED_MODULES) and (state := _state_of(value, cls)) is not None:
        return ["record", cls.__module__, cls.__qualname__, _flatten(state, arrays)]
    if isinstance(value, dict):
        return ["dict", *[_flatten(it, arrays) for pair in value.items() for it in pair]]
    for kind, collection in _COLLECTIONS.items():
        if isinstance(value, collection):
            types = set(map(type, value))
            if kind == "list" and types == {float} and len(value) >= _MANY_FLOATS:
                return ["floats", _flatten(np.array(value), arrays)]
            if types <= _SCALARS:
                return [kind, *value]
            return [kind, *[_flatten(it, arrays) for it in value]]
    if isinstance(value, _TORCH_CONSTANTS):
        return ["torch", str(value).removeprefix("torch.")]
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind not in "OV":
        kind = "array" if isinstance(value, np.ndarray) else "number"
        return [kind, value.dtype.str, value.shape, _flatten(np.asarray(value).tobytes(), arrays)]
    if isinstance(value, torch.Tensor):
        octets = value.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy()
        return ["tensor", _flatten(value.dtype, arrays), value.shape, _flatten(octets, arrays)]
    if isinstance(value, bytes | bytearray):
        arrays += value
        return ["bytes", len(arrays) - len(value), len(arrays)]
    if isinstance(value, range):
        return ["range", value.start, value.stop, value.step]
    if isinstance(value, PurePath):
        return ["path", str(value)]
    if cls in _TIMES.values():
        return [cls.__name__, value.isoformat()]
    if isinstance(value, datetime.timedelta):
        return ["timedelta", value.days, value.seconds, value.microseconds]
    if isinstance(value, OSError) and value.errno:
        return ["os error", value.errno, value.strerror, value.filename and str(value.filename)]
    if isinstance(value, Exception):
        return ["error", f"{cls.__name__}: {value}"]
    try:
        # A task's state may hold the user's own classes. They go as a checkpoint would store them.
        return _flatten(to_jsonable_python(value, inf_nan_mode="constants"), arrays)
    except PydanticSerializationError:
        raise JobError(
            f"A {cls.__qualname__} cannot be sent to another rank. Use numbers, text, lists and dicts."
        ) from None


def _state_of(value: Any, cls: Any) -> Any:
    """The fields of a dataclass, tuple, pydantic model, enum or error. None for any other value."""
    if _is_dataclass(cls):
        return [getattr(value, name) for name in _field_names(cls)]
    if isinstance(value, tuple):
        return list(value)
    if isinstance(value, BaseModel):
        return value.__getstate__()
    if isinstance(value, enum.Enum):
        return value.name
    return [list(value.args), vars(value)] if isinstance(value, Exception) else None


def _rebuild(node: Any, arrays: memoryview) -> Any:
    if type(node) is not list:
        return node
    kind, *parts = node
    if kind in ("array", "number", "tensor"):
        return _array(kind, _rebuild(parts[0], arrays), parts[1], _rebuild(parts[2], arrays))
    parts = [_rebuild(it, arrays) if type(it) is list else it for it in parts]
    match kind:
        case "record":
            return _record(_trusted_class(parts[0], parts[1]), parts[2])
        case "dict":
            return dict(zip(parts[::2], parts[1::2], strict=True))
        case _ if kind in _COLLECTIONS:
            return _COLLECTIONS[kind](parts)
        case "torch" if isinstance(constant := vars(torch).get(parts[0]), _TORCH_CONSTANTS):
            return constant
        case "floats":
            return parts[0].tolist()
        case "bytes":
            return bytes(arrays[parts[0] : parts[1]])
        case "range":
            return range(*parts)
        case "path":
            return Path(parts[0])
        case _ if kind in _TIMES:
            return _TIMES[kind].fromisoformat(parts[0])
        case "timedelta":
            return datetime.timedelta(*parts)
        case "os error":
            return OSError(*parts)
        case "error":
            return RuntimeError(parts[0])
    raise _foreign(kind)


def _array(kind: str, dtype: Any, shape: list[int], data: Any) -> Any:
    if kind == "tensor":
        tensor = torch.empty(shape, dtype=dtype)
        tensor.view(-1).view(torch.uint8).copy_(torch.from_numpy(data))
        return tensor
    # frombuffer refuses a dtype that holds objects.
    array = np.frombuffer(data, dtype).reshape(shape).copy()
    return array if kind == "array" else array[()]


def _record(cls: Any, state: Any) -> Any:
    """No constructor runs, so a message cannot make a record do anything."""
    if _is_dataclass(cls):
        record = object.__new__(cls)
        for name, value in zip(_field_names(cls), state, strict=True):
            object.__setattr__(record, name, value)
        return record
    if issubclass(cls, tuple):
        return tuple.__new__(cls, state)
    if issubclass(cls, BaseModel):
        model = object.__new__(cls)
        model.__setstate__(state)
        return model
    if issubclass(cls, enum.Enum):
        return cls[state]
    if issubclass(cls, Exception):
        error = cls.__new__(cls)
        error.args = tuple(state[0])
        vars(error).update(state[1])
        return error
    raise _foreign(cls.__qualname__)


@functools.cache
def _trusted_class(module: str, name: str) -> type:
    if not module.startswith(_TRUSTED_MODULES) or "__main__" in module:
        raise _foreign(f"{module}.{name}")
    found: Any = importlib.import_module(module)
    for part in name.split("."):
        found = vars(found).get(part)
        # A module also holds all that it has imported.
        if not isinstance(found, type) or found.__module__ != module:
            raise _foreign(f"{module}.{name}")
    return found


@functools.cache
def _is_dataclass(cls: Any) -> bool:
    return dataclasses.is_dataclass(cls)


@functools.cache
def _field_names(cls: Any) -> list[str]:
    return [field.name for field in dataclasses.fields(cls)]


def _foreign(what: object) -> JobError:
    return JobError(
        f"A message from another rank holds {what!r}, which stagerun never sends. "
        "Check that all nodes run one release, and that no one else can reach their ports."
    )
