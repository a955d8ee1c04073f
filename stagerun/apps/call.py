"""Calls a function that was sent from Python, and leaves its value or its error in the payload."""

import contextlib
import os
import pickle
import sys
import time
import traceback

import cloudpickle

from stagerun.common.environment import ARRAY_INDEX, PAYLOAD
from stagerun.common.errors import JobError
from stagerun.common.masking import has_credentials, masked
from stagerun.storage import retries
from stagerun.storage.places import place
from stagerun.user_code.payload import Payload, received


def main() -> None:
    element, rank = os.environ.get(ARRAY_INDEX, "0"), os.environ.get("RANK", "0")
    payload, who = Payload(place(os.environ[PAYLOAD])), f"{element}-{rank}"
    retries.keep_trying_for(retries.JOB_SECONDS)
    try:
        args, kwargs = received(f"arguments-{element}")
        payload.put(f"value-{who}", received("function")(*args, **kwargs))
    except Exception as error:
        text, pickled = masked("".join(traceback.format_exception(error))), None
        print(text, end="", file=sys.stderr, flush=True)
        with contextlib.suppress(pickle.PicklingError, TypeError):
            pickled = None if has_credentials(text) else cloudpickle.dumps(error)
        with contextlib.suppress(OSError, JobError):
            payload.put(f"error-{who}", (time.time(), rank, text, pickled))
        # A normal exit may wait for ranks that wait for this one.
        sys.stdout.flush()
        os._exit(1)


if __name__ == "__main__":
    main()
