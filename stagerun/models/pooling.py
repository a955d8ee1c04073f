"""One vector for each document, from the last hidden states of its real tokens."""

import itertools
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from stagerun.models.transfer import integers_on


def pool(
    hidden: Tensor, tokens: np.ndarray, lengths: Sequence[int], how: str, pad_token: int | None
) -> Tensor:
    """`hidden` may go on past the documents. The last token is the last that is not `pad_token`."""
    spans = list(itertools.pairwise([0, *itertools.accumulate(lengths)]))
    if how == "mean" and spans:
        return torch.stack([part.float().mean(0) for part in hidden[: sum(lengths)].split(list(lengths))])
    places = [
        start if how == "first" else start + max(np.flatnonzero(tokens[start:end] != pad_token), default=0)
        for start, end in spans
    ]
    return hidden[integers_on(hidden.device, places)].float()
