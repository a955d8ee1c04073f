"""`python -m stagerun.apps.infer`, alone or under torchrun."""

import functools
import gc

from stagerun.apps.entry import enter

main = functools.partial(enter, "infer")

if __name__ == "__main__":
    main()
    # Python's collections at exit would take a second.
    gc.freeze()
