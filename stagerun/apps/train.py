"""`python -m stagerun.apps.train`, alone or under torchrun."""

from collections.abc import Sequence

from stagerun.apps.entry import enter


def main(argv: Sequence[str] | None = None) -> None:
    enter("train", argv)


if __name__ == "__main__":
    main()
