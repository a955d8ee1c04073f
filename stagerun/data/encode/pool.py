"""Encodes a large data set on several cores. Chat templates run in Python, so threads would not help."""

import collections
import gc
import itertools
import multiprocessing
import os
import pickle
import signal
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor

import numpy as np

from stagerun.common.cgroups import usable_cores
from stagerun.common.signals import signal_at_death_of
from stagerun.data.encode.encoder import Encoded, Encoder
from stagerun.data.images.processor import RowImages
from stagerun.data.read.batch_file import RowRequest
from stagerun.data.read.rows import Row
from stagerun.data.read.shapes import Shape

_ROWS_WITHOUT_POOL = 1024
# One process reads the rows and writes the tokens. It cannot keep more than these busy.
_MOST_PROCESSES = 12
_BATCH_ROWS, _BATCH_BYTES = 256, 2**20

_Results = list[tuple[np.ndarray, np.ndarray, list[str], RowRequest, RowImages]]
_inherited: tuple[Encoder, Shape]


def encode_in_pool(encoder: Encoder, rows: Iterator[Row], shape: Shape) -> Iterator[Encoded]:
    """Gives what `encoder.encode` gives."""
    processes = min(usable_cores(), _MOST_PROCESSES)
    # These also fill the encoder's caches, which the forks inherit.
    yield from encoder.encode(itertools.islice(rows, _ROWS_WITHOUT_POOL) if processes > 1 else rows, shape)
    if (first := next(rows, None)) is None:
        return
    pending: collections.deque[tuple[list[Row], Future[_Results]]] = collections.deque()
    context = multiprocessing.get_context("fork")
    with ProcessPoolExecutor(processes, context, _start, (encoder, shape, os.getpid())) as pool:
        for batch, pickled in _batches(itertools.chain([first], rows)):
            pending.append((batch, pool.submit(_encode, pickled)))
            if len(pending) > 2 * processes:
                yield from _collected(*pending.popleft())
        for each in pending:
            yield from _collected(*each)


def _batches(rows: Iterable[Row]) -> Iterator[tuple[list[Row], list[bytes]]]:
    batch, pickled, size = [], [], 0
    for row in rows:
        batch.append(row)
        pickled.append(pickle.dumps(row))
        size += len(pickled[-1])
        if len(batch) == _BATCH_ROWS or size >= _BATCH_BYTES:
            yield batch, pickled
            batch, pickled, size = [], [], 0
    if batch:
        yield batch, pickled


def _collected(batch: list[Row], results: Future[_Results]) -> list[Encoded]:
    return [Encoded(row, *result) for row, result in zip(batch, results.result(), strict=True)]


def _start(encoder: Encoder, shape: Shape, parent: int) -> None:
    global _inherited
    _inherited = encoder, shape
    # A fork shares its parent's file locks, so it must not outlive a parent that is killed.
    if not signal_at_death_of(parent, signal.SIGKILL):
        os._exit(1)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    # The tokenizer's threads do not survive a fork.
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    # Each full collection would walk all that was imported, and so copy its pages.
    gc.freeze()


def _encode(pickled: list[bytes]) -> _Results:
    encoder, shape = _inherited
    return [it[1:] for it in encoder.encode(map(pickle.loads, pickled), shape)]
