"""`python -m stagerun.apps.train`, alone or under torchrun."""

import functools

from stagerun.apps.entry import enter

main = functools.partial(enter, "train")

if __name__ == "__main__":
    main()
