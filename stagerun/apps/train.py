"""`python -m stagerun.apps.train`, alone or under torchrun."""

from collections.abc import Sequence

from stagerun.apps.worker import run_worker
from stagerun.loop.train import Trainer


def main(argv: Sequence[str] | None = None) -> None:
    run_worker("train", lambda job, mesh: Trainer(job, mesh).run(), argv)


if __name__ == "__main__":
    main()
