"""Times the steps of a job on a `Network`."""

import json
import os
import sys
import tempfile
import time
from pathlib import Path

BENCHMARKS = Path(__file__).parent.parent
MODEL = "HuggingFaceTB/SmolLM2-135M"
PACKS, PACK_TOKENS = 8, 576


def timed_steps(network, command, rates, environment=None):
    """Runs an untimed step, and then one step at each of the rates. `command` gets the run's folder.

    Returns each step's tokens/s and the MB that it sent, and what the job printed.
    """
    with tempfile.TemporaryDirectory() as scratch:
        out, log, steps = Path(scratch) / "run", Path(scratch) / "log", []
        environment = (environment or {}) | {"STEPS": str(len(rates) + 1)}
        with network.ranks(command(out), log, environment) as ranks:
            _wait_for_step(1, out, ranks, log)
            for number, mbit in enumerate(rates, 2):
                network.limit(mbit)
                before = network.bytes_sent()
                line = _wait_for_step(number, out, ranks, log)
                sent = (network.bytes_sent() - before) / 2**20
                steps.append({"rate": line["tokens"] / line["seconds"], "mb": sent})
        return steps, log.read_text()


def ours(network, gsm8k, mbit, steps, keys=()):
    """stagerun plans for the link that it finds at start-up, so each rate needs a run of its own."""
    words = [
        f"model.name={MODEL}",
        f"data.path={gsm8k / 'train.jsonl'}",
        "device=cpu",
        "model.precision=fp32",
    ]
    words += ["data.prompt=question", "data.completion=answer"]
    words += [f"data.micro_tokens={PACK_TOKENS}", f"train.microbatches={PACKS}", *keys]
    network.limit(mbit)
    found, log = timed_steps(
        network,
        lambda out: [sys.executable, BENCHMARKS / "timed_train.py", *words, f"out={out}"],
        [None] * steps,
    )
    if os.environ.get("VERBOSE"):
        print(log, file=sys.stderr)
    return {"rate": steps / sum(1 / it["rate"] for it in found), "mb": sum(it["mb"] for it in found) / steps}


def _wait_for_step(number, out, ranks, log):
    while True:
        ended = any(rank.poll() is not None for rank in ranks)
        text = (out / "metrics.jsonl").read_text() if (out / "metrics.jsonl").exists() else ""
        if text.count("\n") >= number:
            return json.loads(text.splitlines()[number - 1])
        if ended:
            sys.exit(log.read_text())
        time.sleep(0.05)
