"""Peak memory of a rank: a 1B model on one rank and on four, FSDP against replicas, and `stagerun plan`."""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig

from stagerun.common.environment import NO_MALLOC_CACHE, TUNABLES

SMALL = "HuggingFaceTB/SmolLM2-135M"
PEAK = "import os, resource; os.write(1, f'<peak {resource.getrusage(0).ru_maxrss // 1024}>'.encode())"
WORKER = f"from stagerun.apps.train import main; main(); {PEAK}"
COMMON = ["device=cpu", "model.precision=fp32", "data.prompt=question", "data.completion=answer"]


def llama(width, depth, heads, groups, inner, vocabulary=49152):
    sizes = {"hidden_size": width, "num_hidden_layers": depth, "intermediate_size": inner}
    return LlamaConfig(num_attention_heads=heads, num_key_value_heads=groups, vocab_size=vocabulary, **sizes)


def peaks(command, tunables=""):
    environment = os.environ | {TUNABLES: tunables}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stdout + done.stderr)
    return max(map(int, re.findall(r"<peak (\d+)>", done.stdout)))


def measure(ranks, words, tunables):
    """The largest rank's MB over its whole life, export included, and the last step's metrics."""
    with tempfile.TemporaryDirectory() as scratch:
        (worker := Path(scratch) / "worker.py").write_text(WORKER)
        launcher = [
            sys.executable,
            "-m",
            "stagerun.apps.launcher",
            "--standalone",
            f"--nproc-per-node={ranks}",
        ]
        whole = peaks([*launcher, worker, *words, f"out={scratch}/run"], tunables)
        return whole, json.loads((Path(scratch) / "run/metrics.jsonl").read_text().splitlines()[-1])


def plan(ranks, words):
    command = [Path(sys.executable).with_name("stagerun"), "plan", "-j", str(ranks), *words]
    # Its status is 1 if the job does not fit.
    output = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=False).stdout
    return 1024 * max(map(float, re.findall(r"([\d.]+)  (?:embedding|layer)", output)))


def row(name, ranks, words, bare, tunables=""):
    whole, last = measure(ranks, words, tunables)
    training = last["peak_mb"]
    planned = plan(ranks, words)
    print(
        f"{name:34} {whole:6,} MB, {whole - bare:6,} above a bare import; in training {training:6,.0f}, "
        f"planned {planned:6,.0f} ({planned / training - 1:+.0%}); {last['seconds']:.1f} s a step",
        flush=True,
    )
    return whole - bare


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gsm8k", type=Path, help="the folder that holds train.jsonl")
    parser.add_argument("--only", choices=["small", "large", "plans"])
    options = parser.parse_args()
    common = [*COMMON, f"data.path={options.gsm8k / 'train.jsonl'}"]
    bare = peaks([sys.executable, "-c", f"import stagerun.apps.worker; {PEAK}"])
    print(f"A bare import takes {bare} MB.")
    if options.only in (None, "small"):
        small = [*common, f"model.name={SMALL}", "train.steps=3"]
        row("135M, 2 stages", 2, [*small, "data.micro_tokens=576", "train.microbatches=4"], bare)
        small += ["data.micro_tokens=128", "train.microbatches=2", "parallel.pp=1"]
        plain = row("135M, 2 replicas", 2, small, bare)
        for key in ("shard", "recompute"):
            # The components set the first.
            for how, tunables in (("", NO_MALLOC_CACHE), (", no tunables", "")):
                used = row(f"135M, {key}{how}", 2, [*small, f"parallel.{key}=true"], bare, tunables)
                print(f"  {used / plain:.0%}")
    with tempfile.TemporaryDirectory() as folder:
        if options.only in (None, "large"):
            model = AutoModelForCausalLM.from_config(llama(2048, 20, 32, 4, 5632), dtype=torch.bfloat16)
            print(f"The large model has {model.num_parameters() / 1e9:.2f}B parameters.")
            model.save_pretrained(folder)
            AutoTokenizer.from_pretrained(SMALL).save_pretrained(folder)
            del model
            large = [*common, f"model.name={folder}", "model.lora.rank=16", "model.lora.merge=true"]
            large += [
                "parallel.recompute=true",
                "data.micro_tokens=512",
                "train.microbatches=4",
                "train.steps=1",
            ]
            one = row("1B, LoRA, recomputed, 1 process", 1, large, bare, NO_MALLOC_CACHE)
            print(f"  {row('1B, LoRA, recomputed, 4 stages', 4, large, bare, NO_MALLOC_CACHE) / one:.0%}")
        if options.only in (None, "plans"):
            sizes = {"70B": (8192, 80, 64, 8, 28672), "405B": (16384, 126, 128, 8, 53248)}
            for name, size in sizes.items():
                llama(*size, vocabulary=128256).save_pretrained(folder)
                start = time.perf_counter()
                plan(32, [f"model.name={folder}", "device=cuda", "parallel.memory_gb=80"])
                print(f"Planning {name} on 32 ranks takes {time.perf_counter() - start:.1f} s.")


if __name__ == "__main__":
    main()
