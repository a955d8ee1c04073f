"""reference-logprobs.bin: the reference model's log-probabilities of each pair.

A line of JSON has the version, and a digest of the model. Records of 36 bytes follow: a pair's digest, the
two sides' sums as little-endian doubles, and the CRC-32 of those.
"""

import json
import struct
import zlib
from collections.abc import Mapping

from stagerun.common.errors import require_version
from stagerun.storage.lookup import storage_of
from stagerun.storage.places import Place

VERSION = 2
_RECORD, _CHECK = struct.Struct("<16sdd"), struct.Struct("<I")

Logprobs = dict[bytes, tuple[float, float]]


def open_logprobs(path: Place, model: str, is_unchanged: bool = False) -> Logprobs:
    """What the file holds of this model. It is cut off at a damaged record, and the rest computed again.

    Version 1 has another digest. It counts where the run's record shows that the model `is_unchanged`.
    """
    storage = storage_of(path)
    with storage.log(path).open() as file:
        header, line_end, records = file.read().partition(b"\n")
    try:
        about = dict(json.loads(header))
    except (ValueError, TypeError):
        about = {}
    require_version(about.get("version", VERSION), VERSION, path)
    is_ours = about.get("model") == model or (about.get("version") == 1 and is_unchanged)
    if not (is_ours and line_end):
        storage.log(path).truncate(0)
        storage.log(path).append(json.dumps({"version": VERSION, "model": model}).encode() + b"\n")
        return {}
    found: Logprobs = {}
    size, whole = _RECORD.size + _CHECK.size, 0
    while (record := records[whole : whole + size]) and record == _checked(record[: _RECORD.size]):
        digest, chosen, rejected = _RECORD.unpack(record[: _RECORD.size])
        found[digest], whole = (chosen, rejected), whole + size
    storage.log(path).truncate(len(header) + 1 + whole)
    return found


def append_logprobs(path: Place, logprobs: Mapping[bytes, tuple[float, float]]) -> None:
    storage = storage_of(path)
    storage.log(path).append(
        b"".join(_checked(_RECORD.pack(digest, *both)) for digest, both in logprobs.items())
    )
    storage.log(path).flush(wait=False)


def _checked(record: bytes) -> bytes:
    return record + _CHECK.pack(zlib.crc32(record))
