"""Real gloo ranks that start in milliseconds: each is forked from a server that has done the imports."""

import functools
import importlib
import json
import multiprocessing.forkserver
import os
import signal
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist

_forks = multiprocessing.get_context("forkserver")


@functools.cache
def _start_server():
    _forks.set_forkserver_preload(["warm"])
    # Python 3.11's server does not inherit sys.path, and skips what it cannot import.
    path = os.pathsep.join(filter(None, [str(Path(__file__).parent), os.environ.get("PYTHONPATH")]))
    # A process that has started CUDA cannot fork, and without this even asking for a GPU starts it.
    with mock.patch.dict(os.environ, PYTHONPATH=path, PYTORCH_NVML_BASED_CUDA_CHECK="1"):
        multiprocessing.forkserver.ensure_running()


@dataclass
class Outcome:
    statuses: list
    output: str

    def succeeded(self):
        assert set(self.statuses) == {0}, self.output
        return self

    def stopped(self):
        assert set(self.statuses) == {75}, self.output
        assert self.output.count("Run the same command") == 1, self.output
        return self

    def killed(self):
        assert -signal.SIGKILL in self.statuses, self.output
        return self

    def refused(self, *phrases):
        assert set(self.statuses) == {1}, self.output
        assert self.output.count("Error: ") >= 1 and "Traceback" not in self.output, self.output
        for phrase in phrases:
            assert self.output.count(phrase) == 1, self.output
        return self


def _rank(environment, log, work, args):
    os.environ.update(environment)
    torch.set_num_threads(1)
    with open(log, "a") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    work(*args)


def on_ranks(count, work, *args, timeout=120):
    """Like torchrun, this process holds the store."""
    _start_server()
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    shared = {name: value for name, value in os.environ.items() if name.startswith(("STAGERUN_", "AWS_"))}
    shared |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(store.port), "WORLD_SIZE": str(count)}
    shared |= {"TORCHELASTIC_USE_AGENT_STORE": "True"}
    with tempfile.NamedTemporaryFile("r") as log:
        processes = [
            _forks.Process(
                target=_rank, args=(shared | {"RANK": rank, "LOCAL_RANK": rank}, log.name, work, args)
            )
            for rank in map(str, range(count))
        ]
        deadline = time.monotonic() + timeout
        try:
            for process in processes:
                process.start()
            for process in processes:
                process.join(max(0, deadline - time.monotonic()))
            statuses = [process.exitcode for process in processes]
        finally:
            for process in processes:
                process.kill()
        output = log.read()
    assert None not in statuses, f"The ranks hung.\n{output}"
    return Outcome(statuses, output)


def _pin_default_keys():
    """Most tests count their steps, so the rate and the steps follow neither their task nor their data."""
    from stagerun.runtime import setup

    chosen_keys = setup.chosen_keys

    def pinned(job, feed, has_value):
        chosen = chosen_keys(job, feed, {*has_value, "train.microbatches", "data.micro_tokens"})
        return chosen | ({"train.lr": 2e-5} if "train.lr" in chosen else {})

    setup.chosen_keys = pinned


def app(kind, words, before, pinned=True):
    if pinned:
        _pin_default_keys()
    if before:
        before()
    sys.exit(importlib.import_module(f"stagerun.apps.{kind}").main(words))


def overrides(keys):
    """`train__lr=1` stands for `train.lr=1`."""
    return [f"{key.replace('__', '.')}={value}" for key, value in keys.items()]


def run_app(kind, ranks, model, data, out, before=None, timeout=120, pinned=True, **keys):
    """`before` runs first in each rank, to plant a fault or a spy. `pinned=False` gives a user's defaults."""
    defaults = {"model__precision": "fp32", "device": "cpu"}
    # Drawing would take longer than most of these jobs.
    defaults["report__html"] = False
    if kind == "infer":
        # Left to itself, inference would run these tiny models as replicas.
        defaults["parallel__pp"] = ranks
    else:
        defaults["model__export_dtype"] = "fp32"
    words = overrides(defaults | {"model__name": model, "data__path": data, "out": out} | keys)
    return on_ranks(ranks, app, kind, words, before, pinned, timeout=timeout)


def train(*args, **keys):
    return run_app("train", *args, **keys)


def infer(*args, **keys):
    return run_app("infer", *args, **keys)


def read_lines(path):
    return [json.loads(line) for line in Path(path).read_bytes().splitlines()]


def metrics(out):
    return read_lines(Path(out) / "metrics.jsonl")
