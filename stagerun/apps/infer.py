"""`python -m stagerun.apps.infer`, alone or under torchrun."""

import functools

from stagerun.apps.entry import enter

main = functools.partial(enter, "infer")

if __name__ == "__main__":
    main()
