"""Reads a compressed file as a stream of its plain bytes."""

import bz2
import contextlib
import gzip
import lzma
import sys
import zlib
from collections.abc import Callable, Iterator
from typing import IO, Any

from stagerun.common.errors import JobError

_OPENERS: dict[str, Callable[[IO[bytes]], Any]] = {"gz": gzip.open, "bz2": bz2.open, "xz": lzma.open}
COMPRESSIONS = (*_OPENERS, "zst", "zstd")


@contextlib.contextmanager
def unpacked(stored: IO[bytes], name: str, suffix: str | None) -> Iterator[Any]:
    if not suffix:
        yield stored
        return
    faults: tuple[type[Exception], ...] = (OSError, EOFError, zlib.error, lzma.LZMAError)
    if suffix in _OPENERS:
        opened = _OPENERS[suffix](stored)
    else:
        if sys.version_info >= (3, 14):
            from compression import zstd
        else:
            from backports import zstd
        # Large dumps are often made with `zstd --long=31`, whose window is refused by default.
        options: Any = {zstd.DecompressionParameter.window_log_max: 31}
        opened, faults = zstd.ZstdFile(stored, options=options), (*faults, zstd.ZstdError)
    try:
        with opened:
            yield opened
    except faults as error:
        # An error that has a number comes from the system, and not from the file's content.
        if getattr(error, "errno", None):
            raise
        raise JobError(f"Cannot read the data file {name}: {error}.") from None
