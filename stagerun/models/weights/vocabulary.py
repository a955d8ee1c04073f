"""Resizes a model's embedding and head. A table is read only by the rank that needs it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from stagerun.common.errors import JobError
from stagerun.models.adapters.patterns import aliases, end_names
from stagerun.models.cut.skeleton import meta_model
from stagerun.models.weights.names import StoredNames
from stagerun.models.weights.source import ModelSource


@dataclass(frozen=True)
class BaseTensor:
    """What the source stores under any of these names. `[...]` reads it."""

    source: ModelSource
    names: Sequence[str]

    def __getitem__(self, index: Any) -> Tensor:
        source = self.source
        stored = StoredNames(meta_model(source.language_config, torch.float32), source.tensors)
        if not (keys := stored.keys_for(self.names)):
            raise JobError(
                f"The weights of {source.name} lack {self.names[0]}. Is it a whole language model?"
            )
        return source.tensors[keys[0]][index]


@dataclass(frozen=True)
class _Grown:
    table: Any
    rows: int
    fresh: Sequence[int]
    """The new tokens. They may lie inside the old table, since many have spare, untrained rows."""

    def __getitem__(self, index: Any) -> Tensor:
        """New rows are the mean of the old, as in transformers, so that the model predicts much as before."""
        old = self.table[...]
        mean = old.mean(0, dtype=torch.float32).to(old.dtype)
        grown = torch.cat([old, mean.expand(self.rows - len(old), *mean.shape)])
        # A bias keeps its old values, since an adapter cannot store single entries of one.
        if grown.ndim > 1:
            grown[list(self.fresh)] = mean
        return grown[index]


@dataclass(frozen=True)
class _Shrunk:
    table: Any
    rows: int

    def __getitem__(self, index: Any) -> Tensor:
        return self.table[: self.rows][index]


def shrink(source: ModelSource, rows: int, tables: Sequence[str]) -> None:
    """`tables` are those that still come from the source."""
    source.change_config("vocab_size", rows)
    for name in tables:
        source.given[name] = _Shrunk(source.given.get(name, BaseTensor(source, [name])), rows)


def grow(source: ModelSource, rows: int, fresh: Sequence[int] = ()) -> None:
    """Grows the embedding and the head to at least `rows`, and resets the rows of `fresh` tokens."""
    size = source.config.get_text_config().vocab_size
    if rows <= size and not fresh:
        return
    before = meta_model(source.config, torch.float32)
    source.change_config("vocab_size", max(rows, size))
    after = meta_model(source.config, torch.float32).state_dict()
    tables = [names for names in aliases(before).values() if names[0].rpartition(".")[0] in end_names(before)]
    for name, tensor in before.state_dict().items():
        if tensor.shape != after[name].shape and not any(name in names for names in tables):
            raise JobError(f"{source.name} cannot take more tokens, since its {name} would have to grow too.")
    for names in tables:
        table = next((source.given[it] for it in names if it in source.given), BaseTensor(source, names))
        source.given |= dict.fromkeys(names, _Grown(table, max(rows, size), fresh))
