"""Files and folders that appear whole or not at all, even if the machine loses power.

In a job, each change first confirms that the job still holds its lock.
"""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from stagerun.common.errors import JobError
from stagerun.storage import lock

PARTIAL = ".partial"


def partial(path: Path) -> Path:
    """Each job has drafts of its own, so one that lost its lock during a long write spoils no other's."""
    tag = lock.job_tag()
    return path.with_name(f"{path.name}.{tag}{PARTIAL}" if tag else path.name + PARTIAL)


def flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def publish(path: Path) -> None:
    """Flushes what was written at `partial(path)`, and renames it to `path`."""
    draft = partial(path)
    for written in [*(draft.iterdir() if draft.is_dir() else ()), draft]:
        flush(written)
    if path.is_dir():
        discard(path)
    try:
        lock.confirm()
    except JobError:
        remove_draft(draft)
        raise
    draft.replace(path)
    flush(path.parent)


@contextlib.contextmanager
def drafted(path: Path) -> Iterator[Path]:
    """A place to write a file or folder, which then becomes `path`. Several processes may write at once.

    It takes no lock and flushes nothing, so it is for what can be made again.
    """
    with tempfile.TemporaryDirectory(prefix=f".{path.name}.", dir=path.parent) as scratch:
        draft = Path(scratch) / "draft"
        yield draft
        draft.replace(path)


def open_up(file: Path) -> None:
    """safetensors makes files that only their owner can read."""
    file.chmod(file.parent.stat().st_mode & 0o666)


def write_text(path: Path, text: str) -> None:
    lock.confirm()
    partial(path).write_text(text, encoding="utf-8")
    publish(path)


def append(path: Path, data: bytes) -> None:
    """It does not flush to the disk."""
    if not path.exists():
        lock.confirm()
    with path.open("ab") as file:
        # As late as can be, since no draft stands between this write and the file.
        lock.confirm()
        file.write(data)


def discard(folder: Path) -> None:
    """Renames first, so that a half-deleted folder never bears the name of a whole one."""
    doomed = partial(folder.with_name(folder.name + ".old"))
    shutil.rmtree(doomed, ignore_errors=True)
    lock.confirm()
    folder.rename(doomed)
    shutil.rmtree(doomed)


def fresh_draft(folder: Path) -> None:
    remove_draft(partial(folder))
    lock.confirm()
    partial(folder).mkdir(parents=True)


def remove_draft(draft: Path) -> None:
    if draft.is_dir():
        shutil.rmtree(draft, ignore_errors=True)
    else:
        draft.unlink(missing_ok=True)
