"""What the last stage does with a pack's logits."""

import numpy as np
import torch
from torch import Tensor

from stagerun.data.samples import Pack
from stagerun.loop.entropy import token_losses
from stagerun.pipeline.mesh import Mesh
from stagerun.pipeline.runner import Finish


def _token_losses(logits: Tensor, pack: Pack) -> Tensor:
    targets = torch.as_tensor(pack.tokens[pack.labelled], dtype=torch.long, device=logits.device)
    return token_losses(logits, targets)


class MeanLoss:
    """The loss summed over all labelled tokens, on whichever replica, and divided by their count."""

    def __init__(self) -> None:
        self._sums: list[Tensor] = []
        self._rows: list[tuple[int, ...]] = []
        self._labels = 0

    def divided_by(self, label_count: int) -> Finish:
        def finish(logits: Tensor, pack: Pack) -> Tensor:
            total = _token_losses(logits, pack).sum()
            self._sums.append(total.detach())
            self._rows.append(pack.rows)
            self._labels += pack.label_count
            return total / max(1, label_count)

        return finish

    def mean(self, mesh: Mesh) -> float:
        own = torch.stack(self._sums).double().sum().item() if self._sums else 0.0
        total, labels = map(sum, zip(*mesh.gather((own, self._labels)), strict=True))
        return total / max(1, labels)

    def broken_rows(self, mesh: Mesh) -> list[int]:
        """The rows of the packs whose loss is not finite."""
        packs = zip(self._sums, self._rows, strict=True)
        own = [row for total, rows in packs if not total.isfinite() for row in rows]
        return [row for rows in mesh.gather(own) for row in rows]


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
