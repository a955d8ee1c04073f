"""A job's transformers model before any weight is read, checked as far as that allows."""

from dataclasses import dataclass

import torch
from torch.torch_version import TorchVersion

from stagerun.common.errors import JobError
from stagerun.models import dropout
from stagerun.models.adapters.tuning import Tuning
from stagerun.models.cut.skeleton import find_layers
from stagerun.models.quantization.packed import bitsandbytes_kernels
from stagerun.models.quantization.settings import Quantization
from stagerun.models.weights.source import ModelSource
from stagerun.parallel.mesh import Mesh
from stagerun.preflight.model import checked_stages
from stagerun.runtime import hardware
from stagerun.runtime.backends.heads import Heads
from stagerun.spec.job import Job, Kind
from stagerun.spec.sampling import Sampling
from stagerun.telemetry.console import Console


@dataclass(frozen=True)
class OpenedModel:
    kind: Kind
    source: ModelSource
    dtype: torch.dtype
    quantization: Quantization | None
    """That of the stored weights."""
    heads: Heads
    tuning: Tuning
    sampling: Sampling | None
    """For a job that generates."""

    @property
    def training(self) -> bool:
        return self.kind == "train"

    @property
    def precision(self) -> str:
        return "bf16" if self.dtype.itemsize == 2 else "fp32"

    @property
    def has_dropout(self) -> bool:
        adapter, is_used = self.tuning.adapter, self.training and self.heads.task.uses_dropout
        return is_used and bool((adapter and adapter.config.lora_dropout) or dropout.is_on(self.tuning.model))

    def keeps_every_token(self, job: Job) -> bool:
        """Whether one of the job's keys needs all of each document, which rules out sharing prefixes."""
        return bool(
            job.capture.on or job.model.compile == "always" or (self.training and job.train.router_loss)
        )

    def check(self, job: Job, mesh: Mesh) -> None:
        source, stored = self.source, self.quantization
        if self.training and getattr(source.config.get_text_config(), "layerdrop", None):
            raise JobError(f"{source.name} skips layers at random. Set layerdrop to 0 in its config.json.")
        if job.model.quantize == "nf4" or (stored and stored.method == "bitsandbytes"):
            bitsandbytes_kernels()
        stays_quantized = stored and (self.tuning.adapter or not self.training)
        is_sharded = job.parallel.shard and mesh.replicas > 1
        is_old = TorchVersion(torch.__version__) < "2.13"
        if (job.model.quantize != "none" or stays_quantized) and is_sharded and is_old:
            raise JobError(
                f"torch {torch.__version__} cannot shard quantized weights. Upgrade it to 2.13, or remove "
                "parallel.shard."
            )

    def fit_depth(self, job: Job, mesh: Mesh) -> None:
        """Shortens a pipeline that has more ranks than the model has layers, or refuses it."""
        layers = len(find_layers(self.tuning.model)[1])
        stages = checked_stages(job, mesh.size, layers, self.source.name)
        if mesh.pipeline_size > layers:
            mesh.divide(stages, mesh.dims.ep, mesh.dims.cp)


def choose_dtype(job: Job, mesh: Mesh, console: Console) -> torch.dtype:
    """A collective."""
    asked = job.model.precision
    is_fast = all(mesh.gather(hardware.has_bf16(mesh.device)))
    if asked == "bf16" and not is_fast:
        console.say("Warning: with no bf16 units here, model.precision=bf16 is many times slower than fp32.")
    return torch.bfloat16 if asked == "bf16" or (asked == "auto" and is_fast) else torch.float32
