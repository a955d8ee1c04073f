"""What the last stage does with a pack's logits."""

import numpy as np
import torch
from torch import Tensor

from stagerun.data.samples import Pack
from stagerun.loop.entropy import token_losses
from stagerun.pipeline.mesh import Mesh


def _token_losses(logits: Tensor, pack: Pack) -> Tensor:
    targets = torch.as_tensor(pack.tokens[pack.labelled], dtype=torch.long, device=logits.device)
    return token_losses(logits, targets)


class MeanLoss:
    """The loss summed over all labelled tokens, on whichever replica, and divided by their count."""

    def __init__(self, label_count: int) -> None:
        self._label_count = max(1, label_count)
        self._shares: list[Tensor] = []

    def __call__(self, logits: Tensor, pack: Pack) -> Tensor:
        share = _token_losses(logits, pack).sum() / self._label_count
        self._shares.append(share.detach())
        return share

    def total(self, mesh: Mesh) -> float:
        return sum(mesh.gather(torch.stack(self._shares).double().sum().item() if self._shares else 0.0))


class Scores:
    """Each document's row, log-probability and count of scored tokens."""

    def __init__(self) -> None:
        self._scores: list[tuple[int, float, int]] = []

    def __call__(self, logits: Tensor, pack: Pack) -> Tensor:
        logprobs = np.zeros(len(pack))
        logprobs[pack.labelled] = -_token_losses(logits, pack).cpu().numpy()
        for row, end, length in zip(pack.rows, np.cumsum(pack.lengths), pack.lengths, strict=True):
            document = slice(end - length, end)
            self._scores.append((row, float(logprobs[document].sum()), int(pack.labelled[document].sum())))
        return torch.zeros(())

    def collect(self, mesh: Mesh) -> list[tuple[int, float, int]]:
        return [score for scores in mesh.gather(self._scores) for score in scores]
