"""A task that holds a run in its fourth step, once, so that a test can stop it there on any machine."""

import os
import time
from pathlib import Path

from stagerun.loop.builtin_tasks import NextToken


class Pause(NextToken):
    def after_step(self, figures):
        folder = Path(os.environ["PAUSE"])
        if figures["step"] == 4:
            (folder / "paused").touch()
            while not (folder / "released").exists():
                time.sleep(0.1)
