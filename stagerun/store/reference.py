"""reference-logprobs.bin: the reference model's log-probabilities of each pair.

A line of JSON has the version, and a digest of the model. Records of 36 bytes follow: a pair's digest, the
two sides' sums as little-endian doubles, and the CRC-32 of those.
"""

import json
import struct
import zlib
from collections.abc import Mapping
from pathlib import Path

from stagerun.errors import require_version
from stagerun.filesystem import atomic, lock

VERSION = 1
_RECORD, _CHECK = struct.Struct("<16sdd"), struct.Struct("<I")

Logprobs = dict[bytes, tuple[float, float]]


def open_logprobs(path: Path, model: str) -> Logprobs:
    """What the file holds of this model. It is cut off at a damaged record, and the rest computed again."""
    header, _, records = path.read_bytes().partition(b"\n") if path.exists() else (b"", b"", b"")
    try:
        about = dict(json.loads(header))
    except (ValueError, TypeError):
        about = {}
    require_version(about.get("version", VERSION), VERSION, path)
    if about.get("model") != model:
        atomic.write_text(path, json.dumps({"version": VERSION, "model": model}) + "\n")
        return {}
    found: Logprobs = {}
    size, whole = _RECORD.size + _CHECK.size, 0
    while (record := records[whole : whole + size]) and record == _checked(record[: _RECORD.size]):
        digest, chosen, rejected = _RECORD.unpack(record[: _RECORD.size])
        found[digest], whole = (chosen, rejected), whole + size
    if whole < len(records):
        with path.open("rb+") as file:
            lock.confirm()
            file.truncate(len(header) + 1 + whole)
    return found


def append_logprobs(path: Path, logprobs: Mapping[bytes, tuple[float, float]]) -> None:
    atomic.append(path, b"".join(_checked(_RECORD.pack(digest, *both)) for digest, both in logprobs.items()))
    atomic.flush(path)


def _checked(record: bytes) -> bytes:
    return record + _CHECK.pack(zlib.crc32(record))
