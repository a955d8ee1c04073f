"""Collects garbage on all ranks at once. Otherwise each rank would stall the pipeline at a different time."""

import contextlib
import gc
from collections.abc import Callable, Iterator

_STEPS_BETWEEN_COLLECTIONS = 10


@contextlib.contextmanager
def collected_in_step() -> Iterator[Callable[[int], None]]:
    def after_step(step: int) -> None:
        if step % _STEPS_BETWEEN_COLLECTIONS == 0:
            gc.collect()

    # Freezing what start-up made keeps each collection short.
    gc.freeze()
    gc.disable()
    try:
        yield after_step
    finally:
        gc.enable()
        gc.unfreeze()
