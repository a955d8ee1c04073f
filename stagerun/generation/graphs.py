"""CUDA graphs of a stage's whole forward pass: one for each size of batch, made when that first comes."""

import functools
import sys
from collections.abc import Callable

import torch
from torch import Tensor

from stagerun.models.kv_cache import BatchLayout

Forward = Callable[[BatchLayout, Tensor, list[Tensor]], list[Tensor]]
"""Gets a batch, its integers on the device, and what the stage has received."""


def padded_size(count: int) -> int:
    """There are four sizes to each doubling, so that padding adds an eighth on average."""
    step = max(8, 2 ** (count.bit_length() - 3))
    return -(-count // step) * step


def runs_on(device: torch.device) -> bool:
    return device.type == "cuda"


def never_waits(run: Callable[[], object]) -> bool:
    """Whether the host never synchronizes with the GPU in `run`, as a graph requires."""
    usual = torch.cuda.get_sync_debug_mode()
    torch.cuda.set_sync_debug_mode("error")
    try:
        run()
    except RuntimeError as error:
        # torch has no type for this error.
        if "synchronizing" not in str(error):
            raise
        return False
    finally:
        torch.cuda.set_sync_debug_mode(usual)
    return True


class Graphs:
    """All the graphs use the same input and output buffers, and one memory pool."""

    def __init__(self, forward: Forward, device: torch.device, most_tokens: int, most_outputs: int) -> None:
        self._forward, self._most_tokens, self._most_outputs = forward, most_tokens, most_outputs
        self._integers = torch.empty(9 * most_tokens, dtype=torch.long, device=device)
        self._received: list[Tensor] = []
        self._outputs: list[Tensor] = []
        self._graphs: dict[int, tuple[torch.cuda.CUDAGraph, list[Tensor]] | None] = {}
        """None for a size at which the host must wait, as it does for quantized experts with many rows."""
        self._has_failed = False
        self._pool, self._stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream(device)

    def run(self, layout: BatchLayout, received: list[Tensor]) -> list[Tensor]:
        """`layout` is padded, and `received` is not. The next call overwrites what it returns."""
        count, on_host = len(layout.tokens), torch.from_numpy(layout.integers()).pin_memory()
        integers = self._integers[: len(on_host)].copy_(on_host, non_blocking=True)
        if not self._received:
            self._received = [it.new_zeros(self._most_tokens, *it.shape[1:]) for it in received]
        for room, tensor in zip(self._received, received, strict=True):
            room[: len(tensor)] = tensor
        forward = functools.partial(self._forward, layout, integers, [it[:count] for it in self._received])
        if count not in self._graphs and not self._has_failed:
            self._graphs[count] = self._capture(forward)
        if not (captured := self._graphs.get(count)):
            return forward()
        graph, outputs = captured
        graph.replay()
        return outputs

    def _capture(
        self, forward: Callable[[], list[Tensor]]
    ) -> tuple[torch.cuda.CUDAGraph, list[Tensor]] | None:
        """It runs the batch several times, which is harmless: each pass writes the same cache entries."""
        # Kernels are compiled and tried in a plain pass.
        likes = forward()
        if not self._outputs:
            self._outputs = [it.new_empty(self._most_outputs, *it.shape[1:]) for it in likes]
        outputs = [room[: len(like)] for room, like in zip(self._outputs, likes, strict=True)]
        usual = torch.cuda.current_stream()
        self._stream.wait_stream(usual)
        try:
            with torch.cuda.stream(self._stream):
                return (self._record(forward, outputs), outputs) if never_waits(forward) else None
        except RuntimeError as error:
            why, self._has_failed = str(error).strip().partition("\n")[0], True
            print(f"Warning: a CUDA graph failed its trial, so batches run without: {why}", file=sys.stderr)
            return None
        finally:
            usual.wait_stream(self._stream)

    def _record(self, forward: Callable[[], list[Tensor]], outputs: list[Tensor]) -> torch.cuda.CUDAGraph:
        graph = torch.cuda.CUDAGraph()
        # NCCL's own threads go on calling CUDA meanwhile.
        graph.capture_begin(self._pool, capture_error_mode="thread_local")
        try:
            for room, output in zip(outputs, forward(), strict=True):
                room.copy_(output)
        finally:
            graph.capture_end()
        return graph
