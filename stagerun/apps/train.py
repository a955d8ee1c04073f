"""`python -m stagerun.apps.train`, alone or under torchrun."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from stagerun.apps.entry import enter
from stagerun.protocols import DataProvider, ModelProvider, Task


def main(
    argv: Sequence[str] | None = None,
    *,
    model: ModelProvider | None = None,
    data: DataProvider | None = None,
    task: Task | None = None,
    packing: Mapping[str, Callable[..., Any]] | None = None,
) -> None:
    """`argv` is the command line. The others take the place of the keys code.* and packing.*."""
    enter("train", argv, model=model, data=data, task=task, packing=packing or {})


if __name__ == "__main__":
    main()
