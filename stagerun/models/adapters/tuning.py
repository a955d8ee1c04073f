"""What a job adds to its model, and which tensors it trains."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from stagerun.models.adapters import ends
from stagerun.models.adapters.lora import Adapter
from stagerun.models.adapters.patterns import aliases, end_names
from stagerun.models.cut.transformers_model import TransformersRankModel


@dataclass(frozen=True)
class TokenRows:
    """Rows of a frozen table that have a parameter of their own."""

    modules: tuple[str, ...]
    """The embedding or the head, or both if they are tied."""
    tokens: tuple[int, ...]
    stored: Any = None
    """A stored adapter's values for the first tokens. The other rows start from the table."""

    @property
    def name(self) -> str:
        return f"{self.modules[0]}.{ends.ROWS}"

    def values(self, table: Tensor) -> Tensor:
        values = table[list(self.tokens)].detach().float()
        if self.stored is not None:
            stored = self.stored[...]
            values[: len(stored)] = stored
        return values


@dataclass(frozen=True)
class Tuning:
    model: Any
    """The whole model, on the meta device, without the adapter."""
    trained: frozenset[str] = frozenset()
    """The parameters that train: the model's own, by their first names, and added ones."""
    adapter: Adapter | None = None
    rows: tuple[TokenRows, ...] = ()
    replaced: frozenset[str] = frozenset()
    """The base's tensors that a stored adapter replaces."""
    saved_modules: tuple[str, ...] = ()
    """Modules that train in full beside the adapter, and are not yet in its modules_to_save."""
    unquantized: frozenset[str] = frozenset()
    """Frozen weights that stay unquantized, because they were so when the run began."""

    @cached_property
    def aliases(self) -> dict[str, list[str]]:
        return aliases(self.model)

    @cached_property
    def trains_all(self) -> bool:
        return not self.adapter and self.aliases.keys() <= self.trained

    @cached_property
    def kept_plain(self) -> frozenset[str]:
        """The model's own tensors that are not to be quantized."""
        return self.replaced | self.unquantized | (self.trained & self.aliases.keys())

    def attach(self, prefix: str, unit: nn.Module, stage: TransformersRankModel) -> dict[str, nn.Parameter]:
        """Adds parameters to a layer or, with no prefix, to the embedding and the head. Returns them."""
        if prefix:
            return self.adapter.attach(prefix, unit) if self.adapter else {}
        embedding, head = end_names(self.model)
        held = {embedding} if stage.is_first else set()
        if stage.is_last and not stage.skeleton.pooling:
            held.add(head)
        added: dict[str, nn.Parameter] = {}
        for rows in (it for it in self.rows if held & set(it.modules)):
            modules: list[Any] = [unit.get_submodule(name) for name in rows.modules if name in held]
            # Every rank that holds a tied table knows it by its first name.
            owner = unit.get_submodule(rows.modules[0])
            added[rows.name] = nn.Parameter(rows.values(modules[0].weight))
            for module in dict.fromkeys([owner, *modules]):
                ends.attach_rows(module, rows.tokens, added[rows.name])
            if f"{rows.modules[0]}.weight" in stage.tied:
                stage.tied.add(rows.name)
        if self.adapter:
            for name in stage.skeleton.vision if stage.is_first else ():
                added |= self.adapter.attach(f"{name}.", unit.get_submodule(name))
            for name in (it for it in self.adapter.ends if it in held):
                added |= self.adapter.attach_to_end(name, unit.get_submodule(name), stage.device)
        return added

    def changes(self, name: str) -> bool:
        """Whether merging changes this weight."""
        path, _, leaf = name.rpartition(".")
        return bool(self._rows_in(name) or (self.adapter and self.adapter.target_of(path, leaf)))

    @torch.no_grad()
    def merge_into(self, module: Any, name: str, trained: Mapping[str, Tensor]) -> None:
        path, _, leaf = name.rpartition(".")
        if rows := self._rows_in(name):
            values = trained[rows.name].cpu() if rows.name in trained else rows.values(module.weight)
            module.weight[list(rows.tokens)] = values
        if self.adapter and self.adapter.target_of(path, leaf):
            self.adapter.merge_into(module, path, leaf, trained)

    def _rows_in(self, name: str) -> TokenRows | None:
        return next((rows for rows in self.rows if name == f"{rows.modules[0]}.weight"), None)
