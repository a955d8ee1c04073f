"""Runs a job on CPU ranks, and reports each one's peak memory over its whole life, and the plan's."""

import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from stagerun.common.environment import NO_MALLOC_CACHE, TUNABLES

GB = 2**30
_WORKER = """
import os, resource
from stagerun.apps.train import main
main()
os.write(1, f"<peak {os.environ['RANK']} {resource.getrusage(0).ru_maxrss * 1024}>".encode())
"""


def save_random_model(folder, family="llama", **sizes):
    """In bf16, a file for each layer. The tensors are cut from one pool of numbers, which is quick."""
    config = AutoConfig.for_model(family, **sizes, dtype="bfloat16")
    with torch.device("meta"):
        shapes = AutoModelForCausalLM.from_config(config).state_dict()
    torch.manual_seed(0)
    pool, files = (0.02 * torch.randn(2**24 + 1)).bfloat16(), {}
    for name in shapes:
        part = re.sub(r"(\.\d+)\..*", r"\1", name)
        files.setdefault(f"{part}.safetensors", []).append(name)
    for file, names in files.items():
        tensors = {name: torch.ones_like(shapes[name], device="cpu", dtype=torch.bfloat16) for name in names}
        for tensor in (it for it in tensors.values() if it.ndim > 1):
            for part in tensor.view(-1).split(len(pool)):
                part.copy_(pool[: len(part)])
        save_file(tensors, folder / file, {"format": "pt"})
    index = {"metadata": {}, "weight_map": {name: file for file, names in files.items() for name in names}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    config.save_pretrained(folder)
    AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M").save_pretrained(folder)


def plan(ranks, words):
    command = [Path(sys.executable).with_name("stagerun"), "plan", "-j", str(ranks), *words]
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=False).stdout


def run_and_report(ranks, words):
    with tempfile.TemporaryDirectory() as scratch:
        (worker := Path(scratch) / "worker.py").write_text(_WORKER)
        out, start, lines = Path(scratch) / "run", time.time(), []
        launcher = [
            sys.executable,
            "-m",
            "stagerun.apps.launcher",
            "--standalone",
            f"--nproc-per-node={ranks}",
        ]
        # The components set it for such a job.
        environment = os.environ | {TUNABLES: NO_MALLOC_CACHE}
        command = [*launcher, worker, *words, f"out={out}"]
        with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as job:
            for line in job.stdout:
                print(f"{time.time() - start:5.0f} s  {line}", end="", flush=True)
                lines.append(line)
        if job.returncode:
            sys.exit(job.returncode)
        whole = time.time() - start
        steps = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
        # It is written once the model is loaded.
        loading = (out / "config.yaml").stat().st_mtime - start
    training = sum(step["seconds"] for step in steps)
    rest = whole - loading - training
    print(f"\nStart-up and loading {loading:.0f} s, steps {training:.0f} s, the rest {rest:.0f} s")
    print(f"{steps[-1]['tokens'] / steps[-1]['seconds']:.1f} tokens/s in the last step")
    table = re.findall(r"^ *([\d,]+)  .* ([\d.]+)  (?:embedding|layer)", plan(ranks, words), re.MULTILINE)
    planned = {rank: peak for own, peak in table for rank in own.split(",")}
    for rank, peak in sorted(re.findall(r"<peak (\d+) (\d+)>", "".join(lines))):
        measured, estimate = int(peak) / GB, float(planned[rank])
        print(f"rank {rank}: peak {measured:.2f} GB, planned {estimate:.2f} ({estimate / measured - 1:+.0%})")
