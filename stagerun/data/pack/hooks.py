"""The five parts of packing that a user can replace, and checks on what they return."""

import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, Self

import numpy as np

from stagerun.common.errors import JobError
from stagerun.data.samples import EMPTY, Pack, Sample, join
from stagerun.data.selectors import first_fit, tightest
from stagerun.spec.job import PackingKeys
from stagerun.user_code.lookup import find

_BUILT_IN = {"tightest": tightest, "first_fit": first_fit}


def _unchanged(value: Any) -> Any:
    return value


@dataclass(frozen=True)
class Packing:
    cost: Callable[[Sample], int] = len
    selector: Callable[[Sequence[Sample], Sequence[int], int], Iterable[int]] = tightest
    encoder: Callable[[Sample], Sample] = _unchanged
    packer: Callable[[Sequence[Sample]], Pack] = join
    batch_encoder: Callable[[list[Pack]], Sequence[Pack]] = _unchanged

    @classmethod
    def of(cls, keys: PackingKeys, given: Mapping[str, Callable[..., Any]]) -> Self:
        """What is given in Python beats the keys."""
        names = [field.name for field in fields(cls)]
        if unknown := set(given) - set(names):
            raise JobError(f"Packing has no part {unknown.pop()!r}. Its parts are {', '.join(names)}.")
        named = {
            name: _find(name, path) for name in names if name not in given and (path := getattr(keys, name))
        }
        return cls(**named, **given)

    def cost_of(self, group: Sequence[Sample], budget: int) -> int:
        total = 0
        for sample in group:
            cost = self.cost(sample)
            if not (_is_integer(cost) and 1 <= cost <= budget):
                raise JobError(
                    f"packing.cost gave {cost!r} for row {sample.row}. "
                    f"It must be an integer from 1 to {budget}."
                )
            total += operator.index(cost)
        if total > budget:
            raise JobError(
                f"A group of {len(group):,} samples costs {total:,}, and must fit into one pack of "
                f"{budget:,}. Raise data.micro_tokens."
            )
        return total

    def select(self, samples: Sequence[Sample], costs: Sequence[int], budget: int) -> list[int]:
        answer = self.selector(tuple(samples), tuple(costs), budget)
        chosen = list(answer) if isinstance(answer, Iterable) else None
        if chosen is None or not all(map(_is_integer, chosen)):
            fault = "is not a list of integers"
        elif not chosen:
            fault = "is empty"
        elif not all(0 <= index < len(costs) for index in chosen):
            fault = f"goes outside the {len(costs)} samples that wait"
        elif len(set(chosen)) < len(chosen):
            fault = "repeats an index"
        elif sum(costs[index] for index in chosen) > budget:
            fault = f"costs more than the budget of {budget}"
        else:
            return list(map(int, chosen))
        raise JobError(f"packing.selector gave {answer if chosen is None else chosen!r:.200}, which {fault}.")

    def pack(self, samples: Sequence[Sample]) -> Pack:
        return self.packer([self.encoder(sample) for sample in samples])

    def finish(self, packs: list[Pack], budget: int) -> list[Pack]:
        finished = list(self.batch_encoder(packs))
        for pack in finished:
            if pack is not EMPTY and (fault := _fault(pack, budget)):
                raise JobError(f"The parts of packing made a pack that {fault}.")
        return finished


def _is_integer(value: object) -> bool:
    return isinstance(value, int | np.integer) and not isinstance(value, bool)


def _fault(pack: Pack, budget: int) -> str | None:
    if not isinstance(pack, Pack):
        return f"is a {type(pack).__name__}, not a Pack"
    if len(pack) > budget:
        return f"has {len(pack)} tokens, over data.micro_tokens"
    if not (len(pack) == len(pack.labelled) == sum(pack.lengths) and len(pack.lengths) == len(pack.rows)):
        return "has tokens, labels, lengths and rows that do not match"
    if any(len(values) != len(pack) for values in pack.token_fields.values()):
        return "has token_fields that are not as long as its tokens"
    if any(len(values) != len(pack.rows) for values in pack.fields.values()):
        return "has fields that are not as long as its rows"
    if pack.labelled.dtype != bool or not all(pack.lengths):
        return "has labels that are not booleans, or an empty document"
    if pack.labelled[np.cumsum((0, *pack.lengths))[:-1]].any():
        return "has a label on a document's first token, which nothing predicts"
    return None


def _find(part: str, path: str) -> Callable[..., Any]:
    return _BUILT_IN[path] if part == "selector" and path in _BUILT_IN else find(f"packing.{part}", path)
