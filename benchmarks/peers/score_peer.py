"""Scoring with plain transformers: a whole copy for each rank, rows sorted by length, in batches of 8."""

import argparse
import json
import os
import resource
import sys
import time

import torch
import torch.distributed as dist
import torch.nn.functional as F
from transformers import AutoModelForCausalLM

BATCH = 8
parser = argparse.ArgumentParser()
for name in ("model", "data", "precision"):
    parser.add_argument(f"--{name}", required=True)
options = parser.parse_args()

dist.init_process_group("gloo")
dtype = torch.bfloat16 if options.precision == "bf16" else torch.float32
model = AutoModelForCausalLM.from_pretrained(options.model, dtype=dtype)
with open(options.data) as file:
    pairs = [(row["prompt"], row["completion"]) for row in map(json.loads, file)]
pairs = sorted(pairs, key=lambda pair: -sum(map(len, pair)))
own = pairs[dist.get_rank() :: dist.get_world_size()]

dist.barrier()
start, total = time.perf_counter(), 0.0
with torch.inference_mode():
    for first in range(0, len(own), BATCH):
        batch = own[first : first + BATCH]
        ids = torch.nn.utils.rnn.pad_sequence([torch.tensor(p + a) for p, a in batch], batch_first=True)
        for logits, (prompt, answer) in zip(model(ids, use_cache=False).logits, batch, strict=True):
            scored = logits[len(prompt) - 1 :][: len(answer)].float()
            total -= F.cross_entropy(scored, torch.tensor(answer), reduction="sum").item()
found = [None] * dist.get_world_size()
dist.all_gather_object(found, (total, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024))
if dist.get_rank() == 0:
    totals, peaks = zip(*found, strict=True)
    print(json.dumps({"logprob": sum(totals), "seconds": time.perf_counter() - start, "peak_mb": max(peaks)}))
sys.stdout.flush()
dist.barrier()
# gloo's threads sometimes abort a normal exit.
os._exit(0)
