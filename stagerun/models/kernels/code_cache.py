"""Where compiled code is kept between jobs: torch's, Triton's and our own."""

import functools
import hashlib
import os
import platform
import tempfile
from pathlib import Path

_chosen: list[Path] = []


def keep_in(cache: Path) -> None:
    """A cache folder may be shared, and the code is built for one kind of CPU and run by one user."""
    from torch._inductor.runtime.cache_dir_utils import default_cache_dir

    cpu = hashlib.sha256(cpu_description().encode()).hexdigest()[:12]
    own = cache / "compiled" / f"{os.getuid()}-{cpu}"
    try:
        own.mkdir(0o700, parents=True, exist_ok=True)
    except OSError:
        return
    _chosen[:] = [own]
    # torch sets the variable to its own default when it first looks.
    if os.environ.get("TORCHINDUCTOR_CACHE_DIR") in (None, default_cache_dir()):
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(own / "inductor")
    os.environ.setdefault("TRITON_CACHE_DIR", str(own / "triton"))


def folder() -> Path:
    return _chosen[0] if _chosen else Path(_scratch().name)


@functools.cache
def cpu_description() -> str:
    """Its maker and its instruction sets."""
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    wanted = {line for line in lines if line.startswith(("vendor_id", "flags", "Features"))}
    return "\n".join([platform.machine(), *sorted(wanted)])


@functools.cache
def _scratch() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="stagerun-")
