"""What a rank and a parameter take in memory. It needs no torch, so the launch side uses it too."""

from typing import NamedTuple, Self

from stagerun.planner.cluster import GB
from stagerun.spec.job import Job

# Python with torch, transformers, the model's code and its tokenizer.
CPU_BASE = 0.55 * GB
# On a GPU: the CUDA context, its libraries' workspaces and NCCL's buffers.
GPU_BASE = 1.5 * GB
# On that GPU's host. CUDA's libraries are assumed to double what a CPU rank takes.
GPU_HOST_BASE = 2 * CPU_BASE
_FP32 = 4


class TrainedBytes(NamedTuple):
    """The bytes that each trained parameter takes."""

    weight: int
    master: int
    """0 where the weight is in fp32, and so is its own master copy."""
    optimizer: float

    @classmethod
    def of(cls, job: Job, value_bytes: int, is_adapter: bool = False) -> Self:
        """`value_bytes` is the size of the dtype that the job computes in."""
        # Half of an adapter's values are in rows too short for 8-bit state.
        optimizer = 5 if is_adapter and job.train.optimizer == "adamw_8bit" else job.train.moment_bytes
        # FSDP's shards are in fp32.
        has_master = value_bytes < _FP32 and not job.parallel.shard
        return cls(value_bytes, _FP32, optimizer) if has_master else cls(_FP32, 0, optimizer)

    @property
    def resident(self) -> float:
        """With its gradient, which is in fp32."""
        return self.weight + self.master + _FP32 + self.optimizer

    @property
    def offloadable(self) -> float:
        return self.master + self.optimizer

    @property
    def in_checkpoint(self) -> float:
        return _FP32 + self.optimizer
