"""What both entry points do around their loop: read the job, join the other ranks, report a failure."""

import argparse
import json
from collections.abc import Callable, Sequence

import torch.distributed as dist
import transformers

from stagerun.apps.failure import reported_once
from stagerun.pipeline.mesh import Mesh, World
from stagerun.preflight import check_job
from stagerun.spec.job import Job, Kind
from stagerun.spec.load import load_job
from stagerun.spec.reference import key_help


def run_worker(kind: Kind, loop: Callable[[Job, Mesh], None], argv: Sequence[str] | None) -> None:
    arguments = _parser(kind).parse_intermixed_args(argv)
    transformers.logging.disable_progress_bar()
    world = World.join()
    with reported_once(world):
        if arguments.resolved:
            job = Job.model_validate(json.loads(arguments.resolved))
        else:
            job = load_job(
                kind, arguments.overrides, arguments.config, arguments.model, arguments.data, arguments.out
            )
        check_job(job, kind, range(world.size, world.size + 1))
        loop(job, Mesh(world, job))
        dist.destroy_process_group()


def _parser(kind: Kind) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog=f"python -m stagerun.apps.{kind}",
        epilog=f"keys:\n{key_help(kind)}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    parser.add_argument("--config", help="a YAML job file")
    parser.add_argument("--model", help="hub name or folder of the model")
    parser.add_argument("--data", help="the data file")
    parser.add_argument("--out", help="the run folder")
    parser.add_argument("--resolved", help=argparse.SUPPRESS)
    return parser
