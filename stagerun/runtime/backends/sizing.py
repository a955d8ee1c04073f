"""How large a job's packs are, and how much work it has in all, for the planner."""

import torch

from stagerun.data.corpus import Corpus
from stagerun.data.pack.batches import Feed
from stagerun.data.pack.hooks import Packing
from stagerun.data.prefixes import shared_in_batches
from stagerun.models.adapters.tuning import Tuning
from stagerun.models.cut.calls import LENGTH_STEP
from stagerun.models.vision.parts import vision_modules
from stagerun.parallel.mesh import Mesh
from stagerun.spec.job import Job, Kind

# In inference, a core is as fast on a pack this long. It takes less memory, and fills the pipeline sooner.
_TOKENS_FOR_A_THREAD = 512


def short_pack(mesh: Mesh) -> int | None:
    """The tokens that keep CPU ranks busy in inference, or None with a GPU. It is a collective."""
    if not all(mesh.gather(mesh.device.type == "cpu")):
        return None
    return _TOKENS_FOR_A_THREAD * max(mesh.gather(torch.get_num_threads()))


def longest_row(job: Job, feed: Feed, max_positions: int | None) -> int:
    """In inference, with its completion."""
    length = _longest(feed)
    if job.generates("infer") and isinstance(feed.rows, Corpus):
        length = feed.rows.longest_with_completion(job.infer.max_new_tokens)
    if (episodes := feed.format.task.episodes()) and episodes.environment:
        length += episodes.result_tokens
    return min(length, max_positions or length)


def longest_in_training(feed: Feed) -> int:
    """Of the training and the held-out rows, with any completion that is sampled for them."""
    sampled = feed.job.infer.max_new_tokens if feed.format.task.on_policy else 0
    return sampled + max(_longest(it) for it in (feed, feed.held_out) if it)


def with_real_packs(job: Job, kind: Kind, feed: Feed) -> Job:
    """The job with the packs that its data gives. A budget that no pack fills must not get it refused."""
    if job.task(kind).on_policy:
        return job.task(kind).with_largest_step(job, _longest(feed))
    tokens = feed.short_budget or job.data.micro_tokens
    if isinstance(feed.rows, Corpus) and feed.packing == Packing():
        most = feed.rows.longest if job.generates(kind) else feed.rows.tally.tokens
        tokens = min(tokens, max(LENGTH_STEP, most))
    return job.model_copy(update={"data": job.data.model_copy(update={"micro_tokens": tokens})})


def shared_share(job: Job, kind: Kind, feed: Feed) -> float:
    """The share of tokens that repeat the start of a row which could be in the same pack."""
    if feed.format.needs == "prompt":
        return 0
    # Only training regroups its packs.
    packs = job.train.microbatches if kind == "train" else 1
    return shared_in_batches(feed, packs * (feed.short_budget or job.data.micro_tokens))


def pixel_values(job: Job, kind: Kind, feed: Feed, steps: int | None, tuning: Tuning) -> float:
    """The tower's input for each token of the job. A frozen tower sees an image only once."""
    of_vision = tuple(f"{name}." for name in vision_modules(tuning.model))
    is_frozen = not any(name.startswith(of_vision) for name in tuning.trained)
    once = feed.rows.tally.tokens / max(1, job_tokens(job, kind, feed, steps))
    return feed.pixel_values_for_a_token() * (min(1, once) if is_frozen and not job.data.streaming else 1)


def job_tokens(job: Job, kind: Kind, feed: Feed, steps: int | None) -> int:
    """Roughly. Completions are taken to reach half their limit. Inference has no steps."""
    tally, keys = feed.rows.tally, job.infer
    if not steps:
        new = tally.rows * keys.samples * keys.max_new_tokens // 2 if job.generates(kind) else 0
        return tally.tokens + new
    in_a_step = job.train.microbatches * job.data.micro_tokens
    if job.task(kind).on_policy:
        return steps * in_a_step // 2
    # A step ends with its epoch, however many packs it may have.
    return steps * (in_a_step if job.data.streaming else min(in_a_step, tally.tokens))


def _longest(feed: Feed) -> int:
    return max(it.rows.longest for it in feed.sets().values() if isinstance(it.rows, Corpus))
