"""teacher-pass/: a teacher's soft labels, with a record for each document, found by the document's digest.

Each file is written once. It has:

1. A line of JSON: the version, the fields of `About`, and the numbers that `_Header` names.
2. For each record, its digest of 16 bytes, its count of labels, and its CRC-32. Then the CRC-32 of 1 and 2.
3. The records. Each has its log-probabilities in fp32, and then its token ids in `id_bytes` bytes each.

All numbers are little-endian. In memory a soft label is one fp32 row: the ids, their log-probabilities, and
that of all other tokens.
"""

import functools
import hashlib
import json
import zlib
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import IO, NamedTuple

import numpy as np

from stagerun.common.errors import JobError, require_version
from stagerun.storage.lookup import storage_of
from stagerun.storage.places import Place

VERSION = 1
_SUFFIX = ".top"
_STORED_ENTRY = np.dtype([("digest", "S16"), ("labels", "<u4"), ("crc", "<u4")])
_LONGEST_HEADER = 2**14
_READERS = 16


class About(NamedTuple):
    teacher: str
    """Its name, for messages."""
    digest: str
    """Of the teacher, and of how it was quantized."""
    tokenizer: str
    """The digest of its vocabulary."""
    top_k: int
    temperature: float

    def gives_same_labels(self, other: "About") -> bool:
        return self[1:] == other[1:]


class _Header(NamedTuple):
    about: About
    records: int
    ids: int
    """In a soft label. They are fewer than top_k if the vocabulary is."""
    id_bytes: int

    @property
    def label_bytes(self) -> int:
        return label_bytes(self.ids, 256**self.id_bytes)


class Shard(NamedTuple):
    """One file's index. It can be sent to other ranks."""

    name: str
    header: _Header
    digests: np.ndarray
    records: np.ndarray
    """For each digest: its record's offset, count of labels, and CRC-32."""


def label_bytes(top_k: int, vocabulary: int) -> int:
    return 4 + top_k * (4 + _id_bytes(vocabulary))


def shard_names(folder: Place) -> list[str]:
    return sorted(it.name for it in folder.glob(f"*{_SUFFIX}"))


def write_shard(folder: Place, about: About, labels: Mapping[bytes, np.ndarray]) -> Shard:
    """`labels` has each document's soft labels, by its digest."""
    count = next(iter(labels.values())).shape[1] // 2
    width = _id_bytes(max(int(it[:, :count].max(initial=0)) for it in labels.values()) + 1)
    header = _Header(about, len(labels), count, width)
    records = [_encoded(it, header) for it in labels.values()]
    entries = [
        (digest, len(own), zlib.crc32(record))
        for (digest, own), record in zip(labels.items(), records, strict=True)
    ]
    index = np.array(entries, _STORED_ENTRY)
    fields = {"version": VERSION} | about._asdict() | dict(zip(_Header._fields[1:], header[1:], strict=True))
    head = json.dumps(fields).encode() + b"\n" + index.tobytes()
    head += zlib.crc32(head).to_bytes(4, "little")
    name = hashlib.blake2b(b"".join(labels), digest_size=12).hexdigest() + _SUFFIX
    storage_of(folder).write(folder / name, b"".join([head, *records]))
    return _shard(name, header, index, len(head))


def read_shard(path: Place, checks_records: bool = True) -> Shard | None:
    """None if its header or index is damaged. Damaged records are left out."""
    with path.open("rb") as file:
        if not (shard := _read_index(file, path)) or not checks_records:
            return shard
        size = shard.header.label_bytes
        is_whole = [zlib.crc32(file.read(labels * size)) == crc for _, labels, crc in shard.records.tolist()]
    return shard._replace(digests=shard.digests[is_whole], records=shard.records[is_whole])


class TeacherPass:
    """Holds only the index. A record is read when it is asked for."""

    def __init__(self) -> None:
        self._shards: list[tuple[Place, Shard]] = []

    def add(self, folder: Place, shards: Iterable[Shard]) -> None:
        self._shards += [(folder / it.name, it) for it in shards]
        vars(self).pop("_index", None)

    def __contains__(self, digest: bytes) -> bool:
        return self._find(digest) is not None

    def read(self, digests: Sequence[bytes], top_k: int) -> list[np.ndarray]:
        """Each document's soft labels. Any tokens beyond `top_k` join the rest."""
        wanted = sorted(set(digests), key=lambda it: self._find(it) or ())
        size = -(-len(wanted) // _READERS) or 1
        # In a bucket, each record may take a request of its own.
        with ThreadPoolExecutor(_READERS, thread_name_prefix="data-teacher") as threads:
            parts = threads.map(self._read, (wanted[at : at + size] for at in range(0, len(wanted), size)))
            found = {digest: it for part in parts for digest, it in part.items()}
        return [_with_top_k(found[it], top_k) for it in digests]

    def _read(self, digests: list[bytes]) -> dict[bytes, np.ndarray]:
        found, by_shard = {}, dict[int, list[tuple[bytes, int, int, int]]]()
        for digest in digests:
            number, offset, labels, crc = self._find(digest) or ()
            by_shard.setdefault(number, []).append((digest, offset, labels, crc))
        for number, records in by_shard.items():
            path, (_, header, *_) = self._shards[number]
            ranges = [
                (path, offset, offset + labels * header.label_bytes) for _, offset, labels, _ in records
            ]
            for (digest, _, labels, crc), stream in zip(
                records, storage_of(path).read_ranges(ranges), strict=True
            ):
                if zlib.crc32(record := stream.read(labels * header.label_bytes)) != crc:
                    raise JobError(f"{path} has been damaged since the job began. Run the same command.")
                found[digest] = _decoded(record, labels, header)
        return found

    def _find(self, digest: bytes) -> tuple[int, ...] | None:
        """Its shard's number, and its row of `Shard.records`."""
        digests, records = self._index
        at = digests.searchsorted(digest)
        # numpy drops the zeros at the end of a string.
        is_there = at < len(digests) and digests[at] == digest.rstrip(b"\0")
        return tuple(records[at].tolist()) if is_there else None

    @functools.cached_property
    def _index(self) -> tuple[np.ndarray, np.ndarray]:
        digests = np.concatenate([np.empty(0, "S16"), *(it.digests for _, it in self._shards)])
        numbered = (np.insert(it.records, 0, number, 1) for number, (_, it) in enumerate(self._shards))
        order = digests.argsort(kind="stable")
        return digests[order], np.concatenate([np.empty((0, 4), np.int64), *numbered])[order]


def _read_index(file: IO[bytes], path: Place) -> Shard | None:
    line = file.readline(_LONGEST_HEADER)
    try:
        fields = json.loads(line)
        require_version(fields["version"], VERSION, path)
        header = _Header(
            About(*map(fields.__getitem__, About._fields)), *map(fields.get, _Header._fields[1:])
        )
        index = file.read(min(header.records * _STORED_ENTRY.itemsize, path.stat().st_size))
    except (ValueError, LookupError, TypeError):
        return None
    if file.read(4) != zlib.crc32(line + index).to_bytes(4, "little"):
        return None
    return _shard(path.name, header, np.frombuffer(index, _STORED_ENTRY), len(line + index) + 4)


def _shard(name: str, header: _Header, index: np.ndarray, start: int) -> Shard:
    sizes = index["labels"].astype(np.int64) * header.label_bytes
    records = np.column_stack([start + sizes.cumsum() - sizes, index["labels"], index["crc"]])
    return Shard(name, header, index["digest"].copy(), records)


def _id_bytes(vocabulary: int) -> int:
    return max(1, -(-(vocabulary - 1).bit_length() // 8))


def _encoded(labels: np.ndarray, header: _Header) -> bytes:
    ids = labels[:, : header.ids, None].astype("<u4", order="C").view("u1")[..., : header.id_bytes]
    return labels[:, header.ids :].astype("<f4").tobytes() + ids.tobytes()


def _decoded(record: bytes, labels: int, header: _Header) -> np.ndarray:
    logprobs = np.frombuffer(record, "<f4", labels * (header.ids + 1)).reshape(labels, header.ids + 1)
    octets = np.frombuffer(record[logprobs.nbytes :], "u1").reshape(labels, header.ids, header.id_bytes)
    return np.hstack([octets @ 256 ** np.arange(header.id_bytes), logprobs], dtype=np.float32)


def _with_top_k(labels: np.ndarray, top_k: int) -> np.ndarray:
    if top_k >= (count := labels.shape[1] // 2):
        return labels
    rest = np.logaddexp.reduce(labels[:, count + top_k :], 1, keepdims=True)
    return np.hstack([labels[:, :top_k], labels[:, count : count + top_k], rest])
