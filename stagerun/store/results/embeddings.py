"""The field `embedding` of a line of results, to and from JSON without a Python float for each number.

pyarrow is imported late, since the launch side imports this module, and submission must stay quick.
"""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np

FIELD = "embedding"
_OPENING = b', "embedding": ['
_SEPARATOR = ", "
_NUMBER_CHARACTERS = b"0123456789+-.e" + _SEPARATOR.encode()


def is_finite_vector(value: Any) -> bool:
    is_vector = isinstance(value, np.ndarray) and value.ndim == 1 and value.dtype == np.float32
    return is_vector and bool(np.isfinite(value).all())


def to_text(vectors: Sequence[np.ndarray]) -> list[str]:
    """The numbers of each finite fp32 vector, in the fewest digits that give them back."""
    if not vectors:
        return []
    import pyarrow as pa
    import pyarrow.compute as pc

    values = np.concatenate(vectors)
    words = pa.array(values).cast(pa.string())
    # Arrow writes 1.0 as 1, which is an integer in JSON.
    whole = pa.array(values == np.trunc(values))
    as_floats = pc.replace_substring_regex(words.filter(whole), r"^(-?\d+)$", r"\1.0")
    words = pc.replace_with_mask(words, whole, as_floats)
    offsets = np.cumsum([0, *map(len, vectors)])
    return pc.binary_join(pa.ListArray.from_arrays(offsets, words), _SEPARATOR).to_pylist()


def from_text(numbers: bytes) -> np.ndarray:
    import pyarrow as pa
    import pyarrow.compute as pc

    words = pc.split_pattern(pa.array([numbers], pa.string()), _SEPARATOR).flatten()
    return words.cast(pa.float32()).to_numpy()


def parse_apart(line: bytes) -> tuple[Any, bytes | None]:
    """A line's object with an empty embedding, and the text of that embedding's numbers.

    A line whose embedding is not a plain list of floats is parsed whole, and has no such text.
    """
    head, opening, rest = line.rpartition(_OPENING)
    numbers, closing, tail = rest.partition(b"]")
    # A second brace may close an inner object, such as the input, which can have this field too.
    is_outermost = opening and closing and tail.count(b"}") == 1
    if is_outermost and b"." in numbers and not numbers.translate(None, _NUMBER_CHARACTERS):
        return json.loads(head + opening + closing + tail), numbers
    return json.loads(line), None
