"""Warnings for a pipeline job whose GPUs, cores or memory do not suit its ranks or its model."""

import configparser
import glob
import math
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace

from torchx import specs
from torchx.runner.config import find_configs

from stagerun.launch.command_line import command_line
from stagerun.launch.model_size import ModelSize, model_size
from stagerun.models.quantization.settings import MADE_ON_LOADING
from stagerun.planner.sizes import CPU_BASE, GPU_HOST_BASE, TrainedBytes
from stagerun.spec.job import Job, Kind
from stagerun.spec.lists import offloaded
from stagerun.spec.reference_model import reference_job

# These give a job the whole machine, whatever it asks for. "local" is local_cwd.
_LOCAL_SCHEDULERS = ("local", "local_durable")
# Raw scheduler options that may overrule --gpu, --cpu or --memMB.
_RAW_GPUS = re.compile(r"gpu|gres|exclusive|(^|\s)-G", re.IGNORECASE)
_RAW_CPUS = re.compile(r"cpu|ptile|(^|\s)-[cn]")
_RAW_MEMORY = re.compile(r"mem|(^|\s)-M")

_UNITS = {"--gpu": "GPU", "--cpu": "core"}
_MB = 2**20
_COPY = "the background save's copy of the weights and optimizer state"
_HEADROOM = 1.25
# With more, a core trains on fewer than about 20 tokens a second.
_PARAMETERS_FOR_A_CORE = 1e9


@dataclass(frozen=True)
class Demand:
    """What a job will use, to compare with what its role asks for once the scheduler is known."""

    job: Job
    kind: Kind
    least_nodes: int
    most_nodes: int
    processes: int
    """The ranks on each node, or on the largest."""
    host_type: str | None
    ranks: range

    def warnings(self, role: specs.Role, scheduler: str) -> Iterator[str]:
        asked = role.resource
        if scheduler in _LOCAL_SCHEDULERS:
            yield from self._about_local_gpus(asked.gpu, _local_gpu_count(role))
            return
        options = _scheduler_options(scheduler)
        raw = str(options.get(f"{scheduler}_options") or "")
        raw_gpus = bool(_RAW_GPUS.search(raw))
        if not raw_gpus:
            yield from self._about_gpus(asked.gpu)
        device = self.job.device
        on_gpus = device == "cuda" or (device == "auto" and (asked.gpu > 0 or raw_gpus))
        size = None if self.job.code.model else model_size(self.job.model.name)
        if asked.cpu > 0 and not _RAW_CPUS.search(raw):
            yield from self._about_cores(asked.cpu, size, on_gpus)
        nomem = str(options.get("nomem")).lower() in ("true", "t", "yes", "y", "on", "1")
        if asked.memMB > 0 and not nomem and not _RAW_MEMORY.search(raw):
            yield from self._about_memory(asked.memMB, size, on_gpus)
            if (frozen := self.job.reference_model(self.kind)) and not on_gpus:
                other = replace(self, job=reference_job(self.job), kind="infer")
                yield from other._about_memory(asked.memMB, model_size(frozen), on_gpus)

    def _about_gpus(self, gpus: int) -> Iterator[str]:
        given = self._given("--gpu", gpus)
        if gpus <= 0:
            if self.job.device == "cuda":
                fix = self._ask_for("--gpu", self.processes)
                yield f"device=cuda, but the job asks for no GPU, and without one it fails. Use {fix}."
        elif self.job.device == "cpu":
            yield f"{given}, which device=cpu leaves idle. Remove it, or use {self._ask_for('--gpu', 0)}."
        elif gpus != self.processes:
            if gpus > self.processes:
                effect = f"A rank uses one GPU, so {gpus - self.processes} will be idle"
            else:
                effect = "Ranks that share a GPU talk over gloo, which is much slower than NCCL"
            yield (
                f"{given}, and -j starts {_count(self.processes, 'rank')} there. {effect}. "
                f"Use {self._layout(gpus)}, or {self._ask_for('--gpu', self.processes)}."
            )

    def _about_local_gpus(self, asked: int, present: int) -> Iterator[str]:
        """Here --gpu says only that the user wants GPUs. The ranks get those of the machine."""
        if asked <= 0 or not present or self.job.device == "cpu":
            return
        ranks, wanted = self.ranks[-1], min(present, self.most_nodes * asked)
        start = f"-j starts {_count(ranks, 'rank')}, and this machine has {_count(present, 'GPU')}."
        if ranks > present:
            yield (
                f"{start} Ranks that share a GPU talk over gloo, which is much slower than NCCL. "
                f"Use -j 1x{present}."
            )
        elif ranks < wanted:
            yield f"{start} A rank uses one GPU, whatever --gpu says. To use {wanted}, give -j 1x{wanted}."

    def _about_cores(self, cores: int, size: ModelSize | None, on_gpus: bool) -> Iterator[str]:
        given = self._given("--cpu", cores)
        for_model = 0
        if size and not on_gpus:
            for_model = math.ceil(size.parameters / _PARAMETERS_FOR_A_CORE / self.most_nodes)
        if size and for_model > max(cores, self.processes - 1):
            yield (
                f"{given}, on which a model of {_parameters(size)} will be very slow. "
                f"Use {self._ask_for('--cpu', for_model)} or more, or run on GPUs with "
                f"{self._ask_for('--gpu', self.processes)}."
            )
        elif cores < self.processes:
            yield (
                f"{given} for its {self.processes} ranks, which will wait for each other. "
                f"Use {self._ask_for('--cpu', self.processes)} or more."
            )

    def _about_memory(self, megabytes: int, size: ModelSize | None, on_gpus: bool) -> Iterator[str]:
        ranks = self.processes * (GPU_HOST_BASE if on_gpus else CPU_BASE)
        parts = {f"starting {_count(self.processes, 'rank')}": ranks}
        if size:
            held = "parallel.offload" if on_gpus else f"a model of {_parameters(size)}"
            parts |= {held: self._held_bytes(size, on_gpus), _COPY: self._copy_bytes(size)}
        needed = sum(parts.values())
        without_copy = needed - parts.get(_COPY, 0)
        if needed <= megabytes * _MB:
            return
        elastic = ""
        if self.least_nodes < self.most_nodes:
            elastic = f" if the job gets only {_count(self.least_nodes, 'node')}"
        uses = "; ".join(f"{amount / _MB:,.0f} for {use}" for use, amount in parts.items() if amount)
        fix = self._ask_for("--memMB", _with_headroom(needed)) + " or more"
        if without_copy <= megabytes * _MB:
            fix += ", or set checkpoint.background=false"
        elif without_copy < needed:
            fix += f", or {_with_headroom(without_copy)} with checkpoint.background=false"
        activations = "" if on_gpus or not size else " Activations take more, which `stagerun plan` counts."
        yield (
            f"{self._given('--memMB', megabytes)}, and it needs about "
            f"{needed / _MB:,.0f}{elastic} ({uses}). Use {fix}.{activations}"
        )

    @property
    def _trains_all(self) -> bool:
        return self.kind == "train" and self.job.model.trains_all

    def _held_bytes(self, size: ModelSize, on_gpus: bool) -> float:
        """The weights, gradients and optimizer state in the host memory of an average node."""
        job, offloads = self.job, offloaded(self.job.parallel.offload)
        if self._trains_all and on_gpus:
            whole = size.parameters * TrainedBytes.of(job, 2).offloadable if "optimizer" in offloads else 0
        elif self._trains_all:
            whole = size.parameters * TrainedBytes.of(job, 4).resident
        elif on_gpus and "weights" not in offloads:
            whole = 0
        elif job.model.quantize != "none":
            whole = size.parameters * MADE_ON_LOADING[job.model.quantize].bits / 8
        else:
            whole = size.quantized_bytes or size.parameters * (4 if job.model.precision == "fp32" else 2)
        replicas = (
            1
            if job.parallel.shard
            else self.ranks[0] // job.parallel.stages(self.ranks[0]) // (job.parallel.ep or 1)
        )
        return whole * replicas / self.least_nodes

    def _copy_bytes(self, size: ModelSize) -> float:
        """Replicas share the saving, so the whole job holds one copy. An adapter's is too small to count."""
        keys = self.job.checkpoint
        if not (self._trains_all and keys.background and (keys.every or keys.minutes)):
            return 0
        return TrainedBytes.of(self.job, 4).in_checkpoint * size.parameters / self.least_nodes

    def _given(self, flag: str, amount: int) -> str:
        source = f"-h {self.host_type}" if self.host_type else flag
        return f"{source} gives each node {_in_words(flag, amount)}"

    def _ask_for(self, flag: str, amount: int) -> str:
        """A host type replaces the flags, so with one they would do nothing."""
        return f"a host type (-h) with {_in_words(flag, amount)}" if self.host_type else f"{flag} {amount}"

    def _layout(self, processes: int) -> str:
        if self.least_nodes == self.most_nodes:
            return f"-j {self.most_nodes}x{processes}"
        return f"-j {self.least_nodes}:{self.most_nodes}x{processes}"


def _scheduler_options(scheduler: str) -> dict[str, object]:
    """Reads them from .torchxconfig and the command line, since TorchX gives a role's hook none."""
    files = configparser.ConfigParser(interpolation=None)
    files.read(reversed(find_configs()))
    command = command_line()
    options: dict[str, object] = {}
    # `auto` has a section of its own, which beats that of the scheduler that it chose.
    for section in (scheduler, command.scheduler):
        if files.has_section(section):
            options |= files[section]
    return options | dict(command.cfg)


def _local_gpu_count(role: specs.Role) -> int:
    """0 if there are none, or if that cannot be found out."""
    present = len(glob.glob("/dev/nvidia[0-9]*"))
    visible = role.env.get("CUDA_VISIBLE_DEVICES", os.environ.get("CUDA_VISIBLE_DEVICES"))
    if visible is None:
        return present
    return len([name for name in visible.split(",") if name.strip() not in ("", "-1")])


def _with_headroom(amount: float) -> int:
    return 1000 * math.ceil(_HEADROOM * amount / _MB / 1000)


def _in_words(flag: str, amount: int) -> str:
    return _count(amount, _UNITS[flag]) if flag in _UNITS else f"{amount:,} MB"


def _count(number: int, thing: str) -> str:
    return f"1 {thing}" if number == 1 else f"{number} {thing}s"


def _parameters(size: ModelSize) -> str:
    return f"{size.parameters / 1e9:,.1f}B parameters"
