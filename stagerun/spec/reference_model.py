"""The inference job that runs a task's reference, where that is another model."""

from stagerun.spec.job import KEYS, Job, flatten, unflatten

_OF_ITS_OWN = (
    "model.lora.",
    "model.freeze",
    "model.unfreeze",
    "model.init",
    "infer.",
    "capture.",
    "profile.",
)
# They were chosen for training, and perhaps for another model.
_OF_THE_LAYOUT = (
    "parallel.cut",
    "parallel.schedule",
    "parallel.offload",
    "parallel.recompute",
    "parallel.ep",
    "parallel.cp",
)


def reference_job(job: Job) -> Job:
    reference = job.task("train").reference()
    assert reference
    keys = {key: it for key, it in flatten(job).items() if not key.startswith(_OF_ITS_OWN + _OF_THE_LAYOUT)}
    own = {"model.name": reference.model, "model.revision": None, "model.compile": "never"}
    return unflatten(keys | own | dict(reference.keys))


def with_reference_keys(message: str, job: Job) -> str:
    """A message about that inference job, which names the keys by which this job's user steers it."""
    key = job.task("train").reference_key
    for ours in ("model.revision", "model.quantize", "parallel.pp"):
        if (theirs := f"{key.partition('.')[0]}.{ours.partition('.')[2]}") in KEYS:
            message = message.replace(ours, theirs)
    return f"{key}: {message}"
