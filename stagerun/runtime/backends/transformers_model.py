"""A job on a transformers model: its checks, its cut, its stages, and its export."""

import datetime
import json
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.torch_version import TorchVersion

from stagerun.common.errors import JobError
from stagerun.data.corpus import Corpus
from stagerun.data.pack.batches import Batch, Feed
from stagerun.data.pack.hooks import Packing
from stagerun.data.prefixes import shared_share
from stagerun.data.read.provided import with_provided_rows
from stagerun.models import capture, rotary
from stagerun.models.adapters import targets as lora_targets
from stagerun.models.adapters.base_digest import base_digests, require_its_base
from stagerun.models.adapters.switching import remove_dropout
from stagerun.models.classifier import Classifier
from stagerun.models.cut.selfcheck import find_route
from stagerun.models.cut.skeleton import Route, Skeleton, find_layers
from stagerun.models.cut.transformers_model import LENGTH_STEP, TransformersRankModel
from stagerun.models.experts.routers import Routers
from stagerun.models.families.base import family_losses
from stagerun.models.quantization.packed import bitsandbytes_kernels
from stagerun.models.side_loss import SideLoss
from stagerun.models.weights.export.exporter import Exporter
from stagerun.models.weights.opening import open_source
from stagerun.parallel.sharding import whole
from stagerun.planner.layout import Layout
from stagerun.planner.workload import Workload
from stagerun.preflight.model import check_depth
from stagerun.protocols import Task
from stagerun.runtime import hardware
from stagerun.runtime.backends.base import ModelBackend
from stagerun.runtime.backends.heads import Heads
from stagerun.runtime.backends.outline import Costs, outline, stored_quantization, with_keys_of
from stagerun.runtime.backends.parallelize import Parallelizer
from stagerun.runtime.backends.planning import Placement, Planning
from stagerun.runtime.open_data import open_feeds
from stagerun.spec.generation_config import sampling_of
from stagerun.spec.job import Kind
from stagerun.storage.digests import full_digests
from stagerun.storage.places import Place
from stagerun.store.checkpoint import State
from stagerun.store.folder import RunFolder
from stagerun.store.model import export_adapter, export_model, training_in
from stagerun.store.record import Resolved
from stagerun.tasks.rl.packing import with_largest_step

# In inference, a core is as fast on a pack this long. It takes less memory, and fills the pipeline sooner.
_TOKENS_FOR_A_THREAD = 512
# Packs have faster attention than the cache has, so scoring shares prefixes only if that spares so much.
_WORTH_SHARING = 0.2


class TransformersBackend(ModelBackend):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.source = open_source(self.job, self.commits)
        self.job = job = with_keys_of(self.source, self.job, self.training)
        if self.training and getattr(self.source.config.get_text_config(), "layerdrop", None):
            raise JobError(
                f"{self.source.name} skips layers at random. Set layerdrop to 0 in its config.json."
            )
        self._quantization = stored_quantization(self.source, job)
        if job.model.quantize == "nf4" or (
            self._quantization and self._quantization.method == "bitsandbytes"
        ):
            bitsandbytes_kernels()
        hardware.avoid_cudnn_attention()
        self._dtype = self._choose_dtype()
        self._pinned_weights: str | None = None
        self._kind: Kind = "train" if self.training else "infer"
        self._sampling = None
        if job.draws_replies(self._kind):
            self._sampling = sampling_of(job, self._kind, self.source.generation_config)
        self._with_rows = with_provided_rows(job, self.code.data, self.training) if self.code.data else job
        self._heads = Heads(self._with_rows, self._kind, self.source, self.console, bool(self.code.task))
        self._tuning = outline(self.source, job, self._dtype, self.training, self.began_with)
        self._outline, self._adapter = self._tuning.model, self._tuning.adapter
        self._check_sharding()
        if job.model.init == "pretrained":
            require_its_base(self.source)
        self._captured = capture.matching(job.capture.patterns, self._heads.running_modules(self._outline))
        self.caches = False
        """Whether generation keeps keys and values. It is known once the model is built."""
        check_depth(self.mesh.pipeline_size, len(find_layers(self._outline)[1]), self.source.name)
        self._exporter = Exporter(self.source, job.model, self.mesh.device) if self.training else None

    @property
    def digest(self) -> str:
        classifier = self.training and self.classifier
        return self.source.digest + (f"/{classifier.pooling}/{classifier.labels}" if classifier else "")

    @property
    def resolved(self) -> Resolved:
        found = Resolved(precision=self._precision, quantized=self.began_with.quantized)
        if self.training and self._adapter:
            found.adapted = sorted(self._adapter.targets)
        if self.training and self.source.adapter:
            form = {name: getattr(self.job.model.lora, name) for name in ("rank", "alpha", "rslora", "dora")}
            # peft allows a fractional alpha, and the key does not.
            found.adapter_keys = {f"model.lora.{name}": it for name, it in form.items() if it and it % 1 == 0}
        if sampling := self._sampling:
            usual = sampling._field_defaults
            settings = {name: it for name, it in sampling._asdict().items() if it != usual[name]}
            settings["end_tokens"] = sorted(self.source.end_tokens)
            if sampling.temperature:
                settings["seed"] = self.job.train.seed if self.job.infer.seed is None else self.job.infer.seed
            found.sampling = json.loads(json.dumps(settings))
        return found

    @property
    def kept_plain(self) -> frozenset[str]:
        return self._tuning.kept_plain

    def keep_plain(self, names: frozenset[str]) -> None:
        """Before it is built: these weights are not to be quantized."""
        self._tuning = replace(self._tuning, unquantized=names)

    def pin_weights(self) -> str | None:
        self._pinned_weights = self._hash_weights()
        return self._pinned_weights

    @property
    def classifier(self) -> Classifier | None:
        return self._heads.classifier

    @property
    def format(self) -> dict[str, Any] | None:
        return recorded.model_dump() if (recorded := self.source.exported_format) else None

    @property
    def parameter_count(self) -> int:
        return self._outline.num_parameters()

    def usual_task(self) -> Task:
        return self._heads.task

    def seconds_at_peak(self, batch: Batch) -> float | None:
        job, mesh = self.job, self.mesh
        if job.reinforces(self._kind):
            return None
        peak = job.train.peak_tflops or hardware.peak_tflops(mesh.comm_device, self._dtype)
        lengths = [length for pack in batch.packs for length in pack.lengths]
        return peak and self._flops(lengths, batch.label_count) / (peak * 1e12 * mesh.size)

    def longest_row(self, feed: Feed) -> int:
        """With its reply."""
        assert isinstance(feed.rows, Corpus)
        length = feed.rows.longest + (self.job.infer.max_new_tokens if self.job.generates(self._kind) else 0)
        return min(length, self.source.max_positions or length)

    def batch_tokens(self) -> int:
        """The most tokens of prompts in one batch of the ring. It is a collective."""
        budget = self.job.data.micro_tokens
        return min(budget, self._short_pack() or budget)

    def feeds(self, began: datetime.date) -> tuple[Feed, Feed | None]:
        feed, held_out = open_feeds(
            self._with_rows,
            self.source,
            self.training,
            self.console,
            began,
            self.code.packing,
        )
        data = self.job.data
        if (data.fields or data.token_fields) and not self.code.task and feed.packing == Packing():
            self.console.say(
                "Warning: data.fields and data.token_fields change nothing by themselves. "
                "They are for a code.task or a packing function that reads them."
            )
        # The user's own task may count on the budget, and generation makes no packs.
        keeps_budget = self.training or self.code.task or feed.format.needs == "prompt"
        if not keeps_budget and (short := self._short_pack()):
            feed = feed.in_short_packs(short, LENGTH_STEP)
        return self._heads.labelled(feed), held_out and self._heads.labelled(held_out, held_out=True)

    def inputs(self, contents: Any) -> Any:
        return self.task.inputs(contents)

    def place(self, feed: Feed, saved: State | None = None, steps: int | None = None) -> Placement:
        job, mesh = self.job, self.mesh
        on_gpu = any(mesh.gather(mesh.device.type != "cpu"))
        costs_of = Costs(self.source, self._tuning, self.training, feed.labelled_share, on_gpu)
        if job.reinforces(self._kind):
            sets = [it.rows for it in feed.sets().values() if isinstance(it.rows, Corpus)]
            job = with_largest_step(job, max(rows.longest for rows in sets))
        else:
            data = job.data.model_copy(update={"micro_tokens": self._largest_pack(feed)})
            job = job.model_copy(update={"data": data})
        self._costs = costs_of(job)
        long = feed.long_packs(), feed.long_held_out()
        work = Workload(self._costs, job, self.training, mesh.pipeline_size, mesh.replicas, *long)
        # A stream's count of tokens is that of the rows that this rank has read so far.
        flops = mesh.from_leader(lambda: self._job_flops(feed, steps, job.data.micro_tokens))
        planning = Planning(work, mesh, self.console, costs_of, may_replicate=not self.code.task)
        placement = planning.place(saved, self.job, self._dtype, flops)
        self._is_tight = placement.is_tight
        return placement

    def build(self, layout: Layout, feed: Feed, resuming: bool, steps: int | None) -> TransformersRankModel:
        job, mesh = self.job, self.mesh
        generates = job.generates(self._kind)
        shares = self._scores_shared_prefixes(feed) and len(layout.cut) == layout.ranks
        if job.model.self_check:
            self.console.say("Checking a small copy of the architecture against plain transformers.")
        route = mesh.from_leader(lambda: self._route(layout, job.draws_replies(self._kind) or shares, feed))
        if not self._heads.task.chunks_head():
            route = replace(route, chunks_head=False)
        if not self.source.has_towers or job.model.init == "random":
            # The export could not copy them from the source.
            route = replace(route, towers=frozenset())
        skeleton = Skeleton(self.source.config, self._dtype, route, self._heads.pooling)
        budget = feed.short_budget or job.data.micro_tokens
        if generates:
            budget = self.longest_row(feed)
            self.runs_in_a_ring, self.caches = True, self._can_cache(route)
        elif job.draws_replies(self._kind):
            self.caches = self._can_cache(route)
        elif shares and not (route.why_no_cache or route.mixers):
            self.runs_in_a_ring = self.caches = not rotary.rescales(skeleton.model, self.longest_row(feed))
        options = layout.memory_options_of(mesh.stage)
        self._rank_model = rank_model = TransformersRankModel(
            skeleton,
            layout.cut,
            layout.stages_of(mesh.stage),
            mesh.device,
            budget,
            sharded=job.parallel.shard and mesh.replicas > 1,
            recomputed=set(layout.layers_of(mesh.stage)[: options.recomputed]),
            gives_losses=self._heads.task.head == "token losses" and not self.code.task,
            side_losses=self._side_losses(skeleton.model) if self.training else [],
        )
        rank_model.head.recomputes = not self._heads.task.sums_token_losses()
        if self._sampling and job.reinforces(self._kind):
            rank_model.head.temperature = self._sampling.temperature
        what = f"{job.model.name} on {mesh.device.type} in {self._precision}"
        self._announce(what, layout.describe(mesh.stage), sum(p.numel() for p in rank_model.parameters()))
        self._announce_weights()
        self.console.say("Loading the weights.")
        parallelizer = Parallelizer(
            rank_model,
            job,
            self._kind,
            self.source,
            self._tuning,
            mesh,
            self.console,
            self._is_tight,
        )
        parallelizer.parallelize(resuming, self._job_flops(feed, steps, budget) / mesh.size, options.offload)
        self._require_same_weights("while it was loading")
        self._note_base()
        rank_model.capture(self._captured)
        if feed.format.shares_prompts:
            remove_dropout(rank_model)
        return rank_model

    def export(self, layout: Layout, weights: dict[str, Tensor], folder: RunFolder) -> None:
        mesh, tuning = self.mesh, self._tuning
        if mesh.leads:
            self.source.training = training_in(folder, self.job, tuning)
        if tuning.trains_all:
            return export_model(self._exporter_for(weights, layout), weights.items(), mesh, folder.model)
        if not tuning.adapter:
            weights = weights | {
                it.name: whole(weights[it.name], mesh) for it in tuning.rows if it.name in weights
            }
            return self._export_merged(weights, layout, folder.model)
        values = export_adapter(tuning, self.source, weights, mesh, folder.model)
        if self.job.model.lora.merge:
            self._export_merged(values, layout, folder.merged)

    @property
    def _precision(self) -> str:
        return "bf16" if self._dtype.itemsize == 2 else "fp32"

    def _short_pack(self) -> int | None:
        if not all(self.mesh.gather(self.mesh.device.type == "cpu")):
            return None
        return _TOKENS_FOR_A_THREAD * max(self.mesh.gather(torch.get_num_threads()))

    def _scores_shared_prefixes(self, feed: Feed) -> bool:
        job, rows = self.job, feed.rows
        if (
            self.training
            or job.infer.task != "score"
            or feed.format.shares_prompts
            or self.code.task
            or job.capture.on
        ):
            return False
        if feed.packing != Packing() or not isinstance(rows, Corpus) or rows.tally.outcomes["split"]:
            return False
        # A cache could be refused for its size, and packs never are.
        return not job.infer.cache_gb and self.mesh.from_leader(lambda: shared_share(rows)) >= _WORTH_SHARING

    def _largest_pack(self, feed: Feed) -> int:
        """For generation, the longest prompt. A budget that the data cannot fill must get no job refused."""
        budget = feed.short_budget or self.job.data.micro_tokens
        if not isinstance(feed.rows, Corpus) or feed.packing != Packing():
            return budget
        most = feed.rows.longest if feed.format.needs == "prompt" else feed.rows.tally.tokens
        return min(budget, max(LENGTH_STEP, most))

    def _announce_weights(self) -> None:
        adapter, say = self._adapter, self.console.say
        if self._quantization and self.training and not adapter:
            say(f"The {self._quantization.method} weights are dequantized to train, and are exported so.")
        if not (self.training and adapter):
            return
        adapted = lora_targets.described(self._outline, adapter.targets)
        kind, rank = "DoRA" if adapter.config.use_dora else "LoRA", self.job.model.lora.rank
        origin = f", from {self.source.adapter}," if self.source.adapter else ""
        say(f"{kind} of rank {rank}{origin} trains on {adapted}.")
        if lora_targets.refused_by_peft(self._outline, adapter.targets):
            say("Warning: peft opens no adapter of this model's out_proj. Set model.lora.merge=true.")

    def _drop_frozen_weights(self) -> None:
        """The merge reads them again, and needs their room."""
        for parameter in self._rank_model.parameters():
            if not parameter.requires_grad and not self._rank_model.sharded:
                parameter.data = parameter.new_empty(0)
        hardware.return_freed_memory()

    def _note_base(self) -> None:
        """A collective. Each rank has only the shards that it has just read."""
        if not self._adapter or self.job.model.init == "random":
            return
        require_its_base(self.source)
        for digests in self.mesh.gather(base_digests(self.source)) if self.training else ():
            self._adapter.base_digests.update(digests)

    def _exporter_for(self, trained: dict[str, Tensor], layout: Layout) -> Exporter:
        """A collective, in which each trained value counts once."""
        assert self._exporter
        mesh, is_first = self.mesh, self.mesh.replica == 0
        own = {
            name: it.to_local() if isinstance(it, DTensor) else it
            for name, it in trained.items()
            if is_first or isinstance(it, DTensor)
        }
        stages = layout.stages_of(mesh.stage) if is_first else []
        exporter = self._exporter.for_update(
            self._tuning, own, layout.cut, stages, self._precision, mesh.gather
        )
        if exporter.rounding:
            self.console.say(exporter.rounding.describe())
        return exporter

    def _export_merged(self, trained: dict[str, Tensor], layout: Layout, folder: Place) -> None:
        self._require_same_weights("since the run began to train, so the two are not merged")
        self._drop_frozen_weights()
        exporter = self._exporter_for(trained, layout)
        export_model(exporter, self._merged(exporter, trained, layout), self.mesh, folder)

    def _merged(
        self, exporter: Exporter, trained: dict[str, Tensor], layout: Layout
    ) -> Iterator[tuple[str, Tensor]]:
        """Only the first replica reads. The others give their shards of what has trained."""
        reads = self.mesh.replica == 0
        stages = layout.stages_of(self.mesh.stage) if reads or trained else []
        yield from exporter.merged_tensors(self._tuning, trained, layout.cut, stages, lambda _: reads)
        self._require_same_weights("during the merge")

    def hash_files(self, files: list[Path]) -> list[str]:
        """The ranks divide them among themselves."""
        mesh = self.mesh
        shares = mesh.gather(full_digests(files[mesh.rank :: mesh.size], self.job.data.cache_folder()))
        return [shares[number % mesh.size][number // mesh.size] for number in range(len(files))]

    def _hash_weights(self) -> str | None:
        job = self.job
        # Full training resumes from its checkpoint's weights. A hub model's digest costs nothing.
        compares = self._heads.task.compares_with_the_start()
        reads_again = job.model.init == "pretrained" and (compares or not self._tuning.trains_all)
        if not reads_again and not self.source.repo.commit:
            return None
        return self.source.weights_digest(self.hash_files)

    def _require_same_weights(self, when: str) -> None:
        """Quick, since a large file is hashed again only if it has been touched."""
        if self._pinned_weights != self._hash_weights():
            raise JobError(
                f"{self.source.name} has changed {when}. Put the original back, and run the same command."
            )

    def _check_sharding(self) -> None:
        job = self.job
        stays_packed = self._quantization and (self._adapter or not self.training)
        quantized = job.model.quantize != "none" or stays_packed
        if (
            quantized
            and job.parallel.shard
            and self.mesh.replicas > 1
            and TorchVersion(torch.__version__) < "2.13"
        ):
            raise JobError(
                f"torch {torch.__version__} cannot shard quantized weights. Upgrade it to 2.13, or remove "
                "parallel.shard."
            )

    def _side_losses(self, model: Any) -> list[SideLoss]:
        keys = self.job.train
        own = family_losses(model, keys, self._adapter.targets if self._adapter else None)
        return [Routers(model, keys.router_loss), *own] if keys.router_loss else own

    def _job_flops(self, feed: Feed, steps: int | None, budget: int) -> float:
        return self._job_tokens(feed, steps, budget) * self._flops([1], 1)

    def _job_tokens(self, feed: Feed, steps: int | None, budget: int) -> int:
        if not steps:
            tally, keys = feed.rows.tally, self.job.infer
            # Replies are taken to reach half their limit.
            replies = (
                tally.rows * keys.samples * keys.max_new_tokens // 2 if feed.format.needs == "prompt" else 0
            )
            return tally.tokens + replies
        if self.job.reinforces(self._kind):
            return steps * self.job.rl.prompts * self.job.rl.samples * self.job.infer.max_new_tokens // 2
        step_tokens = self.job.train.microbatches * budget
        if not self.job.data.streaming:
            # A step ends with its epoch, however many packs it may have.
            step_tokens = min(step_tokens, feed.rows.tally.tokens)
        return steps * step_tokens

    def _flops(self, lengths: list[int], labels: int) -> float:
        return self._costs.passes * self._costs.flops(lengths, labels)

    def _route(self, layout: Layout, checks_cache: bool, feed: Feed) -> Route:
        if not self.job.model.self_check:
            return Route(attention="eager")
        generates = self.job.generates(self._kind)
        job, config = self.job, self.source.language_config
        # Each of these needs every token of every document.
        keeps_all = (
            job.capture.on or job.model.compile == "always" or (self.training and job.train.router_loss)
        )
        repeats = feed.format.shares_prompts
        shares = repeats and not keeps_all
        route, why_not_packed = find_route(config, layout.cut, self._dtype, checks_cache, shares)
        if repeats and feed.format.needs == "labels":
            times = "once" if route.shares_prefixes else "twice"
            self.console.say(f"Each pair's prompt is computed {times}.")
        elif repeats:
            times = "once for its group" if route.shares_prefixes else "for each reply"
            self.console.say(f"In training, a prompt is computed {times}.")
        if why_not_packed and self.source.is_encoder:
            self.console.say("This encoder runs a document at a time.")
        elif why_not_packed and not generates:
            self.console.say(
                f"Running a document at a time, since packed the model differs: {why_not_packed}."
            )
        return route

    def _can_cache(self, route: Route) -> bool:
        why = route.why_no_cache
        if why:
            self.console.say(
                "Warning: each stage runs one row at a time, and all of it again for each token, which is "
                f"slow. This model cannot use the cache: {why}."
            )
        return not why

    def _choose_dtype(self) -> torch.dtype:
        asked = self.job.model.precision
        fast = all(self.mesh.gather(hardware.has_bf16(self.mesh.device)))
        if asked == "bf16" and not fast:
            self.console.say(
                "Warning: with no bf16 units here, model.precision=bf16 is many times slower than fp32."
            )
        return torch.bfloat16 if asked == "bf16" or (asked == "auto" and fast) else torch.float32
