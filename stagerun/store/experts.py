"""Exports stacks of experts that ranks have divided. No rank holds more than one expert of another's."""

import json
import re
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor

from stagerun.models.weights.export.exporter import Exporter, Shards, write_shard
from stagerun.parallel.mesh import Mesh

_DTYPES = {torch.float32: "F32", torch.bfloat16: "BF16", torch.float16: "F16"}
_SHARD_BYTES = 2**27
_LAST_NUMBER = re.compile(r"(.*\.)(\d+)(\..*)")


class ExpertWriter:
    """For the ranks of a stage's first expert replica, which all give it the same names in the same order."""

    def __init__(self, exporter: Exporter, mesh: Mesh, folder: Path) -> None:
        self._exporter, self._mesh, self._folder = exporter, mesh, folder
        self._shards: Shards = {}
        self._unwritten: dict[str, Tensor] = {}

    def add(self, name: str, own: Tensor) -> None:
        rank = self._mesh.replica
        for key, part in self._exporter.as_stored({name: self._exporter.rounded(name, own, rank)}).items():
            if part.ndim == own.ndim:
                self._write_stack(key, part)
                continue
            # The source has a tensor for each expert, so each rank writes its own.
            found = _LAST_NUMBER.fullmatch(key)
            assert found
            self._unwritten[f"{found[1]}{int(found[2]) + rank * len(own)}{found[3]}"] = part
            if sum(it.nbytes for it in self._unwritten.values()) >= _SHARD_BYTES:
                self._flush()

    def finish(self) -> Shards:
        self._flush()
        return self._shards

    def _flush(self) -> None:
        if self._unwritten:
            self._shards |= write_shard(self._unwritten, self._next_file())
            self._unwritten = {}

    def _write_stack(self, key: str, own: Tensor) -> None:
        """safetensors writes only whole tensors, so the first rank writes the file as experts arrive."""
        mesh, size = self._mesh, own.nbytes * self._mesh.dims.ep
        if mesh.replica:
            return self._receive(own, lambda _: None)
        entry = {"dtype": _DTYPES[own.dtype], "shape": [len(own) * mesh.dims.ep, *own.shape[1:]]}
        header = json.dumps(
            {"__metadata__": {"format": "pt"}, key: entry | {"data_offsets": [0, size]}}
        ).encode()
        header += b" " * (-len(header) % 8)
        with (path := self._next_file()).open("wb") as file:
            file.write(len(header).to_bytes(8, "little") + header)
            self._receive(own, lambda expert: file.write(expert.view(torch.uint8).numpy().data))
        self._shards[path.name] = {key: size}

    def _receive(self, own: Tensor, take: Callable[[Tensor], object]) -> None:
        mesh = self._mesh
        for sender in dist.get_process_group_ranks(group := mesh.group("ep")):
            for expert in own:
                room = expert.clone(memory_format=torch.contiguous_format)
                mesh.broadcast(room, sender, group)
                take(room)

    def _next_file(self) -> Path:
        return (
            self._folder
            / f"{self._mesh.stage:05d}-experts-{self._mesh.replica:05d}-{len(self._shards):05d}.safetensors"
        )
