"""Catches tensors while a microbatch runs, and splits them back into its rows."""

import contextlib
import difflib
import fnmatch
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from stagerun.common.errors import JobError

Place = tuple[int, int]
"""A document's row, and its offset in that row."""
Sink = Callable[[str, Place | None, Tensor], None]
"""Gets a name, a place and its tensor. The place is None for a tensor that could not be split."""


@dataclass(frozen=True)
class Watch:
    """What to capture from one microbatch, in which at least one document is wanted."""

    sink: Sink
    rows: tuple[Place | None, ...]
    """None for a document that is not wanted."""
    lengths: tuple[int, ...] | None
    """The documents' lengths. None for a model of the user's own, whose first axis is rows."""
    labels: tuple[int, ...] = ()
    """Each document's count of labelled tokens, for splitting the logits that a task gets."""
    padded: int = 0
    muted: frozenset[nn.Module] = field(default_factory=frozenset)

    def document(self, number: int) -> "Watch | None":
        if number >= len(self.rows) or self.rows[number] is None or not self.lengths:
            return None
        return replace(self, rows=self.rows[number : number + 1], lengths=self.lengths[number : number + 1])

    def take(self, name: str, tensor: Tensor, transform: Callable[[Tensor], Tensor] | None = None) -> None:
        for row, part in self._split(tensor.detach()):
            self.sink(name, row, transform(part) if transform else part)

    def _split(self, tensor: Tensor) -> list[tuple[Place | None, Tensor]]:
        parts: Iterable[Tensor]
        by_row = tensor.shape[:1] == (len(self.rows),)
        if (
            self.lengths
            and not (by_row and len(tensor) > 1)
            and (by_token := self._by_token(tensor)) is not None
        ):
            parts = by_token[: sum(self.lengths)].split(list(self.lengths))
        elif self.labels and tensor.shape[:1] == (sum(self.labels),):
            parts = tensor.split(list(self.labels))
        elif by_row:
            parts = tensor.unbind()
        else:
            return [(None, tensor)]
        return [(row, part) for row, part in zip(self.rows, parts, strict=True) if row is not None]

    def _by_token(self, tensor: Tensor) -> Tensor | None:
        """The tensor with its token axis first and no batch axis, or None if it has no token axis."""
        counts = (self.padded, sum(self.lengths or ()))
        if tensor.ndim > 1 and len(tensor) == 1 and any(size in counts for size in tensor.shape[1:]):
            tensor = tensor[0]
        axes = [axis for axis, size in enumerate(tensor.shape) if size in counts]
        # Where a width happens to equal the count, the tokens are the axis that is outermost in memory.
        return tensor.movedim(max(axes, key=tensor.stride), 0) if axes else None


_watch: ContextVar[Watch | None] = ContextVar("watched microbatch", default=None)
_contexts: ContextVar[tuple[str, ...]] = ContextVar("named contexts", default=())


@contextlib.contextmanager
def watching(watch: Watch | None) -> Iterator[None]:
    token = _watch.set(watch)
    try:
        yield
    finally:
        _watch.reset(token)


def watch_inside(module: nn.Module) -> Watch | None:
    """The current watch, if the output of any module inside this one is captured."""
    watch = _watch.get()
    inside = (it for it in module.modules() if it is not module)
    return watch if watch and any(getattr(it, "is_captured", False) for it in inside) else None


@contextlib.contextmanager
def context(name: str) -> Iterator[None]:
    """Puts `name/` before the name of whatever is saved inside."""
    token = _contexts.set((*_contexts.get(), name))
    try:
        yield
    finally:
        _contexts.reset(token)


def save(name: str, tensor: Tensor, transform: Callable[[Tensor], Tensor] | None = None) -> None:
    """Saves `tensor`, split into rows, each through `transform`. It does nothing unless capture is on."""
    if watch := _watch.get():
        watch.take("/".join((*_contexts.get(), name)), tensor, transform)


def callable_names(modules: Iterable[tuple[str, nn.Module]]) -> list[str]:
    """Leaves out containers such as ModuleList, which are never called and so have no output."""
    return [name for name, module in modules if not isinstance(module, nn.ModuleList | nn.ModuleDict)]


def matching(patterns: Sequence[str], names: Sequence[str]) -> set[str]:
    found = set()
    for pattern in patterns:
        if not (matches := [name for name in names if name and fnmatch.fnmatchcase(name, pattern)]):
            word = pattern.replace("*", "0").lower()
            ending = [name for name in names if name.lower().endswith(f".{word}")]
            near = ending[:5] or difflib.get_close_matches(word, list(filter(None, names)), n=5, cutoff=0)
            raise JobError(
                f"capture.modules: no module that runs matches {pattern!r}. "
                f"A pattern covers a whole name, and * is any text. Near names: {', '.join(near)}."
            )
        found |= set(matches)
    return found


def attach(modules: Iterable[tuple[str, nn.Module]], names: set[str]) -> None:
    for name, module in modules:
        if name in names:
            module.register_forward_hook(functools.partial(_on_output, name), prepend=True)
            vars(module)["is_captured"] = True


def _on_output(name: str, module: nn.Module, _: Any, output: Any) -> None:
    if (watch := _watch.get()) and module not in watch.muted:
        for tensor in [leaf for leaf in tree_leaves(output) if isinstance(leaf, Tensor)][:1]:
            watch.take(name, tensor)
