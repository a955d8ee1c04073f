"""`python -m stagerun.apps.train`, alone or under torchrun."""

import functools
import gc

from stagerun.apps.entry import enter

main = functools.partial(enter, "train")

if __name__ == "__main__":
    main()
    # Python's collections at exit would take a second.
    gc.freeze()
