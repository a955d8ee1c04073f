"""Writes checkpoints. Old ones are removed only once the new one is committed."""

import threading
from collections.abc import Iterable
from concurrent.futures import Future
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from stagerun.common.errors import JobError
from stagerun.parallel.host_memory import room_on_host
from stagerun.parallel.mesh import Mesh
from stagerun.parallel.sharding import local
from stagerun.storage import lock
from stagerun.storage.places import Place
from stagerun.storage.transaction import Transaction
from stagerun.store.checkpoints.format import STATE, VERSION, WEIGHTS, State
from stagerun.store.checkpoints.tensors import WrittenTensors, write_metadata, write_tensors
from stagerun.store.folder import RunFolder, checkpoints_in


class Saver:
    """`dcp.async_save` would not do: it sends pickles between the ranks, and knows no transaction."""

    def __init__(self, folder: RunFolder, mesh: Mesh, keep: int) -> None:
        self._folder = folder
        self._mesh = mesh
        self._keep = keep
        self._kept: list[Place] = []
        # Its collectives run beside those of training.
        self._group = dist.new_group(backend="gloo", timeout=mesh.timeout)
        self._copies: dict[str, Tensor] = {}
        self._writing: Future[None] | None = None

    @property
    def busy(self) -> bool:
        """Raises what a background save has failed with."""
        if self._writing and self._writing.done():
            self.wait()
        return self._writing is not None

    def wait(self) -> None:
        writing, self._writing = self._writing, None
        if writing:
            writing.result()

    def save(self, tensors: dict[str, Tensor], state: State, background: bool, kept: Iterable[int]) -> None:
        """`tensors` are this stage's own, and its replicas share the writing. `kept` are steps to keep."""
        self.wait()
        self._kept = list(map(self._folder.checkpoint, kept))
        mesh = self._mesh
        own = {}
        for number, (name, tensor) in enumerate(tensors.items()):
            # Neighbouring ranks hold a tensor's shards. Where several such sets hold it, they take turns.
            shards = tensor.device_mesh.size() if isinstance(tensor, DTensor) else 1
            if number % (mesh.replicas // shards) == mesh.replica // shards:
                own[name] = tensor
        if not background:
            return self._write(own, state)
        # The copies are kept from save to save, since page faults take longer than the copying.
        for name, tensor in own.items():
            if name not in self._copies:
                self._copies[name] = room_on_host(tensor, mesh.device)
            local(self._copies[name]).copy_(local(tensor), non_blocking=True)
        if mesh.device.type == "cuda":
            torch.cuda.synchronize()
        writing: Future[None] = Future()
        self._writing = writing

        def write() -> None:
            try:
                if mesh.device.type == "cuda":
                    # A new thread starts on the first GPU, and would take memory there.
                    torch.cuda.set_device(mesh.device)
                self._write(self._copies, state)
                writing.set_result(None)
            except Exception as error:
                writing.set_exception(error)

        threading.Thread(target=write, name="checkpoint", daemon=True).start()

    def _write(self, tensors: dict[str, Tensor], state: State) -> None:
        mesh, folder = self._mesh, self._folder
        self._require_finite(tensors, state.step)
        path = folder.checkpoint(state.step)
        try:
            with folder.storage.transaction(path, mesh.leads, self._gather, VERSION) as transaction:
                own = transaction.together(lambda: write_tensors(transaction, tensors, mesh.rank))
                everyones = mesh.to_leader(own, self._group)
                transaction.together(lambda: self._describe(transaction, everyones, state))
        except OSError as error:
            # A job that takes the folder over removes this one's draft, which makes its writes fail.
            lock.confirm()
            raise JobError(self._explain(error, state.step)) from None
        if mesh.leads:
            self._remove_old()
        self._gather(None)

    def _require_finite(self, tensors: dict[str, Tensor], step: int) -> None:
        weights = {name: tensor for name, tensor in tensors.items() if name.startswith(WEIGHTS)}
        broken = [name for name, tensor in weights.items() if not local(tensor).sum().isfinite()]
        for names in filter(None, self._gather(broken)):
            raise JobError(
                f"Step {step} left {names[0].removeprefix(WEIGHTS)} not finite, so it was not saved. "
                "Lower train.lr, and run this again."
            )

    def _describe(self, transaction: Transaction, tensors: list[WrittenTensors], state: State) -> None:
        if not self._mesh.leads:
            return
        write_metadata(transaction, tensors)
        with transaction.open(STATE) as file:
            file.write(state.model_dump_json().encode())
        # A resume expects all that the steps up to here have logged.
        self._folder.storage.log(self._folder.metrics).flush()
        self._folder.storage.settle()

    def _remove_old(self) -> None:
        for old in checkpoints_in(self._folder.checkpoints)[: -self._keep]:
            if old not in self._kept:
                self._folder.storage.remove(old)

    def _explain(self, error: OSError, step: int) -> str:
        whole = checkpoints_in(self._folder.checkpoints)
        kept = f"{whole[-1]} is intact." if whole else "There is no earlier checkpoint."
        return (
            f"Could not save step {step}: {error.strerror}. {kept} "
            "If the disk is full, free some space or lower checkpoint.keep. Then run this again."
        )

    def _gather(self, value: Any) -> list[Any]:
        return self._mesh.gather(value, self._group)
