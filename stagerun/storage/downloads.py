"""This machine's cache of files from buckets, and its scratch space for uploads."""

import atexit
import contextlib
import functools
import os
import shutil
import socket
from pathlib import Path

import psutil

from stagerun.common.environment import default_cache
from stagerun.common.errors import JobError
from stagerun.storage import atomic
from stagerun.storage.bucket.client import PARALLEL_REQUESTS, PART_BYTES, Stat
from stagerun.storage.bucket.path import BucketPath
from stagerun.storage.digests import lease, short_hash
from stagerun.storage.retries import Changed

FOLDER, SOURCE = "buckets", ".source"
"""The folder in the cache, and a file in each entry that has its URL and dates its last use."""
_cache: Path | None = None


def keep_in(cache: Path) -> None:
    global _cache
    _cache = cache


def entry_for(source: BucketPath, content: object) -> Path:
    """A folder for copies from `source`. `content` identifies their version, as an ETag does."""
    folder = _root() / short_hash([str(source), content])
    folder.mkdir(parents=True, exist_ok=True)
    (folder / SOURCE).write_text(str(source), encoding="utf-8")
    return folder


def local_copy(path: BucketPath, stat: Stat | None = None) -> Path:
    stat = stat or path.stat()
    return fetched(path, stat, entry_for(path, stat.etag) / path.name)


def local_folder(folder: BucketPath) -> Path:
    files = folder.files()
    entry = entry_for(folder, {name: stat.etag for name, stat in files.items()})
    for name, stat in files.items():
        fetched(folder / name, stat, entry / name)
    return entry


def fetched(path: BucketPath, stat: Stat, target: Path) -> Path:
    """One of a machine's processes downloads it, while the others wait."""
    if not _is_whole(target, stat):
        target.parent.mkdir(parents=True, exist_ok=True)
        with lease(target.with_name(f".{target.name}.lock")):
            if not _is_whole(target, stat):
                for remains in target.parent.iterdir():
                    if remains.is_dir() and remains.name.rpartition(".")[0] == f".{target.name}":
                        shutil.rmtree(remains, ignore_errors=True)
                with atomic.drafted(target) as draft:
                    download(path, stat, draft)
                    atomic.fsync(draft)
    return target


def download(path: BucketPath, stat: Stat, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        with target.open("wb") as file:
            at_once = min(max(1, stat.st_size), PARALLEL_REQUESTS * PART_BYTES)
            shutil.copyfileobj(path.reader(stat), file, at_once)
    except (Changed, FileNotFoundError):
        raise JobError(
            f"{path} changed while the job was reading it. Put the original back, and run the same command."
        ) from None


def scratch() -> Path:
    """A folder of this process's own. Those of this machine's dead processes are removed."""
    folder = _scratch(_root(), os.getpid())
    # `stagerun cache --prune` may have removed it.
    folder.mkdir(parents=True, exist_ok=True)
    return folder


@functools.cache
def machine() -> str:
    """The same for all processes that can see each other's ids."""
    namespace = ""
    with contextlib.suppress(OSError):
        namespace = Path("/proc/sys/kernel/random/boot_id").read_text() + os.readlink("/proc/self/ns/pid")
    return short_hash([socket.gethostname(), namespace])


def is_alive(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@functools.cache
def _scratch(root: Path, pid: int) -> Path:
    folder = root / f".{machine()}.{pid}"
    for other in root.glob(f".{machine()}.*"):
        if other == folder or not is_alive(int(other.suffix[1:])):
            shutil.rmtree(other, ignore_errors=True)
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder


def _root() -> Path:
    return (_cache or default_cache()) / FOLDER


def _is_whole(file: Path, stat: Stat) -> bool:
    return file.is_file() and file.stat().st_size == stat.st_size
