"""What both loops need before their first batch. All that can be refused is, before any weight loads."""

import datetime
from dataclasses import dataclass

import torch
from torch import Tensor

from stagerun.data.batches import Feed
from stagerun.errors import JobError
from stagerun.loop import hardware
from stagerun.loop.console import Console
from stagerun.loop.feeding import Parts, open_feeds
from stagerun.loop.resume import History
from stagerun.models.probe import check_isolation
from stagerun.models.skeleton import Skeleton
from stagerun.models.source import Source
from stagerun.models.stage import Stage
from stagerun.models.weights import Restore, load_weights
from stagerun.pipeline.mesh import Mesh
from stagerun.pipeline.partition import cut_model
from stagerun.preflight import check_depth
from stagerun.spec.job import Job, Kind
from stagerun.store.folder import RunFolder
from stagerun.store.record import Record


@dataclass
class Setup:
    job: Job
    mesh: Mesh
    kind: Kind
    parts: Parts

    def __post_init__(self) -> None:
        self.training = self.kind == "train"
        self.console = Console(self.mesh.leads)
        if self.job.train.deterministic:
            hardware.use_deterministic_kernels()
        self.source = Source(self.job.model.name, self.job.data.chat_template)
        self._text_config = self.source.config.get_text_config()
        check_depth(self.mesh.stages, self._text_config.num_hidden_layers, self.source.name)
        if self.training and getattr(self._text_config, "layerdrop", None):
            raise JobError(
                f"{self.source.name} skips layers at random. Set layerdrop to 0 in its config.json."
            )
        self.skeleton = Skeleton(self.source, self._dtype())

    def open(self) -> tuple[Feed, Feed | None, History]:
        """The job's rows, those that it evaluates on, and what its folder holds of it so far."""
        folder, mesh = RunFolder(self.job.out), self.mesh
        # Only the lock's holder looks, so that all ranks act on one view.
        earlier = mesh.from_leader(folder.earlier_run)
        began = earlier.began if earlier else mesh.from_leader(datetime.date.today)
        feed, held_out = open_feeds(self.job, self.source, self.training, self.console, began, self.parts)
        digests = {"model": self.source.digest, "data": feed.rows.digest}
        if len(set(mesh.gather(digests["data"]))) > 1:
            raise JobError(f"The nodes see different rows in {self.job.data.path}. Copy it to each again.")
        record = Record.of(self.job, self.kind).model_copy(update={"digests": digests, "began": began})
        if earlier:
            earlier.require_same(record, folder.path)
        return feed, held_out, History(folder, record, earlier, mesh, self.console)

    def cut(self, feed: Feed) -> list[range]:
        return cut_model(self.skeleton, self.mesh.stages, feed.rows.tally.labels / feed.rows.tally.tokens)

    def load(self, cut: list[range], restore: Restore | None = None) -> tuple[Stage, dict[str, Tensor]]:
        """This rank's stage, and in training the fp32 weights that the optimizer updates."""
        job, mesh = self.job, self.mesh
        stage = Stage(self.skeleton, cut[mesh.stage], mesh.device, job.data.micro_tokens)
        self._describe(stage)
        random_seed = job.train.seed if job.model.init == "random" else None
        masters = load_weights(stage, random_seed, self.training, restore)
        check_isolation(stage)
        hardware.keep_freed_memory()
        mesh.barrier()
        return stage, masters

    def _dtype(self) -> torch.dtype:
        asked = self.job.model.precision
        fast = all(self.mesh.gather(hardware.has_bf16(self.mesh.device)))
        if asked == "bf16" and not fast:
            self.console.say(
                "Warning: with no bf16 units here, model.precision=bf16 is many times slower than fp32."
            )
        return torch.bfloat16 if asked == "bf16" or (asked == "auto" and fast) else torch.float32

    def _describe(self, stage: Stage) -> None:
        mesh = self.mesh
        first, last = stage.layers[0], stage.layers[-1]
        layers = f"layers {first}-{last}" if last > first else f"layer {first}"
        parts = " + ".join(["embedding"] * stage.is_first + [layers] + ["head"] * stage.is_last)
        millions = sum(parameter.numel() for parameter in stage.parameters()) / 1e6
        lines = mesh.gather(f"  stage {mesh.stage}: {parts}, {millions:,.1f}M parameters")[:: mesh.replicas]
        precision = "bf16" if self.skeleton.dtype == torch.bfloat16 else "fp32"
        layout = f"{mesh.stages} stage{'s' * (mesh.stages > 1)}" + f" x {mesh.replicas} replicas" * (
            mesh.replicas > 1
        )
        self.console.say(
            "\n".join([f"{self.source.name} on {mesh.device.type} in {precision}, {layout}:", *lines])
        )
