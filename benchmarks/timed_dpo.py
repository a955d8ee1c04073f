"""The training worker, which also prints how long its reference pass took."""

import json
import time

import torch.distributed as dist

from stagerun.apps.train import main
from stagerun.train.reference import ReferencePass

run = ReferencePass.run


def timed(reference, pipeline):
    start = time.perf_counter()
    run(reference, pipeline)
    if not dist.get_rank():
        print(json.dumps({"seconds": time.perf_counter() - start}), flush=True)


ReferencePass.run = timed
main()
