"""One rank's stages of a model that the user's own code builds."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from stagerun.common.errors import JobError
from stagerun.models import capture
from stagerun.models.cut.rank_model import RankModel, Work, persistent_buffers
from stagerun.models.seeds import seed_by
from stagerun.protocols import ModelProvider

_DROPOUTS = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d, nn.AlphaDropout, nn.MultiheadAttention)


def provided_stage(provider: ModelProvider, stage: int, count: int, seed: int) -> nn.Module:
    torch.manual_seed(seed)
    if not isinstance(module := provider(stage, count), nn.Module):
        raise JobError(f"code.model gave a {type(module).__name__} for stage {stage}, not a torch module.")
    return module


class CustomRankModel(RankModel):
    def __init__(
        self,
        stages: dict[int, nn.Module],
        count: int,
        device: torch.device,
        budget: int,
        *,
        filler: Any,
        sharded: bool,
        recomputes: bool,
    ) -> None:
        super().__init__(list(stages), count, device, budget, sharded)
        self._recomputes = recomputes
        self.filler = filler
        self.built: dict[int, nn.Module] = {}
        self._boundaries: dict[int, tuple[Tensor, ...]] = {}
        self._key: tuple[int, ...] = ()
        for stage, module in stages.items():
            self.built[stage] = module.to(device)
            self.add_module(str(stage), module)
            for name, part in module.named_modules():
                if isinstance(part, _DROPOUTS):
                    part.register_forward_pre_hook(functools.partial(self._seed, name))

    def forward(self, stage: int, work: Work, *received: Tensor) -> Any:
        inputs, rows = work.inputs

        def run(*received: Tensor) -> Any:
            self._key = work.key
            seed_by(self.device, *work.key, stage)
            return self.built[stage](inputs, *received)

        received = tuple(tensor[:rows] for tensor in received)
        with capture.watching(work.watch):
            if self._recomputes and self.training:
                return checkpoint(run, *received, use_reentrant=False, preserve_rng_state=False)
            return run(*received)

    def named_parts(self) -> list[tuple[str, nn.Module]]:
        return [named for module in self.built.values() for named in module.named_modules()]

    def capture(self, names: set[str]) -> None:
        capture.attach(self.named_parts(), names)

    def boundary(self, stage: int) -> tuple[Tensor, ...]:
        return self._boundaries[stage]

    def rows_used(self, work: Work) -> int:
        return work.inputs[1]

    def stored_buffers(self) -> dict[str, Tensor]:
        return {
            name: buffer
            for module in self.built.values()
            for name, buffer in persistent_buffers(module).items()
        }

    @torch.no_grad()
    def agree_with_other_ranks(self, gather: Callable[[Any], list[Any]]) -> None:
        """Checks that tensor names are unique, and runs a trial row to learn each stage's output shapes."""
        homes: dict[str, int] = {}
        for names in gather({stage: list(module.state_dict()) for stage, module in self.built.items()}):
            for stage, name in [(own, name) for own in names for name in names[own]]:
                if homes.setdefault(name, stage) != stage:
                    raise JobError(
                        f"Stages {homes[name]} and {stage} of code.model both have a tensor named {name}. "
                        "Name each layer by its place in the whole model, as an nn.ModuleDict can."
                    )
        self.eval()
        for stage in range(self.count - 1):
            sent = self._try(stage) if stage in self.built else None
            specs = next(filter(None, gather(sent)))
            self._boundaries[stage] = tuple(
                torch.empty(self.budget, *s, dtype=d, device="meta") for s, d in specs
            )

    def _try(self, stage: int) -> list[tuple[torch.Size, torch.dtype]]:
        received = [
            torch.zeros_like(like, device=self.device) for like in self._boundaries.get(stage - 1, ())
        ]
        output = self(stage, Work(self.filler), *received)
        sent = output if isinstance(output, tuple) else (output,)
        if not sent or not all(isinstance(tensor, Tensor) and tensor.shape[:1] == (1,) for tensor in sent):
            raise JobError(
                f"Stage {stage} of code.model must return tensors that have the rows along their first axis."
            )
        return [(tensor.shape[1:], tensor.dtype) for tensor in sent]

    def _seed(self, name: str, *_: Any) -> None:
        seed_by(self.device, *self._key, name)
