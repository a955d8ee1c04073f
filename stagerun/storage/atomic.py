"""Local files and folders that appear whole or not at all, even if the machine loses power."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from stagerun.storage import lock

PARTIAL = ".partial"


def draft_of(path: Path, tag_outside_jobs: str = "") -> Path:
    """Each job has its own, so a job that lost its lock during a long write spoils no other's."""
    tag = lock.job_tag() or tag_outside_jobs
    return path.with_name(f"{path.name}.{tag}{PARTIAL}" if tag else path.name + PARTIAL)


def fsync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def writing(path: Path) -> Iterator[Path]:
    """A draft to write, which then becomes the file `path`, unless this job has lost its lock."""
    lock.confirm()
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = draft_of(path, os.urandom(4).hex())
    try:
        yield draft
        publish(draft, path)
    finally:
        remove_draft(draft)


def write_text(path: Path, text: str) -> None:
    with writing(path) as draft:
        draft.write_text(text, encoding="utf-8")


def publish(draft: Path, path: Path) -> None:
    fsync(draft)
    with set_aside(path) if path.is_dir() else contextlib.nullcontext():
        lock.confirm()
        draft.replace(path)
        fsync(path.parent)


@contextlib.contextmanager
def set_aside(folder: Path) -> Iterator[None]:
    """Frees the folder's name at once, and deletes its files when the block ends."""
    doomed = draft_of(folder.with_name(folder.name + ".old"))
    remove_draft(doomed)
    lock.confirm()
    folder.rename(doomed)
    yield
    remove_draft(doomed)


@contextlib.contextmanager
def drafted(path: Path) -> Iterator[Path]:
    """For caches: a place to write a file or folder, which then becomes `path`. No lock, and no fsync."""
    with tempfile.TemporaryDirectory(prefix=f".{path.name}.", dir=path.parent) as scratch:
        draft = Path(scratch) / "draft"
        yield draft
        draft.replace(path)


def open_up(file: Path) -> None:
    """Gives a file its folder's permissions. safetensors makes files that only their owner can read."""
    file.chmod(file.parent.stat().st_mode & 0o666)


def remove_draft(draft: Path) -> None:
    if draft.is_dir():
        shutil.rmtree(draft, ignore_errors=True)
    else:
        draft.unlink(missing_ok=True)
