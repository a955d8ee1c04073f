"""For a job that does not fit: what it lacks, and the smallest changes that would make it fit."""

import bisect
import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from stagerun.common.errors import JobError
from stagerun.planner import memory
from stagerun.planner.cluster import GB, Cluster, Device
from stagerun.planner.cost_model import CostModel
from stagerun.planner.division import most_divided
from stagerun.planner.layout import Layout
from stagerun.planner.search import Planner
from stagerun.planner.workload import Workload
from stagerun.spec.job import Job, flatten, unflatten

_MOST_RANKS, _LEAST_TOKENS, _LORA_RANK = 4096, 128, 16
Keys = dict[str, Any]


def about_replicas(work: Workload, layout: Layout) -> Iterator[str]:
    """What would make a job with several replicas much faster."""
    side_by_side, packs = work.replicas // work.cp, work.job.train.microbatches
    if work.training and side_by_side > packs and not work.job.task("train").on_policy:
        yield f"A step has {packs} packs for {side_by_side} replicas. Raise train.microbatches to use all."
    if work.replicas > work.ep and not work.is_sharded and layout.offloads("optimizer"):
        yield (
            f"The replicas offload the same optimizer state. parallel.pp={work.ranks} parallel.shard=true "
            "would divide it among them."
        )


class Adviser:
    def __init__(self, planner: Planner, costs_of: Callable[[Job], CostModel]) -> None:
        self._planner, self._work, self._costs_of = planner, planner.work, costs_of

    def why_not(self, layout: Layout) -> str:
        sentences = [self._shortfall(layout)]
        if longest := max([*self._work.long_packs[:1], *self._work.long_held_out[:1]], default=0):
            sentences.append(
                f"That counts a row of {longest:,} tokens, which has a pack of its own. To hold every pack "
                "to data.micro_tokens, set data.overlong to drop, split or truncate."
            )
        devices = self._planner.cluster.devices
        # Links make no difference to what fits, and comparing orders for them takes time.
        cluster = Cluster([replace(it, flops=None) for it in devices])
        fitting = ((keys, found) for keys in self._changes() if (found := self._any_layout(keys, cluster)))
        if first := next(fitting, None):
            offloads = _offloads(first[1])
            how = ", by offloading" if offloads else ""
            sentences.append(f"The smallest change that fits these ranks{how}: {self._words(first[0])}.")
            if offloads and (other := next((keys for keys, found in fitting if not _offloads(found)), None)):
                other = {key: value for key, value in other.items() if key != "parallel.offload"}
                sentences.append(f"Without offloading, which is faster: {self._words(other)}.")
        return "\n".join([*sentences, self.fewest_ranks()])

    def fewest_ranks(self, most: int = _MOST_RANKS) -> str:
        """Advises how many ranks like the smallest would fit. Past half the depth, it doubles and shards."""
        work, cluster = self._work, self._planner.cluster
        device = replace(cluster.weakest(range(len(cluster.devices))), flops=None)
        deepest = max(1, len(work.costs.layers) // 2)

        def keys_for(ranks: int, stages: int) -> Keys:
            keys: Keys = {"parallel.pp": stages, "parallel.shard": ranks > stages}
            keys |= {
                "parallel.schedule": "auto",
                "parallel.cut": None,
                "parallel.ep": None,
                "parallel.cp": None,
            }
            if work.training:
                keys["train.microbatches"] = max(work.job.train.microbatches, 2 * ranks)
            return keys

        def fits(ranks: int, stages: int) -> bool:
            keys = keys_for(ranks, stages) | {"parallel.offload": "none"}
            changed = self._with(keys, cluster := Cluster([device] * ranks))
            return bool(changed and _fitting(changed, cluster))

        counts = range(1, min(deepest, most) + 1)
        first = bisect.bisect_left(counts, True, key=lambda ranks: fits(ranks, ranks))
        stages = 2 ** (deepest.bit_length() - 1)
        sharded = ((stages << power, stages) for power in range(1, (most // stages).bit_length()))
        found = (
            (counts[first],) * 2 if first < len(counts) else next((it for it in sharded if fits(*it)), None)
        )
        size = f"{(device.capacity or 0) / GB:.3g} GB"
        if not found:
            return (
                self._fewest_divided(device)
                or f"No layout of up to {most:,} ranks of {size} holds it without offloading."
                if most == _MOST_RANKS
                else ""
            )
        now = flatten(work.job)
        changed = {key: value for key, value in keys_for(*found).items() if value != now[key]}
        keys = f", with {self._words(changed)}" if changed else ""
        return f"The fewest ranks of {size} that hold it without offloading: {found[0]}{keys}"

    def _fewest_divided(self, device: Device) -> str:
        """With expert or context parallelism, doubling the ranks."""
        keys: Keys = {f"parallel.{it}": None for it in ("pp", "ep", "cp", "cut")}
        keys |= {"parallel.schedule": "auto", "parallel.offload": "none", "parallel.shard": True}
        for ranks in (2**power for power in range(1, _MOST_RANKS.bit_length())):
            cluster = Cluster([device] * ranks)
            plain = self._with(keys, cluster)
            divisions = most_divided(plain, cluster) if plain else ()
            if found := next((it for it in divisions if _fitting(it, cluster)), None):
                sizes = {
                    f"parallel.{name}": it for name, it in (("ep", found.ep), ("cp", found.cp)) if it > 1
                }
                return (
                    f"{ranks:,} ranks of {(device.capacity or 0) / GB:.3g} GB hold it without offloading, "
                    f"with {_typed({'parallel.pp': found.ranks} | sizes)} parallel.shard=true"
                )
        return ""

    def _shortfall(self, layout: Layout) -> str:
        planner = self._planner
        place = max(
            range(layout.ranks),
            key=lambda it: memory.overflow(planner.memory(layout, it), planner.device(layout, it)),
        )
        device, needed = planner.device(layout, place), planner.peak(layout, place)
        has, where = device.capacity or 0, ""
        if needed <= has:
            needed, has, where = planner.memory(layout, place).host, device.host_room or 0, " of host memory"
        ranks = layout.replicas_of(place, self._work.replicas)
        rank = min(ranks, key=lambda it: planner.cluster.devices[it].capacity or 0)
        return (
            f"By estimate this job does not fit. At best, rank {rank} needs {needed / GB:.2f} GB{where} for "
            f"{layout.describe(place)}, and has {has / GB:.2f}."
        )

    def _changes(self) -> Iterator[Keys]:
        """Changes of keys to try. Those that leave the results unchanged come first."""
        work, job = self._work, self._work.job
        now = flatten(job)
        unset = {"parallel.cut": None, "parallel.schedule": "auto"}
        unset |= {key: None for key in ("parallel.recompute", "parallel.offload") if now[key] is not True}
        freed: Keys = {key: value for key, value in unset.items() if now[key] != value}
        yield from ({key: value} for key, value in freed.items())
        if len(freed) > 1:
            yield freed
        if work.replicas > 1:
            yield freed | {"parallel.pp": work.ranks * work.replicas, "parallel.shard": False}
            # The key alone is refused, unless there are replicas whatever the planner chooses.
            has_replicas = (
                job.stages(work.ranks * work.replicas, len(work.costs.layers)) < work.ranks * work.replicas
            )
            yield freed | ({} if has_replicas else {"parallel.pp": work.ranks}) | {"parallel.shard": True}
        if work.generates:
            most = min(job.infer.cache_gb or 4, 4)
            yield from (freed | {"infer.cache_gb": most / share} for share in (2, 4, 8, 16))
        lossy: list[Keys] = [{}]
        if work.training and not job.model.lora.rank:
            if job.train.optimizer == "adamw":
                lossy.append({"train.optimizer": "adamw_8bit"})
            lossy.append({"model.lora.rank": _LORA_RANK})
        if job.model.quantize == "none":
            lossy.append(lossy[-1] | {"model.quantize": "nf4"})
        for keys in lossy:
            yield from (freed | keys | packs for packs in self._smaller_packs() if keys or packs)

    def _smaller_packs(self) -> Iterator[Keys]:
        job, parts = self._work.job, 2
        yield {}
        while job.data.micro_tokens // parts >= _LEAST_TOKENS and parts <= 8:
            keys = {"data.micro_tokens": job.data.micro_tokens // parts}
            if self._work.training:
                keys["train.microbatches"] = min(2**16, job.train.microbatches * parts)
            yield keys
            parts *= 2

    def _with(self, keys: Keys, cluster: Cluster) -> Workload | None:
        """None if these keys give no layout, or the weights alone cannot fit."""
        job, ranks = unflatten(flatten(self._work.job) | keys), len(cluster.devices)
        try:
            costs = self._costs_of(job)
        except JobError:
            return None
        stages, sizes = job.stages(ranks, len(costs.layers)), job.parallel
        # Most fail by their weights alone, and need no search for a cut.
        may_offload = sizes.offload != "none" and any(it.on_gpu for it in cluster.devices)
        room = sum(it.capacity or float("inf") for it in cluster.devices)
        is_too_large = not may_offload and sum(part.resident for part in costs.layers) > room
        if is_too_large or stages > len(costs.layers) or ranks // stages % sizes.least_replicas:
            return None
        return replace(
            self._work,
            costs=costs,
            job=job,
            ranks=stages,
            replicas=ranks // stages,
            ep=sizes.ep or 1,
            cp=sizes.cp or 1,
        )

    def _any_layout(self, keys: Keys, cluster: Cluster) -> Layout | None:
        """None unless the job fits with these keys, if need be with its experts or its packs divided."""
        work = self._with(keys, cluster)
        candidates = itertools.chain([work], most_divided(work, cluster)) if work else ()
        return next(filter(None, (_fitting(it, cluster) for it in candidates)), None)

    def _words(self, keys: Keys) -> str:
        now = flatten(self._work.job)
        removed = {key: now[key] for key, value in keys.items() if value in (None, "auto")}
        parts = [_typed({key: value for key, value in keys.items() if key not in removed})]
        if removed:
            parts.append(f"remove {_typed(removed)}")
        return ", and ".join(filter(None, parts))


def _fitting(work: Workload, cluster: Cluster) -> Layout | None:
    try:
        planner = Planner(work, cluster)
        return layout if planner.fits(layout := planner.choose()) else None
    except JobError:
        return None


def _typed(keys: Keys) -> str:
    return " ".join(f"{key}={str(value).lower()}" for key, value in keys.items())


def _offloads(layout: Layout) -> bool:
    return any(it.offload for it in layout.memory_options)
