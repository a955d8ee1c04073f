"""Reward functions for the tests. A job names them by this file."""

import asyncio
import json
import math
import os
import signal
import subprocess
import time

import numpy as np


def named(*names):
    return ",".join(f"{__file__}:{name}" for name in names)


def low_ids(completion_ids, **_):
    return [sum(token < 130 for token in ids) / len(ids) for ids in completion_ids]


def flat_for_some(completion_ids, kind):
    return [1 if own == "flat" else it for it, own in zip(low_ids(completion_ids), kind, strict=True)]


async def length_or_none(completion_ids):
    await asyncio.sleep(0)
    return [None if ids[0] % 3 == 0 else len(ids) for ids in completion_ids]


def constant(completions):
    return [1.0] * len(completions)


def recording(prompts, completions, completion_ids, trainer_state, log_metric, log_extra, **columns):
    # As libraries that check mathematics do. It works only in a main thread.
    signal.signal(signal.SIGALRM, signal.SIG_IGN)
    call = {"prompts": prompts, "completions": completions, "completion_ids": completion_ids}
    with open(os.environ["STAGERUN_TEST_CALLS"], "a") as file:
        print(json.dumps(call | {"columns": columns, "step": trainer_state.global_step}), file=file)
    log_metric("replies", len(prompts))
    log_extra("first", np.array([ids[0] for ids in completion_ids]))
    return low_ids(completion_ids)


def faulty(completion_ids, kind, trainer_state):
    """Fails in the second step, on a row of the kind "flat", in the way that the environment names."""
    values, fault = low_ids(completion_ids), os.environ.get("STAGERUN_TEST_FAULT")
    if not (fault and trainer_state.global_step and "flat" in kind):
        return values
    if fault == "raises":
        raise KeyError("no such answer")
    if fault == "hangs":
        child = subprocess.Popen(["sleep", "100"])
        print(f"<child {child.pid}>", flush=True)
        time.sleep(100)
    if fault == "crashes":
        os.kill(os.getpid(), signal.SIGKILL)
    if fault == "short":
        return values[1:]
    values[kind.index("flat")] = math.nan
    return values


def vowels(completion, row):
    return sum(map(completion.count, "aeiou"))


def is_even(completion, row):
    return len(completion) % 2 == 0


def in_parts(completion, row):
    return {"reward": len(completion), "first": len(row["prompt"])}


def fails_late(completions, prompts):
    """On the row whose prompt is "late", while the environment asks for that."""
    with open(os.environ["STAGERUN_TEST_CALLS"], "a") as file:
        print(len(completions), file=file)
    if "late" in prompts and os.environ.get("STAGERUN_TEST_FAULT"):
        raise KeyError("no such answer")
    return list(map(len, completions))
