"""Expert parallelism: a rank holds a run of each layer's stacked experts, and tokens travel to them."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from stagerun.common.errors import JobError
from stagerun.models.exchange import Exchange
from stagerun.models.experts import stacked


class Share(NamedTuple):
    """Which of so many equal parts of the experts a rank has."""

    rank: int = 0
    size: int = 1
    exchange: Exchange | None = None
    """Only a model that is to run needs it."""

    def of(self, experts: int) -> slice:
        return slice(self.rank * experts // self.size, (self.rank + 1) * experts // self.size)

    def dispatch(self, rows: Tensor, ends: Tensor, run: Callable[[Tensor, Tensor, Tensor], Tensor]) -> Tensor:
        """`rows` are sorted by expert. `run` gets this rank's rows, their experts, and the experts' ends."""
        assert self.exchange
        ones, counts = [1] * self.size, ends.diff(prepend=ends.new_zeros(1)).long().view(self.size, -1)
        coming = self.exchange(counts, ones, ones)
        # The sizes of an exchange must be known on the host.
        sent, received = torch.stack([counts.sum(1), coming.sum(1)]).tolist()
        numbers = torch.arange(counts.shape[1], device=rows.device).repeat(self.size)
        experts = numbers.repeat_interleave(coming.flatten(), output_size=sum(received))
        # A spare row, since not every kernel takes none, and the backward pass must reach the exchange.
        experts, order = F.pad(experts, (0, 1)).sort(stable=True)
        own = F.pad(self.exchange(rows, sent, received), (0, 0, 0, 1))[order]
        outputs = run(own, experts, (coming.sum(0).cumsum(0) + 1).int())
        return self.exchange(stacked.unsorted(outputs, order)[:-1], received, sent)


ALL = Share()


def expert_count(model: nn.Module) -> int:
    """In each layer that has experts. It is 0 if they are not all stacks that can be divided alike."""
    counts = {
        module.num_experts if not getattr(module, "has_post_expert_norm", False) else 0
        for _, module in _stacks(model)
    }
    sizes = {len(it) for _, module in _stacks(model) for it in module.parameters(recurse=False)}
    return counts.pop() if len(counts) == 1 and sizes == counts else 0


def stack_shapes(model: nn.Module) -> dict[str, torch.Size]:
    """Of each tensor that has a row for each expert, if the experts can be divided."""
    modules = _stacks(model) if expert_count(model) else ()
    return {name: it.shape for path, module in modules for name, it in module.named_parameters(path, False)}


def require_divisible(model: Any, size: int) -> None:
    if not (count := expert_count(model)):
        raise JobError(
            f"parallel.ep={size}, but this {model.config.model_type} model has no stacked experts to "
            "divide. Remove the key."
        )
    if count % size:
        raise JobError(f"parallel.ep={size} does not divide the {count} experts of a layer.")


def divide(model: nn.Module, share: Share) -> frozenset[str]:
    """Shrinks the stacks of a model that has no weights yet, and returns their names."""
    names = []
    for path, module in _stacks(model) if share.size > 1 else ():
        stacked.take_over(module)
        module.share = share
        for leaf, whole in list(module.named_parameters(recurse=False)):
            setattr(module, leaf, nn.Parameter(whole[share.of(len(whole))].clone(), whole.requires_grad))
            names.append(f"{path}.{leaf}")
    return frozenset(names)


def _stacks(model: nn.Module) -> Iterator[tuple[str, Any]]:
    return ((path, module) for path, module in model.named_modules() if stacked.weights_of(module))
