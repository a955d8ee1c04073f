"""Chooses which layers each stage gets."""

import bisect
import itertools
from collections.abc import Sequence

from torch import nn

from stagerun.models.skeleton import Skeleton

# Beside its matmuls a layer has attention, norms and activations. The head has only a softmax.
_LAYER_OVERHEAD = 1.35


def cut_model(skeleton: Skeleton, stages: int, labelled_share: float) -> list[range]:
    """The head runs on the last stage, and only on the labelled share of the tokens."""
    text = skeleton.source.config.get_text_config()
    costs = [_LAYER_OVERHEAD * _weights_per_token(layer, text) for layer in skeleton.layers]
    costs[-1] += labelled_share * skeleton.model.get_output_embeddings().weight.numel()
    return balance([round(cost) for cost in costs], stages)


def _weights_per_token(layer: nn.Module, config: object) -> float:
    active = getattr(config, "num_experts_per_tok", None)
    # Experts are stacked in one tensor, and a token meets only some.
    return sum(
        parameter.numel() * (active / len(parameter) if active and parameter.ndim == 3 else 1)
        for parameter in layer.parameters()
    )


def balance(costs: Sequence[int], stages: int) -> list[range]:
    """Consecutive, non-empty ranges whose dearest is as cheap as can be, and the rest as even."""
    if stages == 1:
        return [range(len(costs))]
    limit = bisect.bisect_left(
        range(sum(costs) + 1), True, key=lambda limit: _stages_needed(costs, limit) <= stages
    )
    totals = [0, *itertools.accumulate(costs)]
    starts = [
        start
        for start in range(stages - 1, len(costs))
        if totals[-1] - totals[start] <= limit and _stages_needed(costs[:start], limit) < stages
    ]
    start = min(starts, key=lambda start: abs(totals[-1] - totals[start] - totals[-1] / stages))
    return [*balance(costs[:start], stages - 1), range(start, len(costs))]


def _stages_needed(costs: Sequence[int], limit: int) -> float:
    count, load = 1, 0
    for cost in costs:
        if cost > limit:
            return float("inf")
        count, load = (count, load + cost) if load + cost <= limit else (count + 1, cost)
    return count
