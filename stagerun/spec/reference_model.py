"""The inference job that scores pairs with DPO's reference model."""

from stagerun.spec.job import Job, flatten, unflatten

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
_OF_THE_LAYOUT = ("parallel.cut", "parallel.schedule", "parallel.offload", "parallel.recompute")


def reference_job(job: Job) -> Job:
    keys = {key: it for key, it in flatten(job).items() if not key.startswith(_OF_ITS_OWN + _OF_THE_LAYOUT)}
    if job.train.reference:
        keys |= {"model.name": job.train.reference, "model.revision": None}
    return unflatten(keys | {"infer.task": "score", "model.compile": "never"})
