"""A worker's first moments, before the imports that take seconds."""

import argparse
from collections.abc import Sequence

from stagerun.signals import StopSignals, die_with_launcher
from stagerun.spec.job import Kind
from stagerun.spec.reference import key_help


def enter(kind: Kind, argv: Sequence[str] | None) -> None:
    signals = StopSignals()
    die_with_launcher()
    parser = argparse.ArgumentParser(prog=f"python -m stagerun.apps.{kind}")
    add_job_arguments(parser, kind)
    parser.add_argument("--resolved", help=argparse.SUPPRESS)
    arguments = parser.parse_intermixed_args(argv)

    from stagerun.apps.worker import run_worker

    run_worker(kind, arguments, signals)


def add_job_arguments(parser: argparse.ArgumentParser, kind: Kind) -> None:
    parser.epilog = f"keys:\n{key_help(kind)}"
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    parser.add_argument("--config", help="a YAML job file")
    parser.add_argument("--model", help="hub name or folder of the model")
    parser.add_argument("--data", help="the data")
    parser.add_argument("--out", help="the run folder")
