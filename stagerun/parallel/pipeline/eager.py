"""The eager 1F1B schedule, on the runtime that torch's own interleaved schedules use."""

from typing import Any

from torch.distributed.pipelining import schedules


class Eager1F1B(schedules._PipelineScheduleRuntime):
    """1F1B with twice the forward passes before the first backward one, so that packs travel meanwhile."""

    def __init__(self, stage: Any, microbatches: int, **options: Any) -> None:
        super().__init__([stage], microbatches, **options)
        self.pipeline_order = {rank: self._passes(rank, microbatches) for rank in range(self.pp_group_size)}
        self._prepare_schedule_with_comms(self.pipeline_order)

    def _passes(self, rank: int, microbatches: int) -> list[Any]:
        ahead = 2 * (self.pp_group_size - 1 - rank)
        passes = []
        for turn in range(microbatches + ahead):
            if turn < microbatches:
                passes.append(schedules._Action(rank, schedules.FORWARD, turn))
            if turn >= ahead:
                passes.append(schedules._Action(rank, schedules.FULL_BACKWARD, turn - ahead))
        return passes
