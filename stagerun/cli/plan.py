"""`stagerun plan`: how a job would be laid out, and what it would need, from the model's config alone."""

import datetime
from collections.abc import Collection, Iterator
from dataclasses import replace

import torch

from stagerun.common.errors import JobError
from stagerun.data.pack.batches import Feed
from stagerun.data.stream import Stream
from stagerun.models.adapters import targets as lora_targets
from stagerun.models.weights.opening import open_source
from stagerun.planner import cards, timing
from stagerun.planner.advice import Adviser, about_replicas
from stagerun.planner.cluster import GB, Cluster, Device
from stagerun.planner.division import divided_to_fit
from stagerun.planner.layout import SLOW_GENERATION, Layout
from stagerun.planner.replicas import with_fewest_stages
from stagerun.planner.search import Planner
from stagerun.planner.workload import Workload
from stagerun.preflight.checks import check_ranks
from stagerun.preflight.model import checked_stages
from stagerun.runtime import hardware
from stagerun.runtime.backends.division import divisible
from stagerun.runtime.backends.heads import Heads, make_classifier
from stagerun.runtime.backends.other_model import frozen_job
from stagerun.runtime.backends.outline import Costs, outline, stored_quantization, with_keys_of
from stagerun.runtime.default_keys import chosen_keys
from stagerun.runtime.open_data import open_feeds
from stagerun.spec.job import KEYS, Job, flatten
from stagerun.spec.origin import with_model_behind_checkpoint
from stagerun.spec.reference_model import reference_job
from stagerun.spec.resuming import keys_with_values
from stagerun.spec.sampling import ROWS_IN_FLIGHT
from stagerun.telemetry.console import Console

_MB = 2**20


class JobPlan:
    def __init__(
        self,
        job: Job,
        training: bool,
        cluster: Cluster,
        has_bf16: bool,
        given: Collection[str] = (),
        rows: Feed | None = None,
        beside: float = 0,
    ) -> None:
        """For a frozen model: `rows` are training's, and `beside` is the state of the trained model."""
        self._given = given
        job = with_model_behind_checkpoint(job)
        self._source = source = open_source(job)
        job = with_keys_of(source, job, training)
        self._job, self._training, self._cluster = job, training, cluster
        self._bf16 = job.model.precision == "bf16" or (job.model.precision == "auto" and has_bf16)
        if not training:
            Heads(job, "infer", source, Console(speaks=False))
        elif source.classifier and job.task("train").head == "classifier":
            make_classifier(source, source.classifier)
        first = rows or (self._first_rows() if job.data.path or job.data.mix else None)
        tuning = outline(source, job, torch.bfloat16 if self._bf16 else torch.float32, training)
        self._model, self._adapter, self._trained = tuning.model, tuning.adapter, tuning.trained
        self._labelled = first.labelled_share if first else 1.0
        self._on_policy = training and job.task("train").on_policy
        if self._on_policy:
            self._job = job = job.task("train").with_largest_step(job, _longest_prompt(job, first))
        self._quantization = stored_quantization(source, job)
        pixels = first.pixel_values_for_a_token() if first and source.processor else 0
        costs_of = Costs(source, tuning, training, self._labelled, cluster.devices[0].on_gpu, pixels)
        ranks = len(cluster.devices)
        costs = costs_of(job)
        stages = checked_stages(job, ranks, len(costs.layers), job.model.name)
        sizes = job.parallel.ep or 1, job.parallel.cp or 1
        limits = divisible(job, "train" if training else "infer", tuning, bool(source.processor))
        self._work = Workload(
            costs,
            job,
            training,
            stages,
            ranks // stages,
            first.long_packs() if first else (),
            (),
            *sizes,
            limits,
            first.document_tokens() if first else job.data.micro_tokens,
        )
        self._frozen: JobPlan | None = None
        left = cluster.without(beside)
        if training and job.reference_model("train"):
            stays = job.task("train").keeps_reference()
            other = frozen_job(job, open_source(reference_job(job)), ranks, stages)
            self._frozen = JobPlan(other, False, cluster, has_bf16, (), first, costs.resident * stays)
            if stays:
                left = cluster.without(self._frozen._planner.used(self._frozen._planner.choose()))
        if not (job.code.task or beside):
            self._work = with_fewest_stages(self._work, left)
        self._work = divided_to_fit(self._work, left)
        self._rows, self._cluster = rows, left
        self._planner: Planner = Planner(self._work, left)
        self._adviser = Adviser(self._planner, costs_of)

    def show(self) -> bool:
        """Returns whether the job fits."""
        fits = True
        if self._frozen:
            task = self._job.task("train")
            when = (
                "stays beside the trained one. Each has what the other leaves"
                if task.keeps_reference()
                else "runs first, and then leaves"
            )
            print(f"The model of {task.reference_key} {when}.\n")
            fits = self._frozen.show()
            print()
        layout = self._planner.choose()
        paragraphs = [self._heading(), *self._notes(), "\n".join(self._table(layout))]
        paragraphs.append("\n".join([*self._pipeline(layout), *self._replicas(layout), *self._speed(layout)]))
        if self._work.generates and layout.offloads("weights"):
            paragraphs.append(SLOW_GENERATION)
        if self._planner.fits(layout):
            paragraphs += about_replicas(self._work, layout)
        if layout.stays_gathered:
            paragraphs.append("There is room to keep the layers gathered, so FSDP sums once a step.")
        if any(device.capacity for device in self._cluster.devices):
            paragraphs.append(self._verdict(layout))
        print("\n\n".join(filter(None, paragraphs)))
        return fits and self._planner.fits(layout)

    def _heading(self) -> str:
        job, work = self._job, self._work
        rows = job.task("train" if self._training else "infer").row_format()
        has_share = rows.needs == "labels" and not rows.task.prompt_sharing
        labelled = f", {self._labelled:.0%} of the tokens labelled" if has_share else ""
        sharded = " (sharded)" if job.parallel.shard else ""
        divided = "".join(
            f" parallel.{name}={size}." for name, size in (("ep", work.ep), ("cp", work.cp)) if size > 1
        )
        each = f"{work.packs} pack{'s' * (work.packs > 1)} of {job.data.micro_tokens:,} tokens"
        if self._work.generates:
            each = f"up to {job.infer.rows_in_flight or ROWS_IN_FLIGHT} rows in flight"
            if not job.infer.rows_in_flight and any(it.on_gpu for it in self._cluster.devices):
                each += ", or more if memory is left"
            each += ". Activations include the largest cache"
        return (
            f"{job.model.name}: {self._model.num_parameters():,} parameters in "
            f"{self._precision()}{labelled}\n"
            f"Pipeline ranks: {work.ranks}. Replicas{sharded}: {work.replicas}, each with {each}.{divided}"
        )

    def _precision(self) -> str:
        plain, keys = "bf16" if self._bf16 else "fp32", self._job.model
        stored = self._quantization and f"{self._quantization.bits} bits ({self._quantization.method})"
        if stored and self._training and not self._adapter:
            return f"{plain}, dequantized from {stored}"
        if keys.quantize != "none":
            return f"{keys.quantize} and {plain}"
        return f"{stored} and {plain}" if stored else plain

    def _notes(self) -> Iterator[str]:
        if self._source.processor:
            count = self._work.costs.tower.parameters
            yield f"The first stage has the vision tower, of {count:,} parameters. Each image counts as new."
        elif self._source.has_towers:
            yield "Without images in the rows only the text model runs, and no rank holds a tower."
        if self._work.generates:
            yield (
                f"Every prompt counts with data.micro_tokens={self._job.data.micro_tokens} here. "
                "The job goes by its longest, and so may need less memory and fewer stages."
            )
        if self._work.long_packs:
            yield (
                f"Among the first rows, the longest takes {self._work.long_packs[0]:,} tokens, in a pack of "
                "its own. The job goes by the longest of all, and so may need more memory."
            )
        if self._training and not self._on_policy and self._job.data.path and self._has_usual_step:
            yield "With the batch keys unset, a small set gets smaller steps, which `stagerun data` shows."
        if self._on_policy:
            yield "This is a step in which every reply reaches infer.max_new_tokens. Generating is not timed."
        knows_memory = all(device.capacity for device in self._cluster.devices)
        if not (self._training or self._job.parallel.pp or knows_memory) and self._work.ranks > 1:
            yield "If its ranks have the room, the job runs replicas. parallel.memory_gb plans for that."
        if self._adapter and self._training:
            count = sum(layer.added for layer in self._work.costs.layers)
            adapted = lora_targets.described(self._model, self._adapter.targets)
            yield f"LoRA has {count:,} parameters. It trains on {adapted}."
        if self._training and (self._job.model.freeze or self._job.model.unfreeze):
            count = sum(it.numel() for name, it in self._model.named_parameters() if name in self._trained)
            yield f"Of the model's own parameters, {count:,} train."

    def _table(self, layout: Layout) -> Iterator[str]:
        planner, places = self._planner, range(layout.ranks)
        ranks = [",".join(map(str, layout.replicas_of(place, self._work.replicas))) for place in places]
        ranks = [it if len(it) < 16 else f"{it.partition(',')[0]},..." for it in ranks]
        names = [""] * (layout.ranks + 1)
        if self._has_unlike_devices:
            devices = [planner.device(layout, place) for place in places]
            names = [f"  {it.name}, {(it.capacity or 0) / GB:,.1f} GB" for it in devices] + ["  device"]
        rank_width, name_width = max(4, *map(len, ranks)), max(map(len, names))
        yield (
            f"{'rank':>{rank_width}}{names[-1]:{name_width}} {'parameters':>11} {'state GB':>9} "
            f"{'activations':>12} {'peak GB':>8}  layers"
        )
        for place in places:
            count = sum(
                part.parameters
                for parts in (*self._work.parts(layout, place), self._work.experts(layout, place))
                for part in parts
            )
            memory = planner.memory(layout, place)
            host = f", {memory.host / GB:.1f} GB on the host" if memory.host else ""
            yield (
                f"{ranks[place]:>{rank_width}}{names[place]:{name_width}} {count / 1e6:10,.1f}M "
                f"{memory.state / GB:9.2f} {memory.activations / GB:12.2f} "
                f"{planner.peak(layout, place) / GB:8.2f}  {layout.describe(place)}{host}"
            )

    def _pipeline(self, layout: Layout) -> Iterator[str]:
        if layout.ranks == 1:
            return
        why = f" ({layout.reason})" if layout.reason else ""
        yield f"Schedule: {layout.schedule.name if self._training else 'forward only'}{why}"
        few_packs = self._training and not self._on_policy and self._work.packs < 2 * layout.ranks
        advice = ". A higher train.microbatches would lower that" if few_packs else ""
        yield f"Idle: {min(0.99, self._planner.idle_share(layout)):.0%} of the time{advice}"
        megabytes = timing.pack_bytes(self._work) / _MB
        text = f"Traffic: {megabytes:,.1f} MB a pack between two stages"
        if self._training:
            step = megabytes * self._work.packs * layout.schedule.stages_per_rank
            text += f", and {_rounded(step)} MB a step each way between neighbouring ranks"
        if tied := timing.tied_bytes(self._work, layout):
            text += f". The first and last also exchange about {_rounded(tied / _MB)} MB of the tied table"
        yield text
        if layout.through_host:
            yield "The links are slow, so packs cross them through host memory while the GPUs compute."

    def _replicas(self, layout: Layout) -> Iterator[str]:
        if size := max(timing.replica_bytes(self._work, layout, place) for place in range(layout.ranks)):
            yield f"Between replicas: up to {_rounded(size / _MB)} MB a step from each rank"
        each = [timing.exchange_bytes(self._work, layout, place) for place in range(layout.ranks)]
        for what, sizes in zip(
            ("To the experts and back", "Around attention"), zip(*each, strict=True), strict=True
        ):
            if max(sizes):
                yield f"{what}: up to {_rounded(max(sizes) / _MB)} MB a pack from each rank"

    def _speed(self, layout: Layout) -> Iterator[str]:
        work = self._work
        if (
            work.generates
            or self._on_policy
            or not all(it.flops for it in self._cluster.devices)
            or not self._planner.fits(layout)
        ):
            return
        packs = self._job.train.microbatches if self._training else work.packs * work.replicas // work.cp
        step_tokens = packs * self._job.data.micro_tokens
        rate = step_tokens / self._planner.step_seconds(layout)
        tokens = self._job_tokens(step_tokens)
        what = f"the job's {tokens:,} tokens" if tokens else "a billion tokens"
        hours = (tokens or 1e9) / rate / 3600
        duration = f"{_rounded(hours)} hours" if hours >= 0.01 else "under a minute"
        yield f"Speed: about {_rounded(rate)} tokens/s, or {duration} for {what}"
        if len({it.node for it in self._cluster.devices}) > 1 and not self._cluster.links:
            yield "That takes the links between the nodes to be fast. parallel.link_mbit gives their rate."

    def _verdict(self, layout: Layout) -> str:
        if not self._planner.fits(layout):
            return self._adviser.why_not(layout)
        if self._has_unlike_devices or self._work.ep * self._work.cp > 1:
            return "This fits."
        devices = self._cluster.devices
        fewest = self._adviser.fewest_ranks(len(devices))
        return f"This fits in {(devices[0].capacity or 0) / GB:.4g} GB a rank. {fewest}".rstrip()

    @property
    def _has_usual_step(self) -> bool:
        keys = flatten(self._job)
        return any(keys[it] == KEYS[it].default for it in ("train.microbatches", "data.micro_tokens"))

    @property
    def _has_unlike_devices(self) -> bool:
        return len({(device.name, device.capacity) for device in self._cluster.devices}) > 1

    def _job_tokens(self, step_tokens: int) -> int | None:
        """Counting them tokenizes the data, into the cache that the job will use."""
        job = self._job
        if self._training and job.train.steps:
            return job.train.steps * step_tokens
        if self._rows or not (job.data.path or job.data.mix):
            return None
        feed = self._feed(job)
        if not self._training:
            return feed.rows.tally.tokens
        chosen = chosen_keys(job, feed, keys_with_values(self._given))
        return round(feed.rows.tally.tokens * chosen.get("train.epochs", job.train.epochs))

    def _first_rows(self) -> Feed:
        """As a stream, so that nothing waits for the whole set to be tokenized."""
        keys, no_evaluation = self._job.data, {"eval_path": None, "eval_fraction": None}
        mix = keys.mix and {name: {"weight": 1} | own | no_evaluation for name, own in keys.mix.items()}
        data = keys.model_copy(update={"streaming": True, "mix": mix} | no_evaluation)
        return self._feed(self._job.model_copy(update={"data": data}))

    def _feed(self, job: Job) -> Feed:
        return open_feeds(
            job, self._source, self._training, Console(speaks=False), datetime.date.today(), {}
        )[0]


def plan(
    job: Job, training: bool, nodes: list[int] | None, gpus: str | None, given: Collection[str] = ()
) -> bool:
    """`nodes` has the ranks of each node, and `gpus` names the cards. Returns whether the job fits."""
    if job.code.model:
        raise JobError("stagerun plan works from a transformers config, which code.model lacks.")
    names = cards.named_cards(gpus) if gpus is not None else []
    nodes = nodes or [len(names) or 2]
    node_of = [node for node, size in enumerate(nodes) for _ in range(size)]
    if names and len(names) != len(node_of):
        raise JobError(
            f"--gpus names {len(names)} cards, and -j has {len(node_of)} ranks. Each rank takes one."
        )
    if names and job.device == "cpu":
        raise JobError("--gpus plans for GPUs. Remove it, or device=cpu.")
    check_ranks(job, len(node_of))
    job.task("train" if training else "infer").check_inputs(lambda _: True)
    devices = list(map(cards.device_of, names, node_of)) or _like_this_machines(job, nodes)
    on_gpu = devices[0].on_gpu
    cluster = Cluster(devices, uses_nccl=on_gpu).with_keys(job.parallel, range(len(devices)))
    if cluster.links and not cluster.devices[0].flops:
        raise JobError(
            "To weigh parallel.link_mbit against the ranks' speed, give --gpus or parallel.tflops too."
        )
    has_bf16 = (
        all(cards.CARDS[name].has_bf16 for name in names)
        if on_gpu
        else hardware.has_bf16(torch.device("cpu"))
    )
    return JobPlan(job, training, cluster, has_bf16, given).show()


def _longest_prompt(job: Job, first_rows: Feed | None) -> int:
    """Without data, the longest that a pack allows."""
    sets = [it.rows for it in first_rows.sets().values()] if first_rows else []
    lengths = [len(it) for rows in sets if isinstance(rows, Stream) for it in rows.head]
    limit = job.data.micro_tokens - job.infer.max_new_tokens
    return min(limit, max(lengths, default=limit))


def _like_this_machines(job: Job, nodes: list[int]) -> list[Device]:
    count = 0 if job.device == "cpu" else torch.cuda.device_count()
    devices = []
    for node, size in enumerate(nodes):
        for rank in range(size):
            device = (
                Device("gpu", True, node) if count or job.device == "cuda" else Device("cpu", False, node)
            )
            if count:
                card, sharers = (
                    torch.cuda.get_device_properties(rank % count),
                    len(range(rank % count, size, count)),
                )
                device = replace(device, name=card.name, capacity=card.total_memory / sharers)
            devices.append(device)
    return devices


def _rounded(number: float) -> str:
    """To two digits, which is all that an estimate has."""
    short = float(f"{number:.2g}")
    return f"{short:,.0f}" if short >= 10 else f"{short:g}"
