"""A trial pack that shows whether a loaded stage keeps documents apart. One that does not is refused."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from stagerun.data.samples import Sample, join
from stagerun.models.skeleton import layer_input, refusing
from stagerun.models.stage import Stage

_LENGTH = 4


def check_isolation(stage: Stage) -> None:
    """Runs three equal documents, the first poisoned with NaN. The others must come out clean and equal."""
    document = Sample(np.arange(1, _LENGTH + 1), np.arange(_LENGTH) > 0, row=0)
    pack = join([document] * 3)
    hidden = stage.skeleton.hidden
    received = torch.randn(1, _LENGTH, *hidden.shape[2:], generator=torch.Generator().manual_seed(0))
    received = torch.cat([received] * 3, 1).to(stage.device, hidden.dtype)

    def poison(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        layer_input(args, kwargs)[:, :_LENGTH] = torch.nan

    first_layer = stage.skeleton.layers[stage.layers.start]
    with refusing(stage.skeleton.source), first_layer.register_forward_pre_hook(poison, with_kwargs=True):
        budget, stage.budget = stage.budget, len(pack)
        with torch.no_grad():
            output: Tensor = stage.eval()(pack, None if stage.is_first else received)
        stage.budget = budget
        if not stage.is_last and (output.shape != received.shape or output.dtype != received.dtype):
            raise ValueError("its layers change the shape or type of the hidden state")
        _, second, third = (output if stage.is_last else output[0]).float().chunk(3)
        if not (second.isfinite().all() and third.isfinite().all()):
            raise ValueError("a document's result depends on its neighbours, or on another stage's weights")
        if (second - third).norm() > 10 * max(torch.finfo(hidden.dtype).eps, 1e-4) * second.norm():
            raise ValueError("a document's result depends on its place in the pack")
