"""Where compiled code is kept between jobs: torch's, Triton's and our own."""

import contextlib
import functools
import grp
import hashlib
import os
import platform
import pwd
import stat
import sys
import tempfile
from pathlib import Path

from stagerun.common.environment import default_cache

_chosen: list[Path] = []


def keep_in(cache: Path) -> None:
    """Whoever can write where compiled code is loaded from can run code as this user. So if others can
    change `cache`, it goes to the user's own cache, or else to a temporary folder."""
    from torch._inductor import config
    from torch._inductor.runtime.cache_dir_utils import default_cache_dir

    cpu = hashlib.sha256(cpu_description().encode()).hexdigest()[:12]
    wanted = (it / "compiled" / f"{os.getuid()}-{cpu}" for it in (cache, default_cache()))
    _chosen[:] = [next(filter(None, map(_private, wanted)), None) or Path(_scratch().name)]
    for variable, name in (("TORCHINDUCTOR_CACHE_DIR", "inductor"), ("TRITON_CACHE_DIR", "triton")):
        # torch sets the first to its own default when it first looks.
        given = os.environ.get(variable) if os.environ.get(variable) != default_cache_dir() else None
        own = given and _private(Path(given))
        if given and not own and os.environ.get("LOCAL_RANK", "0") == "0":
            print(f"Notice: {variable} is not used, since it is not yours alone to write.", file=sys.stderr)
        os.environ[variable] = str(own or folder() / name)
    # Precompiled headers go to torch's default folder, whatever the variable says.
    if not _private(Path(default_cache_dir())):
        config.cpp_cache_precompile_headers = False


def _private(wanted: Path) -> Path | None:
    """Creates the folder and returns its real path. None if another user can write to it or replace it."""
    real = Path(os.path.realpath(wanted))
    try:
        for each in [*reversed(real.parents), real]:
            if not each.exists():
                each.mkdir(0o700 if each == real else 0o755, exist_ok=True)
            found = each.lstat()
            # In a sticky folder, such as /tmp, no one can replace what belongs to another.
            is_guarded = each != real and found.st_mode & stat.S_ISVTX
            if found.st_uid not in (0, os.getuid()) or (_others_write(found) and not is_guarded):
                return None
    except OSError:
        return None
    return real if os.access(real, os.W_OK) else None


def _others_write(found: os.stat_result) -> bool:
    if found.st_mode & stat.S_IWOTH or not found.st_mode & stat.S_IWGRP:
        return bool(found.st_mode & stat.S_IWOTH)
    # Many systems give each user a group of their own, which may write to all that they make.
    with contextlib.suppress(KeyError):
        user, group = pwd.getpwuid(os.getuid()), grp.getgrgid(found.st_gid)
        # Containers put any user into root's group.
        return not (found.st_gid and {group.gr_name, *group.gr_mem} == {user.pw_name})
    return True


def folder() -> Path:
    return _chosen[0] if _chosen else Path(_scratch().name)


@functools.cache
def cpu_description() -> str:
    """The CPU's architecture, vendor and instruction sets."""
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    wanted = {line for line in lines if line.startswith(("vendor_id", "flags", "Features"))}
    return "\n".join([platform.machine(), *sorted(wanted)])


@functools.cache
def _scratch() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="stagerun-")
