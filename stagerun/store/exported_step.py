"""Reads what a model card says of a run from its folder."""

from stagerun.models.adapters.tuning import Tuning
from stagerun.models.weights.export.training import Training
from stagerun.spec.job import Job
from stagerun.store.best import Best
from stagerun.store.folder import RunFolder, read_lines


def training_in(folder: RunFolder, job: Job, tuning: Tuning, step: int | None = None) -> Training:
    """With no `step`, that of the run's own export: its best, or else its last."""
    record = folder.read_record()
    if step is None and record and (best := Best.kept_in(folder, record)):
        step = best.step or None
    line = {"step": step or 0}
    for found in read_lines(folder.metrics) if record else ():
        if step in (None, found["step"]):
            line = found
    method = "lora" if tuning.adapter else "full" if tuning.trains_all else "partial"
    return Training.of(job, "from-scratch" if job.model.init == "random" else method, line["step"], line)
