"""Which keys each query of a pack sees, and how its scores become weights."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers.masking_utils import causal_mask_function, sdpa_mask

from stagerun.common.transfer import integers_on
from stagerun.models.vision.segments import Block

NO_WINDOW = 0
"""The window of plain causal attention. A window of None means that the mask has another rule."""


class Scoring(NamedTuple):
    scale: float
    dropout: float = 0.0
    softcap: float | None = None
    sinks: Tensor | None = None

    @property
    def is_softmax(self) -> bool:
        """Fused kernels can neither cap scores nor add a sink."""
        return self.softcap is None and self.sinks is None


class PackMask:
    """Stands in for a mask tensor, and applies the model's own rule, such as a window, to each document."""

    def __init__(
        self,
        lengths: tuple[int, ...] | None,
        device: torch.device,
        rule: Callable[..., Any] = causal_mask_function,
        causal: bool = True,
        reach: int | None = None,
        use_vmap: bool = False,
    ) -> None:
        """`lengths` is None in a pass over the cache, where the decode batch describes the rows."""
        self.lengths, self.device, self.rule = lengths or (), device, rule
        self.is_for_cache = lengths is None
        self.causal = causal
        """Whether the rule is one of transformers' own causal ones: plain, sliding or chunked."""
        self.reach = reach if causal else None
        """The size of that window or chunk."""
        self._use_vmap = use_vmap
        self.blocks: Sequence[Block] = ()
        """The stretches whose tokens also see later ones."""
        self.cache: dict[Any, Any] = {}
        """What a kernel has derived from the mask, kept for the next layer."""
        if lengths is None:
            return
        # Both have one shape for any documents, so that a compiled layer does not depend on them.
        ends = np.zeros(sum(lengths) + 1, np.int32)
        ends[1 : len(lengths) + 1] = list(itertools.accumulate(lengths))
        self.ends = integers_on(device, ends, torch.int32)
        self.count_and_longest = torch.tensor([len(lengths), max(lengths)], device="cpu")

    def __getitem__(self, index: Any) -> "PackMask":
        """Gemma 4 slices its masks for the positions that get logits, which here are all."""
        if not all(isinstance(it, slice) and not it.start and it.stop is None for it in index):
            raise NotImplementedError("it takes a part of its attention mask")
        return self

    def window(self, declared: int | None) -> int | None:
        """`declared` is the sliding window that the layer passes to its attention."""
        if not self.causal:
            return None
        if self.reach is None:
            return NO_WINDOW
        return self.reach if declared == self.reach else None

    def keys_seen(self, rows: range, length: int) -> range:
        """The range of keys that these queries can see, in a document of this length."""
        if not self.causal:
            return range(length)
        return range(max(0, rows.start - self.reach + 1) if self.reach else 0, rows.stop)

    def tile(self, rows: range, keys: range, window: int | None) -> Tensor:
        """True where a query sees a key. Both count from their document's start."""
        if window is None:
            return sdpa_mask(
                batch_size=1,
                q_length=len(rows),
                kv_length=len(keys),
                q_offset=rows.start,
                kv_offset=keys.start,
                mask_function=self.rule,
                allow_is_causal_skip=False,
                use_vmap=self._use_vmap,
                device=self.device,
            )
        shift = rows.start - keys.start
        seen = torch.ones(len(rows), len(keys), dtype=torch.bool, device=self.device).tril_(shift)
        return seen.triu_(shift - window + 1) if window else seen
