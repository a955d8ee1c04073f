"""Reads a job's keys as JSON, and says whether they name parts of its model. The launch side runs it."""

import json
import sys

import torch

from stagerun.common.environment import NAMES_REFUSED
from stagerun.common.errors import JobError
from stagerun.models.adapters.choosing import tuning_for_training
from stagerun.models.classifier import Classifier
from stagerun.models.cut.skeleton import meta_model
from stagerun.models.weights.opening import open_source
from stagerun.runtime.backends.heads import make_classifier
from stagerun.runtime.backends.outline import with_keys_of
from stagerun.spec.job import unflatten


def main() -> int:
    job = unflatten(json.load(sys.stdin))
    source = open_source(job)
    if job.task("train").head == "classifier":
        make_classifier(source, source.classifier or Classifier(("0", "1")))
    model = meta_model(source.config, torch.float32)
    try:
        tuning_for_training(source, model, with_keys_of(source, job, training=True))
    except JobError as error:
        print(error)
        return NAMES_REFUSED
    return 0


if __name__ == "__main__":
    sys.exit(main())
