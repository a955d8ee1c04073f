"""One sample of a request, from when it is queued until it has finished."""

from collections.abc import Hashable

import numpy as np

from stagerun.generation.blocks import Prefix
from stagerun.generation.drafts import Drafter
from stagerun.generation.request import NO_TARGET, Completion, Request


class Sequence:
    """The state of one sample of a request."""

    def __init__(self, request_id: Hashable, request: Request, index: int, max_length: int) -> None:
        self.request_id, self.request, self.index = request_id, request, index
        self.tokens, self.prompt_length = list(request.prompt), len(request.prompt)
        self.max_length = min(
            max_length, self.prompt_length + request.sampling.max_tokens(self.prompt_length)
        )
        self.drafter, self.guesses = Drafter(self.tokens), list[int]()
        """`guesses` are the drafted tokens that a batch in the ring is checking."""
        targets = request.targets
        self.scored: list[int] = [] if targets is None else targets[targets != NO_TARGET].tolist()
        self.logprobs: list[float] = []
        self.top: list[np.ndarray] = []
        self.entropy, self.is_greedy = 0.0, True
        self.completion: Completion | None = None
        self.path: list[Prefix] = []
        self.slot = 0
        self.blocks: list[int] = []
        self.cached = 0
        """How many of its tokens some batch has been given, or another sequence had cached."""
        self.shares_prefix = False
        self.opens_message = False
        """Whether its completion starts a message of a chat. The stop checker finds out."""

    @property
    def uncached(self) -> int:
        """0 or less while its next token is on its way round the ring."""
        return len(self.tokens) - self.cached

    @property
    def shareable(self) -> int:
        """How many tokens may come from the cache. One whose logits are needed must run."""
        targets = self.request.targets
        return len(self.tokens) - 1 if targets is None else int(np.argmax(targets != NO_TARGET))

    def with_whole_images(self, length: int) -> int:
        """The length of a chunk of its next tokens, raised if that would end inside an image."""
        end = self.cached + length
        return next((it.end for it in self.request.images if it.start < end < it.end), end) - self.cached
