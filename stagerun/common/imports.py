"""Importing torch and transformers faster."""

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def without_collection() -> Iterator[None]:
    """These imports make millions of objects that live until exit, and the garbage collector would spend
    more than a second on going through them."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
