"""torchrun for stagerun's workers: it passes a stop on, waits for the save, and exits 75.

torchrun alone kills its workers 30 s after a signal, and exits 1 whatever they did.
"""

import contextlib
import os
import platform
import sys
import tempfile
import threading
import time
from pathlib import Path

import psutil

from stagerun.apps.head_start import HeadStart
from stagerun.common.environment import PYTHON_PREFIX
from stagerun.common.imports import without_collection
from stagerun.common.signals import LAUNCHER_PID, RUN_ME_AGAIN, STOP_MARKER, StopSignals

# Other nodes learn of a stop through their workers, so a rendezvous that is under way may finish.
_RENDEZVOUS_PATIENCE_SECONDS = 20


def _pass_on(signals: StopSignals, head_start: HeadStart) -> None:
    signals.arrived.wait()
    print(f"Got {signals.received}. Waiting for the ranks to save and stop.", file=sys.stderr, flush=True)
    told: set[psutil.Process] = set()
    wrapped = PYTHON_PREFIX in os.environ
    deadline = time.monotonic() + _RENDEZVOUS_PATIENCE_SECONDS
    while told or time.monotonic() < deadline:
        for worker in set(psutil.Process().children(recursive=wrapped)) - told:
            # A child with no rank is a helper of some import, or has yet to become a worker.
            with contextlib.suppress(psutil.Error):
                is_python = worker.cmdline()[:2] == [sys.executable, "-u"]
                has_rank = worker.pid in head_start.released or "TORCHELASTIC_RUN_ID" in worker.environ()
                if has_rank and (is_python or not wrapped):
                    worker.terminate()
                    told.add(worker)
        time.sleep(0.1)
    os._exit(RUN_ME_AGAIN)


def main() -> int:
    signals = StopSignals()
    # torch's C++ warnings about lost connections would bury the cause of a failure.
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
    print(f"Starting the ranks on {platform.node()}.", flush=True)
    head_start = HeadStart(sys.argv[1:])
    threading.Thread(target=_pass_on, args=(signals, head_start), daemon=True).start()

    with without_collection():
        from torch.distributed import DistError
        from torch.distributed.elastic.rendezvous import RendezvousError

        from stagerun.apps import torchrun

    head_start.hand_to_torchrun()
    with tempfile.TemporaryDirectory() as scratch, contextlib.closing(head_start):
        marker = Path(scratch) / "stopped"
        os.environ |= {LAUNCHER_PID: str(os.getpid()), STOP_MARKER: str(marker)}
        try:
            return torchrun.launch(our_workers=True, is_signalled=signals.arrived.is_set)
        except (RendezvousError, DistError) as error:
            # If the node that hosts the rendezvous leaves first, torchrun forgets its workers' status.
            if marker.exists():
                return RUN_ME_AGAIN
            if not str(error).startswith("The connection to the C10d store has failed"):
                print(f"Error: the nodes could not meet: {error}", file=sys.stderr)
            return 1


if __name__ == "__main__":
    sys.exit(main())
