"""An export's safetensors files. A stack of experts can be written a few experts at a time."""

import itertools
import json
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor

from stagerun.models.experts.share import ALL, Share

Shards = dict[str, dict[str, int]]
"""For each file, the size of each tensor in it."""
LEAST_SHARD_BYTES = 2**27
_DTYPES = {torch.float32: "F32", torch.bfloat16: "BF16", torch.float16: "F16"}
_LAST_NUMBER = re.compile(r"(.*\.)(\d+)(\..*)")


def in_shards(tensors: Iterable[tuple[str, Tensor]], limit: float) -> Iterator[dict[str, Tensor]]:
    """A layer stays in one shard, since its tensors may be stored fused."""
    shard: dict[str, Tensor] = {}
    size, last_layer = 0, None
    for name, tensor in tensors:
        layer = re.sub(r"(\.\d+\.).*", r"\1", name)
        if size >= limit and layer != last_layer:
            yield shard
            shard, size = {}, 0
        shard[name] = tensor
        size, last_layer = size + tensor.nbytes, layer
    if shard:
        yield shard


def write_shard(tensors: dict[str, Tensor], file: Path) -> Shards:
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, file, {"format": "pt"})
    return {file.name: {name: tensor.nbytes for name, tensor in tensors.items()}}


class StackWriter:
    """Takes each stack, or a share of it, as consecutive runs of experts."""

    def __init__(
        self,
        stacks: Mapping[str, torch.Size],
        as_stored: Callable[[str, Tensor, int], dict[str, Tensor]],
        stem: Path,
        limit: float,
        share: Share = ALL,
    ) -> None:
        """`as_stored` gets a run and the count of values before it. Files have about `limit` bytes."""
        self._stacks, self._as_stored, self._limit, self._share = stacks, as_stored, limit, share
        self._paths = (stem.with_name(f"{stem.name}-{it:05d}.safetensors") for it in itertools.count())
        self._shards: Shards = {}
        self._unwritten: dict[str, Tensor] = {}
        self._taken: Counter[str] = Counter()
        self._begun: dict[str, tuple[Path, int]] = {}

    def add(self, name: str, run: Tensor) -> None:
        shape = self._stacks[name]
        first = self._share.of(shape[0]).start + self._taken[name]
        self._taken[name] += len(run)
        for key, part in self._as_stored(name, run, first * shape[1:].numel()).items():
            if part.ndim == run.ndim:
                self._write_run(key, part, first, shape[0])
                continue
            # The source has a tensor for each expert.
            found = _LAST_NUMBER.fullmatch(key)
            assert found
            self._unwritten[f"{found[1]}{int(found[2]) + first}{found[3]}"] = part
            if sum(it.nbytes for it in self._unwritten.values()) >= self._limit:
                self._flush()

    def finish(self) -> Shards:
        self._flush()
        return self._shards

    def _flush(self) -> None:
        if self._unwritten:
            self._shards |= write_shard(self._unwritten, next(self._paths))
            self._unwritten = {}

    def _write_run(self, key: str, run: Tensor, first: int, count: int) -> None:
        """safetensors writes only whole tensors. So a stack has a file of its own, which runs fill in."""
        size = run[0].nbytes
        if key not in self._begun:
            entry = {
                "dtype": _DTYPES[run.dtype],
                "shape": [count, *run.shape[1:]],
                "data_offsets": [0, count * size],
            }
            header = json.dumps({"__metadata__": {"format": "pt"}, key: entry}).encode()
            header += b" " * (-len(header) % 8)
            path = next(self._paths)
            self._begun[key] = path, path.write_bytes(len(header).to_bytes(8, "little") + header)
            self._shards[path.name] = {key: count * size}
        path, start = self._begun[key]
        with path.open("r+b") as file:
            file.seek(start + first * size)
            for expert in run:
                file.write(expert.contiguous().view(torch.uint8).numpy().data)
