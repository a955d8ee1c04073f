"""What both loops need before their first batch. All that can be refused is, before any weight loads."""

from dataclasses import dataclass

import torch
from torch import Tensor

from stagerun.data.batches import Feed
from stagerun.data.corpus import Corpus
from stagerun.data.encode import Encoder
from stagerun.data.fit import Fit
from stagerun.errors import JobError
from stagerun.loop import hardware
from stagerun.loop.console import Console
from stagerun.models.probe import check_isolation
from stagerun.models.skeleton import Skeleton
from stagerun.models.source import Source
from stagerun.models.stage import Stage
from stagerun.models.weights import Restore, load_weights
from stagerun.pipeline.mesh import Mesh
from stagerun.pipeline.partition import cut_model
from stagerun.preflight import check_depth
from stagerun.spec.job import Job


@dataclass
class Setup:
    job: Job
    mesh: Mesh
    training: bool

    def __post_init__(self) -> None:
        self.console = Console(self.mesh.leads)
        if self.job.train.deterministic:
            hardware.use_deterministic_kernels()
        self.source = Source(self.job.model.name)
        self._text_config = self.source.config.get_text_config()
        check_depth(self.mesh.stages, self._text_config.num_hidden_layers, self.source.name)
        if self.training and getattr(self._text_config, "layerdrop", None):
            raise JobError(
                f"{self.source.name} skips layers at random. Set layerdrop to 0 in its config.json."
            )
        self.skeleton = Skeleton(self.source, self._dtype())

    def feeds(self) -> tuple[Feed, Feed | None]:
        """The job's rows, and those that it evaluates on."""
        data = self.job.data
        seed = self.job.train.seed if self.training and data.shuffle else None
        feed = self._feed(data.path, seed)
        return feed, self._feed(data.eval_path, None) if self.training and data.eval_path else None

    def _feed(self, path: str, seed: int | None) -> Feed:
        data = self.job.data
        end_token = self.source.end_token if self.training else None
        encoder = Encoder(data, self.source.tokenizer, self._text_config.vocab_size, end_token)
        fit = Fit(min(data.micro_tokens, self.source.max_positions or data.micro_tokens), str(data.overlong))
        corpus = Corpus(path, encoder, fit)
        if not corpus.tally.labels:
            raise JobError(
                f"{path} has no labelled token in its {corpus.tally.describe()}. "
                "Check the columns, or raise data.micro_tokens."
            )
        self.console.say(f"{path}: {corpus.tally.describe()}, {corpus.tally.tokens:,} tokens")
        return Feed(corpus, data, seed)

    def cut(self, feed: Feed) -> list[range]:
        return cut_model(self.skeleton, self.mesh.stages, feed.tally.labels / feed.tally.tokens)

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
