"""Reads safetensors files lazily, so that a rank downloads and reads only the tensors that it needs."""

import contextlib
import json
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from stagerun.common.errors import JobError
from stagerun.storage.hub import Repo, refusal

VALUES_AT_ONCE = 2**24
"""Larger tensors are read in slices."""
_WEIGHTS, _INDEX = "model.safetensors", "model.safetensors.index.json"


@contextlib.contextmanager
def reading(part: str, repo: Repo) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, SafetensorError) as error:
        what = f"{part} of {repo.name}"
        if why := refusal(error, repo.name):
            raise JobError(why) from None
        if "trust_remote_code" in str(error):
            raise JobError(
                f"Reading {what} would run its own code. To allow that, set model.remote_code=true."
            ) from None
        cause = str(error).strip().partition("\n")[0].rstrip()
        if part == "the tokenizer" and cause.endswith(":"):
            cause = "its files are missing, or need a package such as sentencepiece or tiktoken."
        raise JobError(f"Cannot read {what}: {cause} {repo.why_offline or ''}".rstrip()) from None


@dataclass(frozen=True)
class StoredTensor:
    """Downloads its file and reads its bytes only once it is indexed."""

    repo: Repo
    file: str
    key: str
    rows: range | None = None
    """If set, it stands for only this part of the stored tensor's first axis."""

    def __getitem__(self, index: Any) -> torch.Tensor:
        with reading(self.file, self.repo), _open(self.repo, self.file) as tensors:
            shape = torch.Size(tensors.get_slice(self.key).get_shape())
            if shape.numel() <= 4 * VALUES_AT_ONCE and not self.rows:
                return tensors.get_tensor(self.key)[index]
        # Read into torch's own, aligned memory. Reading it whole and then copying would double the peak.
        return self.copied_to(torch.empty(self.shape, dtype=next(self.slices()).dtype))[index]

    def slices(self) -> Iterator[torch.Tensor]:
        """Reads it in slices of its first axis."""
        shape = self.shape
        rows = self.rows or range(shape[0])
        count = max(1, VALUES_AT_ONCE // shape[1:].numel())
        for start in rows[::count]:
            # Only a mapped file can be read in part. Closing it gives its pages back.
            with (
                reading(self.file, self.repo),
                safe_open(self.repo.get(self.file), framework="pt") as tensors,
            ):
                part = tensors.get_slice(self.key)[start : min(rows.stop, start + count)]
            yield part

    def copied_to(self, room: torch.Tensor) -> torch.Tensor:
        start = 0
        for rows in self.slices():
            room[start : (start := start + len(rows))] = rows
        return room

    @property
    def is_16_bit(self) -> bool:
        with reading(self.file, self.repo), _open(self.repo, self.file) as tensors:
            return tensors.get_slice(self.key).get_dtype() in ("BF16", "F16")

    @property
    def shape(self) -> torch.Size:
        with reading(self.file, self.repo), _open(self.repo, self.file) as tensors:
            shape = tensors.get_slice(self.key).get_shape()
        return torch.Size([len(self.rows), *shape[1:]] if self.rows else shape)


def _open(repo: Repo, file: str) -> Any:
    # A mapped file would count towards the rank's memory, and could change under a long run.
    return safe_open(repo.get(file), framework="pt", backend="pread")


def tensors_in(repo: Repo, file: str, part: str | None = None) -> dict[str, StoredTensor]:
    """`part` is what an error message calls the file."""
    with reading(part or file, repo), _open(repo, file) as tensors:
        return {key: StoredTensor(repo, file, key) for key in tensors.keys()}  # noqa: SIM118


class WeightFiles:
    """A model's weights: one file, or shards with an index."""

    def __init__(self, repo: Repo) -> None:
        self._repo = repo

    @cached_property
    def tensors(self) -> dict[str, StoredTensor]:
        repo = self._repo
        with reading("the weights", repo):
            if repo.find(_WEIGHTS):
                return tensors_in(repo, _WEIGHTS, "the weights")
            if index := repo.find(_INDEX):
                files = json.loads(index.read_bytes())["weight_map"]
                return {key: StoredTensor(repo, file, key) for key, file in files.items()}
        raise repo.lacks(_WEIGHTS, "Save it again with save_pretrained.")

    def unlisted(self) -> dict[str, str]:
        """The shard of each tensor that the index leaves out. Each downloaded shard is reported only once."""
        unlisted: dict[str, str] = {}
        for shard in sorted(filter(self._repo.at_hand, self._unchecked)):
            self._unchecked.remove(shard)
            unlisted |= dict.fromkeys(
                sorted(tensors_in(self._repo, shard).keys() - self.tensors.keys()), shard
            )
        return unlisted

    @cached_property
    def _unchecked(self) -> set[str]:
        return {it.file for it in self.tensors.values()} - {_WEIGHTS}
