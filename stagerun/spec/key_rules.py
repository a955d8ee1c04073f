"""What every key is declared with: its type, its default, its meaning, and whether a resume may change it."""

import contextlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict
from pydantic.fields import FieldInfo

Kind = Literal["train", "infer"]
Change = Literal["free", "same content", "notice", "repacks", "fixed"]


@dataclass(frozen=True)
class OnResume:
    """What happens when a run of each kind is started again with another value."""

    train: Change
    infer: Change


FREE = OnResume("free", "free")
SAME_CONTENT = OnResume("same content", "same content")
"""The model's or the data's digest decides, so a file may move, or a column get another name."""
NOTICE = OnResume("notice", "notice")
REPACKS = OnResume("repacks", "repacks")
"""A notice that the packs will differ from an unbroken run's."""
FIXED = OnResume("fixed", "fixed")
FIXED_IN_TRAINING = OnResume("fixed", "free")
FIXED_IN_INFERENCE = OnResume("free", "fixed")

COMMA_LIST = "comma list"
"""Marks a key that holds values with commas between them. In YAML it may be a list."""
NAMES_INPUTS = "names inputs"
"""Marks a task's key that names models or folders for the workers to read."""


class Section(BaseModel):
    """Keys are declared like `lr: Annotated[float, NOTICE] = 2e-5`, with their meaning as a docstring."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True)

    @classmethod
    def __pydantic_init_subclass__(cls, **kwargs: Any) -> None:
        for name, field in cls.model_fields.items():
            if not isinstance(field.default, Section) and len(resume_rules(field)) != 1:
                raise TypeError(f"{cls.__name__}.{name} needs one resume rule, as in Annotated[int, FIXED].")

    def with_keys(self, keys: Mapping[str, Any]) -> Self:
        """A copy with other values, which are not validated. Keys are dotted, such as "model.lora.rank"."""
        copy = self
        for key, value in keys.items():
            name, _, inner = key.partition(".")
            value = getattr(copy, name).with_keys({inner: value}) if inner else value
            copy = copy.model_copy(update={name: value})
        return copy


def resume_rules(field: FieldInfo) -> list[OnResume]:
    return [rule for rule in field.metadata if isinstance(rule, OnResume)]


def join_list(items: list[str]) -> str:
    """JSON, where commas alone would not give the same items back."""
    joined = ",".join(items)
    return joined if split_list(joined) == items else json.dumps(items, ensure_ascii=False)


def split_list(value: str | None) -> list[str]:
    if value and value.startswith('["'):
        with contextlib.suppress(ValueError, RecursionError):
            return list(map(str, json.loads(value)))
    return [item.strip() for item in (value or "").split(",") if item.strip()]
