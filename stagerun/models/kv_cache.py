"""The paged cache of a stage's keys and values, and the batch of tokens that one forward pass adds to it."""

import copy
import functools
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from stagerun.common.transfer import integers_on
from stagerun.models.vision.segments import Segment

BLOCK = 16
"""The tokens in a block. attention.c has the same number."""
TILE = 16
"""The kernels take a prompt's queries so many tokens at a time."""
RING_CHUNK = 512
"""With ring buffers, the most tokens that a row may add in one batch."""


class PromptChunk(NamedTuple):
    """Consecutive tokens of the row in one slot."""

    slot: int
    start: int
    length: int
    total: int
    """The tokens that the row has so far, cached or not. Rotary scaling can depend on that."""


class Call(NamedTuple):
    """Rows of a decode batch that are alike in length, and so can go through an operation together."""

    start: int
    rows: int
    length: int
    end: int
    """How many positions the longest of them has, with the new ones."""


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK)


class KVCache:
    """Blocks count from 1. Padding goes to block 0, through a slot after the last.

    A layer with a sliding window can have a ring buffer for each slot instead, which reuses its old blocks.
    """

    def __init__(
        self, slots: int, positions: int, blocks: int, device: torch.device, rings: Sequence[int] = ()
    ) -> None:
        self.slots, self.blocks, self.device = slots, blocks, device
        self.rings = list(rings)
        """For each layer, the blocks in a slot's ring buffer, or 0 if it has none."""
        self.table = torch.zeros(slots + 1, blocks_for(positions), dtype=torch.long, device=device)
        """Each slot's blocks, in order."""
        self.tables = {0: self.table} | {size: self._ring_table(size) for size in set(rings) - {0}}
        self.position_offsets = torch.zeros(slots + 1, dtype=torch.long, device=device)
        """What each slot's rotary positions are ahead of its tokens' indices, after an image."""
        self.windows: list[int] = []
        """Each layer's sliding window, or 0."""
        self.layers: list[list[Tensor]] = []
        """Keys and values, as blocks by heads by BLOCK by width. A layer gets them when it first runs."""
        self.states: dict[Any, dict[Any, Tensor]] = {}
        """For each convolution or recurrence, its states, with the slots first."""
        self.reads_chunks = False
        """Whether a layer has read a batch's chunks on the host. That rules out padding and graphs."""
        self.forbids_compiling = False
        """A compiled layer would hide that its keys are an earlier layer's, or are a latent."""
        self._pasts: dict[tuple[Any, int], dict[Any, Any]] = {}
        self._past_bytes: dict[Any, tuple[int, float]] = {}

    @property
    def has_only_keys(self) -> bool:
        """Only then can a row take back its last tokens."""
        return not (self.states or self._pasts)

    @property
    def is_all_in_blocks(self) -> bool:
        """Only then can rows share a prefix."""
        return self.has_only_keys and not any(self.rings)

    @property
    def block_bytes(self) -> int:
        return sum(
            _block_bytes(pair) for pair, ring in zip(self.layers, self.rings, strict=False) if not ring
        )

    def slot_bytes(self, tokens: int) -> float:
        """The bytes that a row of that length keeps outside the blocks."""
        states = sum(state[0].nbytes for own in self.states.values() for state in own.values())
        rings = sum(_block_bytes(pair) * ring for pair, ring in zip(self.layers, self.rings, strict=False))
        return states + rings + sum(fixed + each * tokens for fixed, each in self._past_bytes.values())

    def row_bytes(self, tokens: int) -> float:
        return self.block_bytes * blocks_for(tokens) + self.slot_bytes(tokens)

    def plan_rings(self, max_length: int, usual_length: int) -> None:
        """For a trial cache: a layer gets rings if they halve its longest row, and a usual row fills one."""
        sizes = (window and blocks_for(window + RING_CHUNK) + 1 for window in self.windows)
        most = min(blocks_for(max_length) // 2, blocks_for(usual_length))
        self.rings = [size if size <= most else 0 for size in sizes]

    def assign(self, entries: np.ndarray) -> None:
        """Each entry is a slot, an index among its blocks, and a block."""
        if len(entries):
            slots, indices, blocks = integers_on(self.device, entries).T
            self.table[slots, indices] = blocks

    def copy(self, pairs: np.ndarray) -> None:
        """From each pair's first block to its second."""
        if len(pairs):
            sources, targets = integers_on(self.device, pairs).T
            for pair in self.layers:
                for held in pair:
                    held[targets] = held[sources]

    def past(self, owner: Any, chunk: PromptChunk, size: tuple[int, float]) -> dict[Any, Any]:
        self._past_bytes[owner] = size
        if not chunk.start:
            self._pasts[owner, chunk.slot] = {}
        return self._pasts[owner, chunk.slot]

    def add_layer(self, key: Tensor, value: Tensor, window: int) -> None:
        """The blocks stay uninitialized, so on a CPU each takes memory only once it is written."""
        if len(self.rings) == len(self.layers):
            self.rings.append(0)
        count = 1 + (self.slots * self.rings[len(self.layers)] or self.blocks)
        heads, key_width, value_width = key.shape[1], key.shape[3], value.shape[3]
        if key.is_cpu:
            # As attention.c reads them: a vector has one number of many keys, or many numbers of one value.
            keys = key.new_empty(count, heads, key_width, BLOCK).mT
            values = value.new_empty(count, heads, BLOCK, blocks_for(value_width) * BLOCK)[..., :value_width]
        else:
            keys = key.new_empty(count, heads, BLOCK, key_width)
            values = value.new_empty(count, heads, BLOCK, value_width)
        self.layers.append([keys, values])
        self.windows.append(window)

    def _ring_table(self, size: int) -> Tensor:
        slots, indices = (torch.arange(it, device=self.device) for it in self.table.shape)
        return (1 + size * slots[:, None] + indices % size) * (slots[:, None] < self.slots)


def _block_bytes(pair: list[Tensor]) -> int:
    return sum(it.stride(0) * it.itemsize for it in pair if it.numel())


class BatchLayout(NamedTuple):
    """A batch on the host. Chunks of one token come first."""

    chunks: Sequence[PromptChunk] | np.ndarray
    tokens: np.ndarray
    predictors: np.ndarray
    """The indices of the tokens whose logits are needed."""
    targets: np.ndarray | None = None
    """For scoring: the token that follows each of those."""
    longest_untiled: int = 1
    """In a chunk of up to this length, each token is a tile. A GPU splits a long context only for those."""

    def padded(self, tokens: int, predictors: int, spare_slot: int) -> "BatchLayout":
        chunks = np.full((len(self.chunks) + tokens - len(self.tokens), 4), PromptChunk(spare_slot, 0, 1, 1))
        chunks[: len(self.chunks)] = self.chunks
        targets = None if self.targets is None else _padded(self.targets, predictors)
        arrays = _padded(self.tokens, tokens), _padded(self.predictors, predictors), targets
        return BatchLayout(chunks, *arrays, self.longest_untiled)

    def integers(self) -> np.ndarray:
        """All that the device needs, in one array whose size follows from the tokens and the predictors."""
        (slots, positions, lengths, _), count = np.asarray(self.chunks).T, len(self.tokens)
        firsts = np.arange(count)
        if len(slots) < count:
            offsets = firsts - (lengths.cumsum() - lengths).repeat(lengths)
            positions, slots = offsets + positions.repeat(lengths), slots.repeat(lengths)
            firsts = np.flatnonzero((offsets % TILE == 0) | (lengths <= self.longest_untiled).repeat(lengths))
            lengths = np.diff(firsts, append=count)
        tiles = np.zeros((count, 4), np.int64)
        tiles[: len(firsts)].T[:] = firsts, lengths, slots[firsts], positions[firsts]
        targets = self.predictors if self.targets is None else self.targets
        return np.concatenate([tiles.ravel(), self.tokens, positions, slots, self.predictors, targets])

    def split(self, integers: Tensor) -> Sequence[Tensor]:
        """Views of the tiles, tokens, positions, slots, predictors and targets in `integers`."""
        count, wanted = len(self.tokens), len(self.predictors)
        return integers.split_with_sizes([4 * count, count, count, count, wanted, wanted])


def _padded(values: np.ndarray, length: int) -> np.ndarray:
    return np.concatenate([values, np.zeros(length - len(values), values.dtype)])


class DecodeBatch:
    """What one forward pass adds to the cache."""

    def __init__(
        self,
        cache: KVCache,
        layout: BatchLayout,
        integers: Tensor | None = None,
        segments: Sequence[Segment] = (),
    ) -> None:
        """`integers` is where the layout's are on the device, if they are there already."""
        self.cache, self._chunks, self._ring = cache, np.asarray(layout.chunks), 0
        self.segments = segments
        """The chunks that have, or come before, an image."""
        self.lengths = tuple(self._chunks[:, 2].tolist())
        if integers is None:
            integers = integers_on(cache.device, layout.integers())
        tiles, self.tokens, self.positions, self.slots, self.predictors, self.targets = layout.split(integers)
        self.tiles = tiles.view(-1, 4)
        """For each tile of queries: its first token, its length, its slot and its first position.

        Unused tiles, at the end, have a length of 0.
        """
        self.memo: dict[Any, Any] = {}
        """What attention has worked out about the batch, for the next layer."""
        self._asked: list[tuple[Any, Any]] = []

    @property
    def table(self) -> Tensor:
        """Each slot's blocks in the layer that `next_layer` last gave."""
        return self.cache.tables[self._ring]

    @functools.cached_property
    def chunks(self) -> Sequence[PromptChunk]:
        self.cache.reads_chunks = True
        return list(map(PromptChunk._make, self._chunks.tolist()))

    def fork(self) -> "DecodeBatch":
        """A copy on which the next layer can run without using up its turn."""
        forked = copy.copy(self)
        forked._asked = list(self._asked)
        return forked

    def calls(self) -> list[Call]:
        """One for all the rows that add one token, and one for each chunk of a prompt."""
        start = self.lengths.count(1)
        singles = self.chunks[:start]
        calls = [Call(0, len(singles), 1, max(chunk.start for chunk in singles) + 1)] if singles else []
        for chunk in self.chunks[start:]:
            calls.append(Call(start, 1, chunk.length, chunk.start + chunk.length))
            start += chunk.length
        return calls

    def pasts(self, owner: Any, row_bytes: int, token_bytes: float) -> list[dict[Any, Any]]:
        """For a layer with a cache of its own kind: a dict for each chunk's row, which starts empty."""
        return [self.cache.past(owner, chunk, (row_bytes, token_bytes)) for chunk in self.chunks]

    def states(self, owner: Any) -> dict[Any, Tensor]:
        """For a convolution or a recurrence. Those of a row that begins are zero."""
        states = self.cache.states.setdefault(owner, {})
        if self._beginning is not None:
            for state in states.values():
                state.index_fill_(0, self._beginning, 0)
        return states

    def next_layer(self, key: Tensor, value: Tensor, window: int = 0) -> tuple[list[Tensor], bool]:
        """The next layer's cache, and whether to store these in it. Layers are told apart by call order."""
        cache, count = self.cache, len(self._asked)
        # Some layers reuse the keys and values of an earlier one.
        alike = (at for at, (keys, values) in enumerate(self._asked) if keys() is key and values() is value)
        if (index := next(alike, count)) == len(cache.layers):
            cache.add_layer(key, value, window)
        if index == count:
            self._asked.append((weakref.ref(key), weakref.ref(value)))
        else:
            cache.forbids_compiling = True
        if window != cache.windows[index]:
            cache.windows[index] = 0
        self._ring = cache.rings[index]
        return cache.layers[index], index == count

    def add(self, key: Tensor, value: Tensor, window: int = 0) -> list[Tensor]:
        """Stores the next layer's keys and values, and returns its cache."""
        pair, is_new = self.next_layer(key, value, window)
        if is_new:
            if ("places", self._ring) not in self.memo:
                self.memo["places", self._ring] = self.places(self.slots, self.positions)
            for held, new in zip(pair, (key, value), strict=True):
                held[self.memo["places", self._ring]] = new[0].transpose(0, 1)
        return pair

    def places(self, slots: Tensor, positions: Tensor) -> tuple[Tensor, slice, Tensor]:
        """An index into a layer's cache. What it selects has the heads and the width as its last axes."""
        return self.table[slots, positions // BLOCK], slice(None), positions % BLOCK

    def places_seen(self, call: Call) -> tuple[Tensor, slice, Tensor]:
        """`call.end` places for each row. A shorter row repeats its last, since what follows may be NaN."""
        if (name := ("seen", call, self._ring)) not in self.memo:
            lasts = slice(call.start + call.length - 1, call.start + call.rows * call.length)
            positions = torch.arange(call.end, device=self.cache.device).minimum(self.positions[lasts, None])
            self.memo[name] = self.places(self.slots[lasts, None], positions)
        return self.memo[name]

    @functools.cached_property
    def _beginning(self) -> Tensor | None:
        slots = [chunk.slot for chunk in self.chunks if not chunk.start]
        return integers_on(self.cache.device, slots) if slots else None
