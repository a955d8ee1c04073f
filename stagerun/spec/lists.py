"""The types of keys that take one value or several, with commas between them."""

import math
from typing import Annotated, Any

from pydantic import BeforeValidator
from pydantic_core import PydanticCustomError

from stagerun.spec.key_rules import split_list

OFFLOADABLE = ("activations", "optimizer", "weights")


def numbers(value: float | str | None) -> list[float]:
    if isinstance(value, str):
        return [float(item) for item in split_list(value)]
    return [] if value is None else [float(value)]


def offloaded(value: str | None) -> frozenset[str]:
    return frozenset(split_list(value)) - {"none"}


def _numbers_in(value: Any, brackets: str = "[]()") -> list[float]:
    """Empty if `value` is anything but numbers."""
    try:
        return numbers(value.strip().strip(brackets) if isinstance(value, str) else value)
    except (TypeError, ValueError):
        return []


def _positive_numbers(value: Any) -> float | str | None:
    """One number stays a number, and several become text."""
    if value is None:
        return None
    found = _numbers_in(value, "[]")
    if not found or not all(0 < number < math.inf for number in found):
        raise PydanticCustomError(
            "numbers", "Give a number greater than 0, with no unit, or several with commas between them"
        )
    return found[0] if len(found) == 1 else ",".join(f"{number:.12g}" for number in found)


def _two_rates(value: Any) -> str:
    found = _numbers_in(str(value))
    if len(found) != 2 or not all(0 <= number < 1 for number in found):
        raise PydanticCustomError("betas", "Give two numbers from 0 to below 1, such as 0.9,0.95")
    return ",".join(map(str, found))


def _any_numbers(value: Any) -> str | None:
    if value is None:
        return None
    found = _numbers_in(str(value))
    if not found or not all(map(math.isfinite, found)):
        raise PydanticCustomError("weights", "Give numbers with commas between them, such as 1,0.2")
    return ",".join(map(str, found))


def _offload_words(value: Any) -> str | None:
    if value is None:
        return None
    words = set(split_list(str(value).lower()))
    if words in ({"none"}, {"false"}):
        return "none"
    if not words or words - set(OFFLOADABLE):
        raise PydanticCustomError("offload", f"Give none, or any of {','.join(OFFLOADABLE)}")
    return ",".join(sorted(words))


Numbers = Annotated[float | str | None, BeforeValidator(_positive_numbers)]
Offload = Annotated[str | None, BeforeValidator(_offload_words)]
Betas = Annotated[str, BeforeValidator(_two_rates)]
Weights = Annotated[str | None, BeforeValidator(_any_numbers)]
