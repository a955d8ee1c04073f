"""The training worker, which also prints how long its reference pass took."""

import json
import time

import torch.distributed as dist

from stagerun.apps.train import main
from stagerun.train.reference import ScoredAhead

run = ScoredAhead.score_missing


def timed(reference, model):
    start = time.perf_counter()
    run(reference, model)
    if not dist.get_rank():
        print(json.dumps({"seconds": time.perf_counter() - start}), flush=True)


ScoredAhead.score_missing = timed
main()
