"""`python -m stagerun.apps.infer`, alone or under torchrun."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from stagerun.apps.entry import enter


def main(
    argv: Sequence[str] | None = None, *, packing: Mapping[str, Callable[..., Any]] | None = None
) -> None:
    """`argv` is the command line. `packing` replaces parts of packing, by the names of their keys."""
    enter("infer", argv, packing or {})


if __name__ == "__main__":
    main()
