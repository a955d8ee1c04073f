"""Reads the command line. Each command imports what it needs, so that `--help` is quick."""

import argparse
import importlib.metadata
import io
import sys
from collections.abc import Sequence
from pathlib import Path

from stagerun.apps.entry import add_job_arguments, command_from
from stagerun.common.errors import JobError
from stagerun.common.masking import mask_logs, masked
from stagerun.spec.job import KEYS, Data, Job, Kind
from stagerun.spec.key_docs import choices
from stagerun.spec.load import Command
from stagerun.spec.model_format import pinned_by, with_model_format
from stagerun.spec.nodes import ranks_of_nodes
from stagerun.spec.paths import refuse_url, require_place
from stagerun.spec.resuming import describe_kept, keys_with_values, with_kept_keys
from stagerun.storage.hub import Commits
from stagerun.storage.places import absolute, place


def _export(parser: argparse.ArgumentParser, words: Sequence[str]) -> None:
    parser.add_argument(
        "checkpoint", help="a checkpoints/step-N folder, an adapter, or a run folder for its best or newest"
    )
    parser.add_argument("out", help="a new or empty folder")
    parser.add_argument("--model", help="where the run's model or the adapter's base is, if it has moved")
    parser.add_argument(
        "--dtype",
        choices=choices(KEYS["model.export_dtype"].annotation),
        help="default: auto, or the dtype that the run named",
    )
    parser.add_argument("--merge", action="store_true", help="for LoRA, the merged model and not the adapter")
    arguments = parser.parse_args(words)
    require_place("The checkpoint", arguments.checkpoint)
    require_place("The output folder", arguments.out)
    require_place("--model", arguments.model, takes_hub_names=True)

    from stagerun.cli.export import export

    export(arguments.checkpoint, arguments.out, arguments.model, arguments.dtype, arguments.merge)


def _data(parser: argparse.ArgumentParser, words: Sequence[str]) -> None:
    add_job_arguments(parser, "train")
    parser.add_argument("--rows", type=int, default=3, help="how many rows to print")
    parser.add_argument("--infer", action="store_true", help="read the data as pipeline_infer does")
    arguments = parser.parse_intermixed_args(words)
    job, has_value = _as_resumed(arguments)

    from stagerun.cli.data import describe

    describe(job, not arguments.infer, max(0, arguments.rows), has_value)


def _as_resumed(arguments: argparse.Namespace) -> tuple[Job, set[str]]:
    """The job with the keys that its stored run keeps, if it has one, and the names of all that are set."""
    from stagerun.preflight.data import with_task_of_data
    from stagerun.preflight.stored_keys import keys_of_own_run

    kind: Kind = "infer" if arguments.infer else "train"

    def with_task(command: Command) -> Job:
        return with_task_of_data(command.job, kind, command.given, lambda _: True)

    command = command_from(
        arguments, kind, as_resumed=lambda it: with_kept_keys(with_task(it), it.given, keys_of_own_run(it))
    )
    asked, given = with_task(command), command.given
    if not (stored := keys_of_own_run(command)):
        return with_model_format(asked, kind, given, pinned_by(Commits()), print), keys_with_values(given)
    if (job := with_kept_keys(asked, given, stored)) != asked:
        print(describe_kept(asked, job))
    return job, keys_with_values(given, stored)


def _plan(parser: argparse.ArgumentParser, words: Sequence[str]) -> None:
    add_job_arguments(parser, "train")
    parser.add_argument("-j", help="NODESxPROCS, or a list such as 1x2,1x1. Default: one node, of two ranks")
    parser.add_argument(
        "--gpus", help="each rank's card, such as 2x4090,1x3090. It also sets the default of -j"
    )
    parser.add_argument("--infer", action="store_true", help="plan pipeline_infer")
    arguments = parser.parse_intermixed_args(words)
    kind: Kind = "infer" if arguments.infer else "train"
    job, given = command_from(arguments, kind, needs_data=False)
    job = with_model_format(job, kind, given, pinned_by(Commits()), print)
    nodes = None if arguments.j is None else ranks_of_nodes(arguments.j)

    from stagerun.cli.plan import plan

    if not plan(job, not arguments.infer, nodes, arguments.gpus, given):
        sys.exit(1)


def _report(parser: argparse.ArgumentParser, words: Sequence[str]) -> None:
    parser.add_argument("runs", nargs="+", help="run folders, or a sweep's folder of them")
    parser.add_argument("--out", help="default: report.html in the one folder given, or else here")
    arguments = parser.parse_intermixed_args(words)
    require_place("--out", arguments.out)
    for run in arguments.runs:
        require_place("A run folder", run)
    named = list(map(place, arguments.runs))
    given = [path for path in named if not path.is_file()] or named
    file = place(arguments.out or (given[0] if len(given) == 1 else Path()) / "report.html")

    from stagerun.report.page import write_report

    inside = [sorted((it.parent for it in path.glob("*/run.json")), key=str) or [path] for path in given]
    write_report([run for runs in inside for run in runs], file)
    print(f"The report is in {absolute(file)}")


def _runs(parser: argparse.ArgumentParser, words: Sequence[str]) -> None:
    parser.add_argument("folders", nargs="*", help="where to look, four levels deep. Default: here")
    folders = parser.parse_args(words).folders
    for folder in folders:
        require_place("A folder", folder)

    from stagerun.cli.runs import list_runs

    list_runs(list(map(place, folders or ["."])))


def _status(parser: argparse.ArgumentParser, words: Sequence[str]) -> None:
    parser.add_argument("run", help="a run folder")
    run = parser.parse_args(words).run
    require_place("A run folder", run)

    from stagerun.cli.runs import show_status

    show_status(place(run))


def _cache(parser: argparse.ArgumentParser, words: Sequence[str]) -> None:
    parser.add_argument("folder", nargs="?", help="the jobs' data.cache, if they set one")
    parser.add_argument(
        "--prune", type=float, metavar="DAYS", help="remove what no job has opened for so long"
    )
    arguments = parser.parse_args(words)
    refuse_url("The cache", arguments.folder)
    if arguments.prune is not None and not arguments.prune >= 0:
        raise JobError("--prune takes a number of days, from 0 up.")
    if arguments.folder and not Path(arguments.folder).is_dir():
        raise JobError(f"There is no folder {arguments.folder}.")

    from stagerun.cli.cache import show_cache

    show_cache(Data(cache=arguments.folder).cache_folder(), arguments.prune)


_COMMANDS = {
    "plan": (
        _plan,
        "Shows each rank's layers and memory, whether the job fits, and how long it should take.",
    ),
    "data": (_data, "Shows a job's rows, labels, lengths and packs, without loading any weight."),
    "export": (_export, "Turns a checkpoint into a Hugging Face folder, or merges an adapter into its base."),
    "runs": (_runs, "Lists run folders, with their state, step, loss, age and job."),
    "status": (_status, "Shows how far one run has come, and the time that it has left."),
    "cache": (_cache, "Shows the cache of tokenized data, and prunes it."),
    "report": (_report, "Writes one HTML page of a run, finished or not, or of several side by side."),
}


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        prog="stagerun",
        description="Looks at jobs and runs, as in `stagerun status runs/first`. `torchx run` starts them.",
        epilog="commands:\n" + "\n".join(f"  {name:8}{text}" for name, (_, text) in _COMMANDS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    version = importlib.metadata.version("stagerun")
    parser.add_argument("--version", action="version", version=f"stagerun {version}")
    parser.add_argument("command", choices=_COMMANDS)
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="see stagerun COMMAND --help")
    parsed = parser.parse_args(argv)
    mask_logs()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    # argparse's subparsers cannot mix flags with key=value words, so each command has a parser of its own.
    run, text = _COMMANDS[parsed.command]
    try:
        run(argparse.ArgumentParser(prog=f"stagerun {parsed.command}", description=text), parsed.arguments)
    except (JobError, OSError) as error:
        sys.exit(masked(f"Error: {error}"))
