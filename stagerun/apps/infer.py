"""`python -m stagerun.apps.infer`, alone or under torchrun."""

from collections.abc import Sequence

from stagerun.apps.worker import run_worker
from stagerun.loop.infer import score


def main(argv: Sequence[str] | None = None) -> None:
    run_worker("infer", score, argv)


if __name__ == "__main__":
    main()
