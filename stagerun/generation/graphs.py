"""CUDA graphs of a stage's whole forward pass, one for each size of batch that keeps coming.

A size's first batch runs plainly, which compiles and tries its kernels. The second is captured. The third is
both replayed and run plainly, and the two must agree: a graph that had kept anything of its own batch would
not. A batch may run twice, since each pass writes the same cache entries. Recurrent layers get no graphs.
"""

import contextlib
import functools
from collections import Counter
from collections.abc import Callable
from typing import ClassVar

import torch
from torch import Tensor

from stagerun.generation.fusing import finite
from stagerun.models.kernels import trial
from stagerun.models.kv_cache import BatchLayout

Forward = Callable[[BatchLayout, Tensor, list[Tensor]], list[Tensor]]
"""Gets a batch, its integers on the device, and what the stage has received."""
_Size = tuple[int, int]
"""A padded batch's tokens and predictors."""
_CAPTURED, _TRIED = 2, 3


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


@functools.cache
def _capturing_stream(device: torch.device) -> torch.cuda.Stream:
    """There is only one, since cuBLAS keeps a workspace for each."""
    return torch.cuda.Stream(device)


class Graphs:
    """All the graphs use the same input and output buffers, and one memory pool.

    They also hold the addresses of the weights and of the cache, so those must stay in place.
    """

    failed: ClassVar[list[torch.cuda.CUDAGraph]] = []
    """After a failure this rank replays nothing. The graph is kept, since torch may still point at it."""

    def __init__(self, device: torch.device, most_tokens: int, most_outputs: int) -> None:
        self._device, self.most_tokens, self._most_outputs = device, most_tokens, most_outputs
        self._integers = torch.empty(9 * most_tokens, dtype=torch.long, device=device)
        self._received: list[Tensor] = []
        self._outputs: list[Tensor] = []
        self._batches = Counter[_Size]()
        self._graphs: dict[_Size, torch.cuda.CUDAGraph] = {}
        """It lacks a size at which the host must wait, as it does for quantized experts with many rows."""
        self._pool = torch.cuda.graph_pool_handle()

    def run(
        self, forward: Forward, layout: BatchLayout, integers: Tensor, received: list[Tensor], rows: int
    ) -> list[Tensor]:
        """The outputs' first `rows`, until the next call. `layout` is padded, and `received` is not."""
        size = len(layout.tokens), len(layout.predictors)
        integers = self._integers[: len(integers)].copy_(integers)
        if not self._received:
            self._received = [it.new_zeros(self.most_tokens, *it.shape[1:]) for it in received]
        for room, tensor in zip(self._received, received, strict=True):
            room[: len(tensor)] = tensor
        self._batches[size] += 1
        batch, graph = self._batches[size], None if self.failed else self._graphs.get(size)

        def write() -> None:
            outputs = forward(layout, integers, [it[: len(layout.tokens)] for it in self._received])
            if not self._outputs:
                self._outputs = [it.new_empty(self._most_outputs, *it.shape[1:]) for it in outputs]
            for room, output in zip(self._outputs, outputs, strict=True):
                room[: len(output)] = output

        if graph and batch > _TRIED:
            graph.replay()
        elif graph:
            self._try(graph, write, rows)
        elif self.failed or batch != _CAPTURED or not self._capture(size, write):
            write()
        return [it[:rows] for it in self._outputs]

    def release(self) -> None:
        """Call it for all of a rank's graphs at once: any one's end frees the workspace that they share."""
        torch.cuda.current_stream().synchronize()
        while self._graphs:
            self._graphs.popitem()[1].reset()

    def _capture(self, size: _Size, write: Callable[[], None]) -> bool:
        """If it returns true, the batch has run too."""
        usual, stream = torch.cuda.current_stream(), _capturing_stream(self._device)
        stream.wait_stream(usual)
        with torch.cuda.stream(stream):
            can_capture = never_waits(write)
        usual.wait_stream(stream)
        if not can_capture:
            return False
        # The pool cannot use the memory that torch has cached, and during a capture torch frees none.
        torch.cuda.empty_cache()
        graph = self._graphs[size] = torch.cuda.CUDAGraph()
        try:
            with torch.cuda.stream(stream):
                # NCCL's own threads go on calling CUDA meanwhile.
                graph.capture_begin(self._pool, capture_error_mode="thread_local")
                try:
                    write()
                finally:
                    graph.capture_end()
        except Exception as error:
            # Where CUDA itself refuses, torch 2.11 leaves its allocator and its generator in mid-capture.
            with contextlib.suppress(RuntimeError):
                torch.cuda.memory._cuda_endAllocateToPool(self._device.index, self._pool)
            generator = torch.cuda.default_generators[self._device.index]
            generator.graphsafe_set_state(generator.clone_state())
            self._fail(graph, str(error).strip().partition("\n")[0])
        return True

    def _try(self, graph: torch.cuda.CUDAGraph, write: Callable[[], None], rows: int) -> None:
        """The replay comes first, so it finds no cache entries but its own. Padding is not compared."""

        def result_of(run: Callable[[], None]) -> list[Tensor]:
            run()
            # A batch in the middle of a prompt wants no logits. Its first row then has its first token's.
            return [finite(it[: rows or 1]) for it in self._outputs]

        if why := trial.failure(lambda: (result_of(graph.replay), result_of(write))):
            self._fail(graph, why)
            write()

    def _fail(self, graph: torch.cuda.CUDAGraph, why: str) -> None:
        trial.warn("a CUDA graph", why, "batches run without")
        self.failed.append(graph)
        self.release()
