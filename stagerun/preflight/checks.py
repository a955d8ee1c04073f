"""All the checks of a job, in order."""

from collections.abc import Callable

from stagerun.common.errors import JobError
from stagerun.preflight.data import check_data, check_same_rows, check_template
from stagerun.preflight.model import check_model, check_sharding
from stagerun.preflight.tokenizers import check_same_tokens
from stagerun.preflight.tools import check_calls
from stagerun.spec.job import Job, Kind
from stagerun.spec.lists import numbers
from stagerun.spec.origin import is_checkpoint
from stagerun.spec.reference_model import reference_job, with_reference_keys
from stagerun.store.folder import RunFolder


def check_job(job: Job, kind: Kind, ranks: range, sees: Callable[[str], bool] = lambda path: True) -> None:
    """`sees` tells whether a path means the same here as it will to the workers."""
    for count in ranks:
        check_ranks(job, count)
    config, fault = {}, None
    try:
        if job.model.name and sees(job.model.name):
            config = check_model(job, kind, ranks[-1], sees)
            check_calls(job, kind)
    except JobError as error:
        fault = error
    for data, path, held_out in job.data.sources(kind == "train"):
        if sees(path):
            check_data(
                job, data, kind, path, held_out, has_tower=bool(config.get("vision_config") or not config)
            )
    if job.data.chat_template:
        check_template(job.data.chat_template)
    if fault:
        raise fault
    if (reference := job.reference_model(kind)) and sees(reference):
        _check_reference(job, ranks, sees)
    job.task(kind).check_inputs(sees)
    if sees(job.out):
        RunFolder(job.out).check(job, kind)
        check_same_rows(job, kind, sees)


def check_ranks(job: Job, count: int) -> None:
    keys, stages = job.parallel, job.parallel.stages(count)
    if keys.least_replicas > 1 and count % (keys.least_replicas * (keys.pp or 1)):
        asked = " and ".join(
            f"parallel.{name}={it}" for name in ("pp", "ep", "cp") if (it := getattr(keys, name))
        )
        raise JobError(
            f"With {asked}, the ranks must be a multiple of {keys.least_replicas * (keys.pp or 1)}, and "
            f"there are {count}. Change that, or -j NODESxPROCS."
        )
    if count % stages:
        raise JobError(
            f"parallel.pp={stages} does not divide the {count} ranks. Change it, or -j NODESxPROCS."
        )
    if job.code.model:
        check_sharding(job, count, stages)
    for key, wanted in (("memory_gb", count), ("tflops", count), ("link_mbit", count - 1)):
        given = len(numbers(getattr(job.parallel, key)))
        if given > 1 and given != wanted:
            each = "the link from each rank to the next" if key == "link_mbit" else "each rank"
            raise JobError(
                f"parallel.{key} has {given} numbers, and the job has {count} ranks. "
                f"Give one number, or one for {each}. Write a fraction with a point, as in 3.5."
            )
    if stages > 1 and not job.model.self_check:
        raise JobError("Without the self-check a cut could be silently wrong. Set parallel.pp=1.")


def _check_reference(job: Job, ranks: range, sees: Callable[[str], bool]) -> None:
    task, other = job.task("train"), reference_job(job)
    key, reference = task.reference_key, task.reference()
    if is_checkpoint(other.model.name):
        raise JobError(f"{key} takes no checkpoint. Make a model of it with `stagerun export`.")
    # Left to itself, a model with a layout of its own gets no more stages than it has layers.
    most = 1 if reference and "parallel.pp" in reference.keys else ranks[-1]
    try:
        for count in ranks:
            check_ranks(other, count)
        check_model(other, "infer", most, sees)
    except JobError as error:
        raise JobError(with_reference_keys(str(error).replace("--model", "it"), job)) from None
    if sees(job.model.name):
        check_same_tokens(job, other, key)
