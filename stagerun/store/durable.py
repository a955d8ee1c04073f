"""Files and folders that appear whole or not at all, even if the machine loses power."""

import os
import shutil
from pathlib import Path

PARTIAL = ".partial"


def partial(path: Path) -> Path:
    return path.with_name(path.name + PARTIAL)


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
    draft.replace(path)
    flush(path.parent)


def open_up(file: Path) -> None:
    """safetensors makes files that only their owner can read."""
    file.chmod(file.parent.stat().st_mode & 0o666)


def write_text(path: Path, text: str) -> None:
    partial(path).write_text(text, encoding="utf-8")
    publish(path)


def discard(folder: Path) -> None:
    """Renames first, so that a half-deleted folder never bears the name of a whole one."""
    doomed = partial(folder.with_name(folder.name + ".old"))
    shutil.rmtree(doomed, ignore_errors=True)
    folder.rename(doomed)
    shutil.rmtree(doomed)


def fresh_draft(folder: Path) -> None:
    shutil.rmtree(partial(folder), ignore_errors=True)
    partial(folder).mkdir(parents=True)
