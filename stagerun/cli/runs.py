"""`stagerun runs` and `stagerun status`: where runs stand, from their folders alone."""

import datetime
import os
import time
from collections.abc import Iterator, Sequence

from stagerun.common.errors import JobError
from stagerun.report.status import Status, duration
from stagerun.storage.places import Place, local_path
from stagerun.store.best import Best
from stagerun.store.folder import RunFolder, checkpoints_in, is_evaluated, read_lines
from stagerun.telemetry.console import printable

_DEEPEST = 4


def list_runs(folders: Sequence[Place]) -> None:
    for folder in folders:
        if not folder.is_dir():
            raise JobError(f"There is no folder {folder}.")
    rows = []
    for path in dict.fromkeys(path for folder in folders for path in _run_folders(folder, _DEEPEST)):
        try:
            status = Status(path)
        except (JobError, OSError):
            # Other tools write a run.json too.
            continue
        loss = "" if status.loss is None else f"{status.loss:.4f}"
        if status.reward is not None:
            loss = f"reward {status.reward:.4f}"
        age, job = duration(time.time() - status.changed), status.attempt.job if status.attempt else None
        cells = [printable(str(path)), status.state, status.progress, loss, printable(status.exported)]
        rows.append((status.changed, [*cells, age, job or ""]))
    if not rows:
        return print(f"There is no run folder in {', '.join(map(str, folders))}.")
    titles = ["RUN", "STATE", "STEP", "LOSS", "EXPORTED", "AGE", "JOB"]
    print_table([titles, *(row for _, row in sorted(rows))])


def show_status(path: Place) -> None:
    status = Status(path)
    print_table([[f"{title}:", printable(text)] for title, text in _facts(status) if text])


def print_table(rows: list[list[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())


def _run_folders(folder: Place, depth: int) -> Iterator[Place]:
    if (path := local_path(folder)) and not os.access(path, os.R_OK | os.X_OK):
        return
    if RunFolder(folder).is_a_run():
        yield folder
    elif depth:
        for name in sorted(inner.name for inner in folder.iterdir()):
            if not name.startswith(".") and (folder / name).is_dir():
                yield from _run_folders(folder / name, depth - 1)


def _facts(status: Status) -> Iterator[tuple[str, str | None]]:
    folder, record, attempt = status.folder, status.record, status.attempt
    yield "State", status.state
    if not record:
        return
    yield "Model", record.keys["model.name"] or record.keys["code.model"]
    yield "Job", attempt.job if attempt else None
    share = f" ({status.done / status.total:.0%})" if status.total else ""
    yield "Step" if record.kind == "train" else "Done", status.progress + share
    if status.summary:
        yield from status.summary.facts().items()
    elif status.reward is not None:
        yield "Reward", f"{status.reward:.4f}"
    elif status.loss is not None:
        yield "Loss", f"{status.loss:.4f}"
    evaluations = [line for line in read_lines(folder.metrics) if is_evaluated(line)]
    for line in evaluations[-1:]:
        names = [name for name, it in line.items() if name.startswith("eval_") and type(it) is float]
        metrics = [f"{name} {line[name]:.4f}" for name in names]
        yield "Evaluation", f"{', '.join(metrics)}, at step {line['step']}"
    if (best := Best.kept_in(folder, record)) and best.step:
        yield "Best", f"{best.goal.metric} {best.value:.4f}, at step {best.step}"
    yield "Exported", status.exported
    yield "Checkpoints", ", ".join(it.name for it in checkpoints_in(folder.checkpoints))
    yield "Elapsed", duration(status.elapsed) if status.elapsed else None
    if (left := status.seconds_left) is not None:
        end = datetime.datetime.now() + datetime.timedelta(seconds=left)
        when = f"until about {end:%a %H:%M}" if status.state == "running" else "once it runs again"
        yield "Time left", f"{duration(left)}, {when}"
    yield "Last change", f"{duration(time.time() - status.changed)} ago"
    if status.state == "failed" and attempt:
        yield "Cause", attempt.error
