"""Builds one rank's stages of a transformers model, and loads their weights."""

from dataclasses import dataclass, replace

import transformers

from stagerun.common.errors import JobError
from stagerun.data.corpus import Corpus
from stagerun.data.images.processor import Processor
from stagerun.data.pack.batches import Feed
from stagerun.data.pack.hooks import Packing
from stagerun.data.prefixes import WORTH_SHARING, shared_by_neighbours
from stagerun.models import rotary
from stagerun.models.adapters import targets as lora_targets
from stagerun.models.context_parallel import Context
from stagerun.models.cut.selfcheck import find_route
from stagerun.models.cut.skeleton import Route, Skeleton
from stagerun.models.cut.transformers_model import TransformersRankModel
from stagerun.models.experts.share import ALL, Share
from stagerun.models.vision.feature_cache import FeatureCache
from stagerun.models.vision.parts import vision_modules
from stagerun.models.vision.tower import Tower
from stagerun.parallel.mesh import Mesh
from stagerun.planner.layout import Layout
from stagerun.runtime.backends.base import Built, announce_ranks
from stagerun.runtime.backends.opened import OpenedModel
from stagerun.runtime.backends.parallelize import Parallelizer, add_side_losses, warm_up
from stagerun.runtime.backends.planning import Placement
from stagerun.runtime.backends.sizing import longest_row
from stagerun.spec.job import Job
from stagerun.storage.digests import short_hash
from stagerun.telemetry.console import Console


@dataclass
class Builder:
    job: Job
    opened: OpenedModel
    mesh: Mesh
    console: Console
    has_own_task: bool
    """Whether the user's task takes the place of the built-in one."""
    shared: float
    """The share of a batch's tokens that repeat the start of another row."""

    def build(
        self, placement: Placement, feed: Feed, resuming: bool, captured: set[str], weights: str | None
    ) -> Built:
        """`weights` is the digest of the stored ones, if the job has taken it."""
        job, opened, mesh, layout = self.job, self.opened, self.mesh, placement.layout
        source, task, generates = opened.source, opened.heads.task, job.generates(opened.kind)
        gains_from_cache = (
            not source.processor and self._gains_from_cache(feed) and len(layout.cut) == layout.ranks
        )
        route = self._route(layout, feed, checks_cache=bool(opened.sampling) or gains_from_cache)
        skeleton = Skeleton(source.config, opened.dtype, route, opened.heads.pooling)
        budget, uses_engine = feed.short_budget or job.data.micro_tokens, generates
        if generates:
            budget = longest_row(job, feed, source.max_positions)
        elif gains_from_cache and not (route.why_no_cache or route.mixers):
            uses_engine = not rotary.rescales(skeleton.model, longest_row(job, feed, source.max_positions))
        options = layout.memory_options_of(mesh.stage)
        experts, tokens = mesh.exchange("ep"), mesh.exchange("cp")
        rank_model = TransformersRankModel(
            skeleton,
            layout.cut,
            layout.stages_of(mesh.stage),
            mesh.device,
            budget,
            sharded=job.parallel.shard and mesh.replicas > 1,
            recomputed=set(layout.layers_of(mesh.stage)[: options.recomputed]),
            gives_losses=task.head == "token losses" and not self.has_own_task,
            side_losses=add_side_losses(skeleton.model, job, opened.tuning) if opened.training else [],
            has_dropout=opened.has_dropout,
            experts=Share(experts.rank, experts.size, experts) if experts else ALL,
            context=Context(tokens) if tokens else None,
        )
        if rank_model.images and rank_model.is_first and source.processor:
            cache = self._feature_cache(source.processor, weights)
            rank_model.images.tower = Tower(skeleton.model, source.processor, cache, mesh.device)
        rank_model.head.recomputes = not task.sums_token_losses()
        # A reference model runs the packs of a training task, which takes plain losses.
        rank_model.head.top_logprobs = feed.format.task.top_logprobs()
        rank_model.head.objective = task.objective()
        if opened.sampling and task.on_policy:
            rank_model.head.temperature = opened.sampling.temperature
        what = f"{job.model.name} on {mesh.device.type} in {opened.precision}"
        if job.model.quantize != "none":
            what += f" with {job.model.quantize} weights"
        holding = announce_ranks(what, layout.describe(mesh.stage), rank_model, mesh, self.console)
        if opened.training:
            self._announce_what_trains()
        if self.shared >= WORTH_SHARING and not uses_engine:
            self._announce_sharing(rank_model)
        self.console.say("Loading the weights.")
        parallelizer = Parallelizer(
            rank_model, job, opened.kind, source, opened.tuning, mesh, self.console, placement.is_tight
        )
        parallelizer.parallelize(
            resuming, placement.flops / mesh.size, options.offload, task.uses_dropout, captured
        )
        # Passes over the cache have other kernels, which the engine tries as it starts.
        if opened.training or not uses_engine or route.why_no_cache or job.capture.on:
            warm_up(rank_model, mesh, training=False)
        return Built(rank_model, holding, uses_engine, rank_model.shares_in_training)

    def _gains_from_cache(self, feed: Feed) -> bool:
        """Whether a job that only wants log-probabilities has enough common prefixes to use the engine."""
        job, opened, rows = self.job, self.opened, feed.rows
        # A reference model runs the packs of a training task.
        is_plain_scoring = not opened.training and opened.heads.task.head == "token losses"
        is_plain_scoring &= not (feed.format.task.reference() or opened.heads.task.objective())
        if not is_plain_scoring or self.has_own_task or job.capture.on or self.mesh.dims.cp > 1:
            return False
        if feed.packing != Packing() or not isinstance(rows, Corpus) or rows.tally.outcomes["split"]:
            return False
        # A cache could be refused for its size, and packs never are.
        return not job.infer.cache_gb and shared_by_neighbours(rows) >= WORTH_SHARING

    def _feature_cache(self, processor: Processor, weights: str | None) -> FeatureCache:
        """Only training meets an image again after a while."""
        data, opened, mesh = self.job.data, self.opened, self.mesh
        if not (
            opened.training and weights and data.feature_cache_gb and self.job.model.init == "pretrained"
        ):
            return FeatureCache()
        key = [weights, processor.digest, opened.precision, mesh.device.type, transformers.__version__]
        folder = data.cache_folder() / f"features-{short_hash(key)}"
        return FeatureCache(folder, data.feature_cache_gb * 2**30, mesh.replicas)

    def _route(self, layout: Layout, feed: Feed, checks_cache: bool) -> Route:
        job, opened = self.job, self.opened
        route = Route(attention="eager")
        if opened.source.processor and not job.model.self_check:
            raise JobError("Only the self-check can find how a model takes images. Remove model.self_check.")
        if job.model.self_check:
            self.console.say("Checking a small copy of the architecture against plain transformers.")
            route = self.mesh.from_leader(lambda: self._checked_route(layout, feed, checks_cache))
        if opened.sampling and route.why_no_cache:
            self.console.say(
                "Warning: each stage runs one row at a time, and all of it again for each token, which is "
                f"slow. This model cannot use the cache: {route.why_no_cache}."
            )
        if not opened.heads.task.chunks_head():
            route = replace(route, chunks_head=False)
        if not opened.source.has_towers or job.model.init == "random":
            # The export could not copy them from the source.
            route = replace(route, towers=frozenset())
        return route

    def _checked_route(self, layout: Layout, feed: Feed, checks_cache: bool) -> Route:
        job, opened, say = self.job, self.opened, self.console.say
        sharing, divides = feed.format.task.prompt_sharing, self.mesh.dims.cp > 1
        route, why_not_packed = find_route(
            opened.source.language_config,
            layout.cut,
            opened.dtype,
            checks_cache,
            bool(sharing or self.shared >= WORTH_SHARING) and not (opened.keeps_every_token(job) or divides),
            opened.source.processor,
            divides,
        )
        if sharing:
            say(sharing.once if route.shares_prefixes else sharing.repeated)
        if why_not_packed and opened.source.is_encoder:
            say("This encoder runs a document at a time.")
        elif why_not_packed and not job.generates(opened.kind):
            say(f"Running a document at a time, since packed the model differs: {why_not_packed}.")
        return route

    def _announce_sharing(self, rank_model: TransformersRankModel) -> None:
        found = f"About {self.shared:.0%} of the tokens repeat the start of another row."
        if rank_model.shares_in_training:
            self.console.say(f"{found} A pack computes such a prefix once.")
        elif rank_model.skeleton.route.shares_prefixes:
            self.console.say(f"{found} Training computes each copy, because of dropout.")
        else:
            self.console.say(f"{found} Each copy is computed, since this model or a key rules out sharing.")

    def _announce_what_trains(self) -> None:
        opened, say = self.opened, self.console.say
        model, adapter = opened.tuning.model, opened.tuning.adapter
        of_vision = tuple(f"{name}." for name in vision_modules(model))
        if of_vision and not any(name.startswith(of_vision) for name in opened.tuning.trained):
            say("The vision tower and the projector are frozen. model.unfreeze=vision,projector trains them.")
        if adapter:
            kind, rank = "DoRA" if adapter.config.use_dora else "LoRA", self.job.model.lora.rank
            origin = f", from {opened.source.adapter}," if opened.source.adapter else ""
            say(f"{kind} of rank {rank}{origin} trains on {lora_targets.described(model, adapter.targets)}.")
            if lora_targets.refused_by_peft(model, adapter.targets):
                say("Warning: peft opens no adapter of this model's out_proj. Set model.lora.merge=true.")
        elif opened.quantization:
            say(f"The {opened.quantization.method} weights are dequantized to train, and are exported so.")
