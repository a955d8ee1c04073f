"""Hands out the blocks of the paged cache, and finds those that a row can share (prefix caching).

The prompts of the waiting and running rows form a tree. A block is kept only while one of them can use it.
"""

import weakref
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from stagerun.data.samples import common_length
from stagerun.models.kv_cache import BLOCK

# A copy takes an operation for each layer, which is not worth it for fewer tokens.
_LEAST_COPIED = 4


@dataclass(eq=False)
class Prefix:
    """One block's tokens of a prompt, which follow those of its parent. A prompt's last may be short."""

    tokens: tuple[int, ...]
    parent: "Prefix"
    children: dict[tuple[int, ...], "Prefix"] = field(default_factory=dict)
    cached_children: dict["Prefix", None] = field(default_factory=dict)
    rows: int = 0
    """How many rows have this prefix."""
    block: int = 0
    """The block that holds its keys and values, or 0."""
    batch: int = 0
    """The number of the batch that computes them."""


class Match(NamedTuple):
    shared: list[int]
    source: int
    """A partly matching block to copy into the row's first own block, or 0."""
    tokens: int


class BlockPool:
    """Blocks count from 1. Batches run in order on every stage, so one that is planned counts as computed."""

    def __init__(self, count: int) -> None:
        self._untouched = range(1, count + 1)
        self._free: list[int] = []
        self._idle: dict[int, None] = {}
        """Cached blocks that only waiting rows want, in the order in which they are evicted."""
        self._holders: Counter[int] = Counter()
        self._prefix_in: dict[int, Prefix] = {}
        self._roots = weakref.WeakValueDictionary[Hashable, Prefix]()
        """A tree for each salt, which lasts while some row has a path in it."""

    def available(self, keeping: Sequence[int] = ()) -> int:
        idle = len(self._idle) - sum(block in self._idle for block in keeping)
        return len(self._untouched) + len(self._free) + idle

    def take(self) -> int:
        """A block that has been used comes first, so that a CPU never touches more memory than it needs."""
        if not (self._free or self._untouched):
            self._forget(self._prefix_in[next(iter(self._idle))])
        if self._free:
            block = self._free.pop()
        else:
            block, self._untouched = self._untouched[0], self._untouched[1:]
        self._holders[block] = 1
        return block

    def hold(self, blocks: Sequence[int]) -> None:
        for block in blocks:
            self._holders[block] += 1
            self._idle.pop(block, None)

    def release(self, blocks: Sequence[int]) -> None:
        # A row's end is evicted before its start, without which the end is of no use.
        for block in reversed(blocks):
            self._holders[block] -= 1
            if not self._holders[block]:
                del self._holders[block]
                if block in self._prefix_in:
                    self._idle[block] = None
                else:
                    self._free.append(block)

    def expect(self, prompt: Sequence[int], salt: Hashable) -> list[Prefix]:
        """Adds a waiting row's prompt to the tree, and returns its path. `leave` removes it."""
        path, parent = [], self._roots.setdefault(salt, Prefix((), None))  # type: ignore[arg-type]
        for start in range(0, len(prompt), BLOCK):
            tokens = tuple(prompt[start : start + BLOCK])
            if tokens not in parent.children:
                parent.children[tokens] = Prefix(tokens, parent)
            parent = parent.children[tokens]
            parent.rows += 1
            path.append(parent)
        return path

    def leave(self, path: Sequence[Prefix], is_spoiled: bool) -> None:
        """A spoiled path may hold NaNs, so its blocks are dropped even if other rows want them."""
        for prefix in path:
            prefix.rows -= 1
            if not prefix.rows:
                del prefix.parent.children[prefix.tokens]
            if is_spoiled or not prefix.rows:
                self._forget(prefix)

    def offer(self, prefix: Prefix, block: int, batch: int) -> None:
        """Notes that the batch computes the prefix into that block."""
        if not prefix.block:
            prefix.block, prefix.batch = block, batch
            prefix.parent.cached_children[prefix] = None
            self._prefix_in[block] = prefix

    def match(self, path: Sequence[Prefix], most: int, batch: int) -> Match | None:
        """What is cached of a row's first `most` tokens. None if it should wait for the next batch.

        Blocks are copied before a batch runs, so a copy cannot have what the same batch computes.
        """
        shared = []
        for prefix in path[: most // BLOCK]:
            if not prefix.block or len(prefix.tokens) < BLOCK:
                break
            shared.append(prefix.block)
        done = len(shared) * BLOCK
        best = Match(shared, 0, done)
        if len(shared) == len(path) or most - done < _LEAST_COPIED:
            return best
        own = path[len(shared)]
        if own.block and own.batch == batch:
            return None
        for other in [own] if own.block else own.parent.cached_children:
            if other.batch < batch and other.tokens[:_LEAST_COPIED] == own.tokens[:_LEAST_COPIED]:
                tokens = min(most, done + common_length(own.tokens, other.tokens))
                if tokens > best.tokens:
                    best = Match(shared, other.block, tokens)
        return best

    def _forget(self, prefix: Prefix) -> None:
        if not (block := prefix.block):
            return
        prefix.block = 0
        del prefix.parent.cached_children[prefix], self._prefix_in[block]
        if block in self._idle:
            del self._idle[block]
            self._free.append(block)
