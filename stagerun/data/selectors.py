"""Selectors choose a pack's samples, by index, from those that wait. The oldest comes first."""

from collections.abc import Sequence

from stagerun.data.samples import Sample


def first_fit(samples: Sequence[Sample], costs: Sequence[int], budget: int) -> list[int]:
    """Each sample, in the source's order, that still fits."""
    chosen = []
    for index, cost in enumerate(costs):
        if cost <= budget:
            chosen.append(index)
            budget -= cost
    return chosen


def tightest(samples: Sequence[Sample], costs: Sequence[int], budget: int) -> list[int]:
    """The oldest sample, and the subset of the others that fills the most of what is left."""
    room = budget - costs[0]
    within_room = (2 << room) - 1
    # Bit n of sums[i] says that some subset of costs[1 : i + 1] adds up to n.
    sums = [1]
    for cost in costs[1:]:
        if sums[-1] >> room:
            break
        sums.append((sums[-1] | sums[-1] << cost) & within_room)
    total = sums[-1].bit_length() - 1
    chosen = []
    for index in range(len(sums) - 1, 0, -1):
        if not sums[index - 1] >> total & 1:
            chosen.append(index)
            total -= costs[index]
    return [0, *reversed(chosen)]
