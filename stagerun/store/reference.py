"""reference-logprobs.bin: the reference model's log-probabilities of the documents that a run trains on.

A line of JSON has the version, and a digest of the model. Records follow, such as one for each pair: a digest
of 16 bytes, each document's sum as a little-endian double, and the CRC-32 of those.
"""

import json
import struct
import zlib
from collections.abc import Mapping

from stagerun.common.errors import require_version
from stagerun.storage.lookup import storage_of
from stagerun.storage.places import Place

VERSION = 2
_CHECK = struct.Struct("<I")

Logprobs = dict[bytes, tuple[float, ...]]


def open_logprobs(path: Place, model: str, documents: int, is_unchanged: bool = False) -> Logprobs:
    """What the file holds of this model. It is cut off at a damaged record, and the rest computed again.

    Version 1 has another digest. It counts where the run's record shows that the model `is_unchanged`.
    """
    log = storage_of(path).log(path)
    with log.open() as file:
        header, line_end, records = file.read().partition(b"\n")
    try:
        about = dict(json.loads(header))
    except (ValueError, TypeError):
        about = {}
    require_version(about.get("version", VERSION), VERSION, path)
    is_ours = about.get("model") == model or (about.get("version") == 1 and is_unchanged)
    if not (is_ours and line_end):
        log.truncate(0)
        log.append(json.dumps({"version": VERSION, "model": model}).encode() + b"\n")
        return {}
    found: Logprobs = {}
    layout, whole = _layout(documents), 0
    size = layout.size + _CHECK.size
    while (record := records[whole : whole + size]) and record == _checked(record[: layout.size]):
        digest, *sums = layout.unpack(record[: layout.size])
        found[digest], whole = tuple(sums), whole + size
    log.truncate(len(header) + 1 + whole)
    return found


def append_logprobs(path: Place, logprobs: Mapping[bytes, tuple[float, ...]]) -> None:
    log = storage_of(path).log(path)
    records = (_layout(len(sums)).pack(digest, *sums) for digest, sums in logprobs.items())
    log.append(b"".join(map(_checked, records)))
    log.flush(wait=False)


def _layout(documents: int) -> struct.Struct:
    return struct.Struct(f"<16s{documents}d")


def _checked(record: bytes) -> bytes:
    return record + _CHECK.pack(zlib.crc32(record))
