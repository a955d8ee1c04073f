"""Lets gloo carry the stand-in device's tensors in NCCL's place, and logs each call for `nccl_rules`.

It sits in the dispatcher, beneath every process group, so it also sees what torch's schedules and FSDP do.
"""

import functools
import itertools
import json
import os
import threading

import stand_in_device as device
import torch
import torch.distributed as dist

_P2P = {"send": "dst", "recv_": "src"}
# gloo takes a GPU's tensors in most collectives. In these it crashes.
_NOT_FOR_GLOO = {*_P2P, "allgather_into_tensor_coalesced_"}
# It keeps the device's messages apart from the CPU's, and in order, whatever their own tags.
_DEVICE_TAG = 1 << 20
_BOTH = f"cpu:gloo,{device.NAME}:gloo"


class StrictGroup:
    def __init__(self, folder):
        self.log_to(folder)
        self._numbers = itertools.count()
        self._batch = None
        self._unfinished = {}
        self._library = torch.library.Library("c10d", "IMPL")

    def log_to(self, folder):
        folder.mkdir(exist_ok=True)
        # Each line is written at once, since a rank may hang or be killed.
        self._file = (folder / f"{os.environ['RANK']}.jsonl").open("w", buffering=1)

    def install(self, nccl):
        """Without `nccl`, the ranks are like those that share a GPU, which have only gloo."""
        for name in torch._C._dispatch_get_all_op_names():
            if name.startswith("c10d::") and name != "c10d::check_for_nan":
                op = getattr(torch.ops.c10d, name.removeprefix("c10d::")).default
                self._library.impl(op, functools.partial(self._call, op), "BackendSelect")
        wait, start = dist.Work.wait, dist.init_process_group
        dist.Work.wait = lambda work, *args, **kwargs: self._note_wait(work) or wait(work, *args, **kwargs)
        dist.batch_isend_irecv = functools.partial(self._as_one_batch, dist.batch_isend_irecv)
        if nccl:
            # As with "cpu:gloo,cuda:nccl", later groups inherit both halves unless they name a backend.
            dist.init_process_group = lambda backend=None, **kwargs: start(_BOTH, **kwargs)

    def _call(self, op, *args):
        name = op.overloadpacket.__name__
        given = dict(zip((it.name for it in op._schema.arguments), args, strict=False))
        group, tensors = dist.ProcessGroup.unbox(given["process_group"]), device.tensors_in(args)
        on_device = {device.is_on_device(tensor) for tensor in tensors}
        if len(on_device) > 1:
            raise RuntimeError(f"{device.MIXED}, but those of {op} are not.")
        by_nccl = True in on_device and dist.get_backend(group) == _BOTH
        if True in on_device and not by_nccl and name in _NOT_FOR_GLOO:
            raise RuntimeError(f"gloo cannot run {op} on a GPU's tensors.")
        number = self._note_call(name, given, group, tensors, by_nccl)
        if by_nccl and name in _P2P:
            given["tag"] = _DEVICE_TAG
        lowered = device.each(
            lambda it: device.on_host(it) if device.is_on_device(it) else it, [*given.values()]
        )
        result = op.redispatch(device.CPU_KERNEL, *lowered)
        work = result[-1] if isinstance(result, tuple) else result
        if work is not None:
            self._unfinished[dist.Work.unbox(work)] = number
        return (args[0], work) if isinstance(result, tuple) else work

    def _note_call(self, name, given, group, tensors, by_nccl):
        members, number = dist.get_process_group_ranks(group), next(self._numbers)
        reduction = given.get("reduce_op")
        self._write(
            op=name.strip("_"),
            number=number,
            batch=self._batch,
            backend="nccl" if by_nccl else "gloo",
            group=group.group_name,
            members=members,
            peer=members[given[_P2P[name]]] if name in _P2P else None,
            tag=given.get("tag", 0),
            root=given.get("root_rank"),
            reduction=None if reduction is None else reduction.op(),
            tensors=[(str(tensor.dtype).removeprefix("torch."), tensor.numel()) for tensor in tensors],
            splits=[given.get(f"{it}_split_sizes") for it in ("input", "output")],
            contiguous=all(tensor.is_contiguous() for tensor in tensors),
            in_backward=torch._C._current_graph_task_id() != -1,
        )
        return number

    def _note_wait(self, work):
        if work in self._unfinished:
            self._write(op="wait", number=self._unfinished.pop(work))

    def _as_one_batch(self, run, ops):
        self._batch = next(self._numbers)
        try:
            return run(ops)
        finally:
            self._batch = None

    def _write(self, **fields):
        thread = threading.current_thread()
        # Autograd's thread, which Python did not start, runs only while the main one waits for it.
        is_main = thread is threading.main_thread() or isinstance(thread, threading._DummyThread)
        self._file.write(json.dumps(fields | {"background": not is_main}) + "\n")
