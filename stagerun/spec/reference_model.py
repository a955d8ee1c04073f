"""The inference job that runs a task's reference, where that is another model."""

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
    own = {"model.name": job.reference_model("train"), "model.revision": None, "model.compile": "never"}
    return unflatten(keys | own)
