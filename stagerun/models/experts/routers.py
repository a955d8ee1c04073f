"""The loss that keeps a mixture of experts balanced.

For one layer and one document it is the Switch Transformer's: the number of experts, times the sum over
experts of the share of tokens sent to each and its mean probability. Documents are weighted by their tokens,
and layers alike. transformers pools all layers before it multiplies, which no stage could do alone.
"""

import functools
from typing import Any

import torch
from torch import Tensor, nn

from stagerun.common.errors import JobError
from stagerun.common.transfer import integers_on
from stagerun.models.pooling import sum_by_document
from stagerun.models.side_loss import SideLoss

_TOP_K_NAMES = ("num_experts_per_tok", "moe_topk", "moe_k", "top_k_experts")


class Routers(SideLoss):
    def __init__(self, model: Any, weight: float) -> None:
        """`model` must not be cut yet. Its routers are the modules that record router_logits."""
        super().__init__(weight)
        self._logits: list[Tensor] = []
        found = _find_routers(model)
        config = model.config.get_text_config()
        top_k = next((value for name in _TOP_K_NAMES if (value := getattr(config, name, None))), None)
        if not found or not isinstance(top_k, int):
            raise JobError(
                f"train.router_loss is set, but transformers names no routers in this "
                f"{model.config.model_type} model. Remove the key."
            )
        self._top_k, self._count = top_k, len(found)
        for router, index in found.items():
            router.register_forward_hook(functools.partial(self._note, index))

    def sums_of_last_layer(self, lengths: tuple[int, ...]) -> Tensor | None:
        noted, self._logits = self._logits, []
        losses = []
        for logits in noted if lengths else ():
            logits = self.context.whole(logits.flatten(0, -2)) if self.context else logits.flatten(0, -2)
            probabilities = logits[: sum(lengths)].float().softmax(-1)
            chosen = torch.zeros_like(probabilities).scatter_(1, probabilities.topk(self._top_k).indices, 1)
            means = sum_by_document(probabilities, lengths) / integers_on(logits.device, lengths)[:, None]
            losses.append(probabilities.shape[1] * (means * sum_by_document(chosen, lengths)).sum())
        shares = self._count * (self.context.size if self.context else 1)
        return torch.stack(losses).sum(0, keepdim=True) / shares if losses else None

    def forget(self) -> None:
        self._logits = []

    def metrics(self, sums: Tensor) -> dict[str, float]:
        return {"router_loss": sums.item()}

    def _note(self, index: int, router: nn.Module, _: Any, output: Any) -> None:
        if router.training:
            self._logits.append(output[index] if isinstance(output, tuple) else output)


def _find_routers(model: nn.Module) -> dict[nn.Module, int]:
    found = {}
    for owner in model.modules():
        recorders = (getattr(owner, "_can_record_outputs", None) or {}).get("router_logits", [])
        for recorder in recorders if isinstance(recorders, list) else [recorders]:
            kind, place = getattr(recorder, "target_class", None), getattr(recorder, "layer_name", None)
            for name, module in owner.named_modules():
                if (
                    kind
                    and isinstance(module, kind)
                    and (not place or f".{place.strip('.')}." in f".{name}.")
                ):
                    found[module] = recorder.index
    return found
