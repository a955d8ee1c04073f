"""A job on a transformers model. It opens the model, and passes each further phase to a collaborator."""

import datetime
import json
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from stagerun.common.errors import JobError
from stagerun.data.encode.encoder import Encoder
from stagerun.data.pack.batches import Batch, Feed
from stagerun.data.pack.hooks import Packing
from stagerun.data.prefixes import WORTH_SHARING
from stagerun.data.read.provided import with_provided_rows
from stagerun.models import capture
from stagerun.models.adapters.base_digest import base_digests, require_its_base
from stagerun.models.classifier import Classifier
from stagerun.models.cut.calls import LENGTH_STEP
from stagerun.models.weights.export.exporter import Exporter
from stagerun.models.weights.opening import open_source
from stagerun.models.weights.source import ModelSource
from stagerun.models.wrappers import has_vision_tower
from stagerun.planner.workload import Workload
from stagerun.protocols import Task
from stagerun.runtime import hardware
from stagerun.runtime.backends import sizing
from stagerun.runtime.backends.base import Built, LoadedModel, ModelBackend
from stagerun.runtime.backends.building import Builder
from stagerun.runtime.backends.division import divisible
from stagerun.runtime.backends.exporting import RankExport
from stagerun.runtime.backends.heads import Heads
from stagerun.runtime.backends.opened import OpenedModel, choose_dtype
from stagerun.runtime.backends.other_model import FrozenModel, require_positions, require_same_tokenizer
from stagerun.runtime.backends.outline import Costs, outline, stored_quantization, with_keys_of
from stagerun.runtime.backends.pinning import PinnedWeights
from stagerun.runtime.backends.planning import Placement, Planning
from stagerun.runtime.open_data import encoder_for, open_feeds
from stagerun.spec.generation_config import sampling_of
from stagerun.spec.sampling import Sampling
from stagerun.store.checkpoints.format import State
from stagerun.store.folder import RunFolder
from stagerun.store.record import Resolved


class TransformersBackend(ModelBackend):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        kind, source = self.kind, open_source(self.job, self.commits)
        self.job = job = with_keys_of(source, self.job, self.training)
        hardware.avoid_cudnn_attention()
        dtype = choose_dtype(job, self.mesh, self.console)
        sampling = sampling_of(job, kind, source.generation_config) if job.samples_completions(kind) else None
        self._with_rows = with_provided_rows(job, self.code.data, self.training) if self.code.data else job
        heads = Heads(self._with_rows, kind, source, self.console, bool(self.code.task))
        self._open(source, dtype, heads, sampling)

    def _open(self, source: ModelSource, dtype: torch.dtype, heads: Heads, sampling: Sampling | None) -> None:
        job, kind = self.job, self.kind
        tuning = outline(source, job, dtype, self.training, self.began_with)
        stored = stored_quantization(source, job)
        self._opened = OpenedModel(kind, source, dtype, stored, heads, tuning, sampling)
        self._opened.fit_depth(job, self.mesh)
        self._opened.check(job, self.mesh)
        is_pretrained, reference = job.model.init == "pretrained", heads.task.reference()
        if is_pretrained:
            require_its_base(source)
        self._captured = capture.matching(job.capture.patterns, heads.running_modules(tuning.model))
        reads_again = is_pretrained and bool(not tuning.trains_all or (reference and reference.is_own_start))
        self._pinned = PinnedWeights(source, self.mesh, job.data.cache_folder(), reads_again)
        if self.training:
            # It refuses a model that cannot be exported, so it is made before any training.
            self._exporter = Exporter(source, job.model, self.mesh.device)

    @property
    def source(self) -> ModelSource:
        return self._opened.source

    @property
    def classifier(self) -> Classifier | None:
        return self._opened.heads.classifier

    @property
    def has_images(self) -> bool:
        return bool(self.source.processor)

    @property
    def format(self) -> dict[str, Any] | None:
        return recorded.model_dump() if (recorded := self.source.exported_format) else None

    @property
    def parameter_count(self) -> int:
        return self._opened.tuning.model.num_parameters()

    @property
    def digest(self) -> str:
        classifier = self.training and self.classifier
        return self.source.digest + (f"/{classifier.pooling}/{classifier.labels}" if classifier else "")

    def weights_digest(self) -> str | None:
        return self._pinned.digest

    def reference_digests(self) -> dict[str, str]:
        return self._frozen.digests() if self._frozen else {}

    @property
    def reference_source(self) -> ModelSource | None:
        return self._frozen.source if self._frozen else None

    @cached_property
    def _frozen(self) -> FrozenModel | None:
        return FrozenModel(self) if self.job.reference_model(self.kind) else None

    @property
    def resolved(self) -> Resolved:
        job, adapter = self.job, self._opened.tuning.adapter
        found = Resolved(precision=self._opened.precision, quantized=self.began_with.quantized)
        if self.training and adapter:
            found.adapted = sorted(adapter.targets)
        if self.training and self.source.adapter:
            form = {name: getattr(job.model.lora, name) for name in ("rank", "alpha", "rslora", "dora")}
            # peft allows a fractional alpha, and the key does not.
            found.adapter_keys = {f"model.lora.{name}": it for name, it in form.items() if it and it % 1 == 0}
        if sampling := self._opened.sampling:
            usual = sampling._field_defaults
            settings = {name: it for name, it in sampling._asdict().items() if it != usual[name]}
            settings["end_tokens"] = sorted(self.source.end_tokens)
            if sampling.temperature:
                settings["seed"] = job.train.seed if job.infer.seed is None else job.infer.seed
            found.sampling = json.loads(json.dumps(settings))
        return found

    def usual_task(self) -> Task:
        return self._opened.heads.task

    def inputs(self, contents: Any) -> Any:
        return self.task.inputs(contents)

    def feeds(self, began: datetime.date) -> tuple[Feed, Feed | None]:
        opened, had_images = self._opened, self.has_images
        writer, self._began = self._tokenizing_source(), began
        feed, held_out = open_feeds(
            self._with_rows, writer, self.training, self.console, began, self.code.packing
        )
        if writer is not self.source:
            require_positions("--model", self.source, writer, feed)
        if writer is not self.source and writer.processor:
            self.use_images_as(writer)
        elif self.has_images and not had_images:
            self._open(opened.source, opened.dtype, opened.heads, opened.sampling)
        data, heads = self.job.data, opened.heads
        if (data.fields or data.token_fields) and not self.code.task and feed.packing == Packing():
            self.console.say(
                "Warning: data.fields and data.token_fields change nothing by themselves. "
                "They are for a code.task or a packing function that reads them."
            )
        # The user's own task may count on the budget, and generation makes no packs.
        keeps_budget = self.training or self.code.task or self.job.generates(self.kind)
        if not keeps_budget and (short := sizing.short_pack(self.mesh)):
            feed = feed.in_short_packs(short, LENGTH_STEP)
        return heads.labelled(feed), held_out and heads.labelled(held_out, held_out=True)

    @cached_property
    def prompt_encoder(self) -> Encoder:
        return replace(
            encoder_for(self.job, self.source, self.kind, self._began), needs="prompt", end_token=None
        )

    def _tokenizing_source(self) -> ModelSource:
        if not (named := self._opened.heads.task.tokenized_by()):
            return self.source
        keys = {"model.name": named.name, "model.revision": None}
        source = open_source(self.job.with_keys(keys), self.commits)
        require_same_tokenizer(named.key, self.source, source)
        return source

    def place(
        self, feed: Feed, saved: State | None = None, steps: int | None = None, beside: float = 0
    ) -> Placement:
        """`beside` is the state of a model that will share the ranks, and has no layout yet."""
        job, mesh = sizing.with_real_packs(self.job, self.kind, feed), self.mesh
        on_gpu = any(mesh.gather(mesh.device.type != "cpu"))
        is_ruled_out = self.code.task or self._opened.has_dropout or self._opened.keeps_every_token(job)
        shared = sizing.shared_share(job, self.kind, feed) if self.training and not is_ruled_out else 0
        # The head runs for every label, and the layers only once for a shared prefix.
        labelled = min(1, feed.labelled_share / (1 - shared * (shared >= WORTH_SHARING)))
        pixels = (
            sizing.pixel_values(job, self.kind, feed, steps, self._opened.tuning) if self.has_images else 0
        )
        costs_of = Costs(self.source, self._opened.tuning, self.training, labelled, on_gpu, pixels)
        costs, long = costs_of(job), (feed.long_packs(), feed.long_held_out())
        work = Workload(
            costs,
            job,
            self.training,
            mesh.pipeline_size,
            mesh.replicas,
            *long,
            mesh.dims.ep,
            mesh.dims.cp,
            divisible(self.job, self.kind, self._opened.tuning, self.has_images),
            mesh.from_leader(feed.document_tokens),
        )
        # A stream's count of tokens is that of the rows that this rank has read so far.
        tokens = mesh.from_leader(lambda: sizing.job_tokens(job, self.kind, feed, steps))
        planning = Planning(work, mesh, self.console, costs_of, may_replicate=not (self.code.task or beside))
        planning.leave_room(beside)
        if self._frozen and self._opened.heads.task.keeps_reference():
            planning.leave_room(self._frozen.place(feed, beside=costs.resident))
        return planning.place(
            saved,
            self.job,
            self._opened.dtype,
            tokens * (costs.passes * costs.flops([1], 1) + 2 * costs.tower.work),
        )

    def seconds_at_peak(self, batch: Batch, placement: Placement) -> float | None:
        job, mesh, costs = self.job, self.mesh, placement.costs
        peak = job.train.peak_tflops or hardware.peak_tflops(mesh.comm_device, self._opened.dtype)
        if not (peak and costs) or job.task(self.kind).on_policy:
            return None
        lengths = [length for pack in batch.packs for length in pack.lengths]
        return costs.passes * costs.flops(lengths, batch.label_count) / (peak * 1e12 * mesh.size)

    def _build(self, placement: Placement, feed: Feed, resuming: bool) -> Built:
        shared = sizing.shared_share(self.job, self.kind, feed)
        builder = Builder(self.job, self._opened, self.mesh, self.console, bool(self.code.task), shared)
        built = builder.build(placement, feed, resuming, self._captured, self._pinned.digest)
        self._pinned.require_unchanged("while it was loading")
        if (adapter := self._opened.tuning.adapter) and self.job.model.init == "pretrained":
            # Each rank has only the shards that it has just read.
            require_its_base(self.source)
            for digests in self.mesh.gather(base_digests(self.source)) if self.training else ():
                adapter.base_digests.update(digests)
        return built

    def load_reference(self, feed: Feed) -> LoadedModel:
        assert self._frozen
        return self._frozen.load(feed)

    def use_images_as(self, policy: ModelSource) -> None:
        opened = self._opened
        if has_vision_tower(self.source.config):
            self.source.use_images(self.job.data.image_pixels)
        if not (
            self.source.processor
            and policy.processor
            and self.source.processor.digest == policy.processor.digest
        ):
            raise JobError(
                f"{self.source.name} does not process images as {policy.name} does. "
                "Choose a model with the same processor."
            )
        self._open(opened.source, opened.dtype, opened.heads, opened.sampling)

    def export(self, loaded: LoadedModel, weights: dict[str, Tensor], folder: RunFolder) -> None:
        export = RankExport(self._opened, loaded, self._exporter, self._pinned, self.mesh, self.console)
        export.write(self.job, weights, folder)
