"""Tells one large file from another, at the cost of a few reads."""

import hashlib
from pathlib import Path

_BLOCKS, _BLOCK_BYTES = 256, 2**14


def sampled_digest(path: Path) -> str:
    """Of the size and of evenly spaced blocks, which cover all of a file up to 4 MB."""
    size = path.stat().st_size
    digest = hashlib.sha256(str(size).encode())
    with path.open("rb") as file:
        for offset in range(0, size, max(_BLOCK_BYTES, size // _BLOCKS)):
            file.seek(offset)
            digest.update(file.read(_BLOCK_BYTES))
    return digest.hexdigest()
