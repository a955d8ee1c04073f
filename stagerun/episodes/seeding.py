"""Seeds every random generator in the process that runs the user's tools.

Each episode is a fork of it, so a generator that was made at import would give them all the same numbers.
"""

import gc
import random
import sys
from collections.abc import Iterable, Iterator
from types import ModuleType
from typing import Any

_KINDS = {"random": ["Random"], "numpy.random": ["Generator", "RandomState"], "torch": ["Generator"]}


class Generators:
    def __init__(self, roots: Iterable[Any]) -> None:
        """Finds those that `roots`, or any imported module, can reach."""
        modules = sorted(it for it in sys.modules.items() if isinstance(it[1], ModuleType))
        spaces = [("", list(roots)), *((name, vars(module)) for name, module in modules)]
        # Each module counts its own, so that no seed depends on what else is imported.
        seen = {id(it) for it in (sys.modules, *(it for _, it in modules), *(it for _, it in spaces))}
        kinds = tuple(
            getattr(sys.modules[module], name)
            for module in _KINDS.keys() & sys.modules.keys()
            for name in _KINDS[module]
        )
        self._found = {
            f"{name} {number}": generator
            for name, space in spaces
            for number, generator in enumerate(_reachable(space, kinds, seen))
        }

    def seed(self, seed: int) -> None:
        for name, generator in self._found.items():
            _reseed(generator, random.Random(f"{seed} {name}").getrandbits(32))
        random.seed(seed)
        if numpy := sys.modules.get("numpy"):
            numpy.random.seed(seed % 2**32)


def _reachable(root: Any, kinds: tuple[type, ...], seen: set[int]) -> Iterator[Any]:
    waiting = [root]
    while waiting:
        for it in gc.get_referents(waiting.pop()):
            # A set's order differs from one process to the next.
            if id(it) not in seen and type(it) not in (set, frozenset, str, bytes, int, float):
                seen.add(id(it))
                if issubclass(type(it), kinds):
                    yield it
                else:
                    waiting.append(it)


def _reseed(generator: Any, seed: int) -> None:
    """It is one of Python's, numpy's or torch's."""
    if bits := getattr(generator, "bit_generator", None):
        bits.state = type(bits)(seed).state
    else:
        (getattr(generator, "manual_seed", None) or generator.seed)(seed)
