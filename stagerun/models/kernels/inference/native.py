"""Builds the C files of this folder for the machine at hand, once, and loads them."""

import ctypes
import functools
import hashlib
import os
import subprocess
import sys
from pathlib import Path

from stagerun.models.kernels import code_cache
from stagerun.storage import atomic

_HERE = Path(__file__).parent
_FLAGS = ["-O3", "-march=native", "-ffp-contract=fast", "-Wno-psabi", "-fopenmp", "-shared", "-fPIC"]
_POINTER, _INTEGER, _FLOAT = ctypes.c_void_p, ctypes.c_int64, ctypes.c_double
_ARGUMENTS = {
    "linear": [_POINTER] * 3 + [_INTEGER] * 5,
    "swapped_linear": [_POINTER] * 4 + [_INTEGER] * 4,
    "packed_linear": [_POINTER],
    "quantize_rows": [_POINTER] * 3 + [_INTEGER] * 6,
    "attention": [_POINTER, _FLOAT, _FLOAT],
}


@functools.cache
def library() -> ctypes.CDLL | None:
    """None where it cannot be built."""
    compiler, sources = os.environ.get("CC", "cc"), sorted(_HERE.glob("*.[ch]"))
    recipe = repr([compiler, _FLAGS, *(source.read_bytes() for source in sources)])
    file = code_cache.folder() / f"kernels-{hashlib.sha256(recipe.encode()).hexdigest()[:16]}.so"
    try:
        if not file.exists():
            with atomic.drafted(file) as draft:
                words = [*compiler.split(), *_FLAGS, *map(str, _HERE.glob("*.c")), "-o", str(draft), "-lm"]
                subprocess.run(words, check=True, capture_output=True, text=True)
        loaded = ctypes.CDLL(str(file))
    except (OSError, subprocess.CalledProcessError) as error:
        why = (getattr(error, "stderr", None) or str(error)).strip().partition("\n")[0]
        if os.environ.get("LOCAL_RANK", "0") == "0":
            print(f"Notice: inference is faster with a C compiler that has OpenMP: {why}", file=sys.stderr)
        return None
    for name, arguments in _ARGUMENTS.items():
        getattr(loaded, name).argtypes = arguments
    return loaded
