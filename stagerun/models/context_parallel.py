"""Context parallelism: ranks divide a pack's tokens, and inside attention its heads (Jacobs et al., 2023).

Of N ranks, each has every Nth token, so that the labels are spread evenly too. Attention gets whole
documents for some of the heads. So its work is even whatever the mask, and every kernel runs as it is.
"""

import functools
from collections import Counter
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from stagerun.common.transfer import integers_on
from stagerun.models.exchange import Exchange
from stagerun.models.shared_prefixes import take

Attend = Callable[[Tensor, Tensor, Tensor, Tensor | None], Tensor]
"""From queries, keys, values and sinks. It takes heads before tokens, and gives tokens before heads."""


class Context:
    def __init__(self, exchange: Exchange) -> None:
        self._exchange, self.rank, self.size = exchange, exchange.rank, exchange.size

    def own_lengths(self, lengths: Sequence[int]) -> tuple[int, ...]:
        """How many of each document's tokens this rank has."""
        return tuple(np.diff(-((self.rank - np.cumsum([0, *lengths])) // self.size)).tolist())

    def whole(self, own: Tensor, positions: np.ndarray | None = None) -> Tensor:
        """On every rank: the values of all the pack's tokens, or of those at `positions`, in order."""
        owners = (np.arange(len(own) * self.size) if positions is None else positions) % self.size
        counts = np.bincount(owners, minlength=self.size).tolist()
        found = self._exchange(torch.cat([own] * self.size), [len(own)] * self.size, counts)
        return found[integers_on(own.device, owners.argsort(kind="stable").argsort())]

    def attend(
        self, attend: Attend, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None
    ) -> Tensor:
        heads, shared = _heads_of_ranks(query.shape[1], key.shape[1], self.size)
        own = heads[self.rank]
        q, k, v = (self._by_heads(*it) for it in ((query, heads), (key, shared), (value, shared)))
        output = attend(q, k, v, None if sinks is None else sinks[own[0] : own[-1] + 1])
        # From tokens by heads, to the ranks that have those tokens, by heads, by their tokens.
        rows = output.squeeze(0).unflatten(0, (-1, self.size)).permute(1, 2, 0, 3).flatten(0, 1)
        return (
            self._exchange(rows, [len(own)] * self.size, list(map(len, heads)))
            .transpose(0, 1)
            .contiguous()[None]
        )

    def _by_heads(self, states: Tensor, heads: Sequence[Sequence[int]]) -> Tensor:
        rows, wanted = states.squeeze(0), [head for own in heads for head in own]
        if wanted != list(range(len(rows))):
            rows = take(rows, 0, integers_on(rows.device, wanted))
        found = self._exchange(rows, list(map(len, heads)), [len(heads[self.rank])] * self.size)
        # The kernels are fastest with tokens outermost in memory.
        return found.unflatten(0, (self.size, -1)).permute(2, 0, 1, 3).flatten(0, 1).transpose(0, 1)[None]


@functools.cache
def _heads_of_ranks(heads: int, shared: int, ranks: int) -> tuple[list[list[int]], list[list[int]]]:
    """Each rank's query heads, and their key-value heads. Several ranks may get one of those."""
    own = [it.tolist() for it in np.array_split(np.arange(heads), ranks)]
    needed = [[head * shared // heads for head in it] for it in own]
    # Grouped attention needs as many query heads for each. Otherwise every query head gets a copy.
    return own, [sorted(set(it)) if len(set(Counter(it).values())) == 1 else it for it in needed]
