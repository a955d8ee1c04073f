"""Batched `generate` of transformers, on a whole copy for each rank. It prints its tokens and seconds."""

import argparse
import json
import os
import resource
import sys
import time

import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM, AutoTokenizer

parser = argparse.ArgumentParser()
for name in ("model", "data", "precision"):
    parser.add_argument(f"--{name}", required=True)
for name in ("batch", "new-tokens"):
    parser.add_argument(f"--{name}", type=int, required=True)
options = parser.parse_args()

dist.init_process_group("gloo")
tokenizer = AutoTokenizer.from_pretrained(options.model, padding_side="left")
dtype = torch.bfloat16 if options.precision == "bf16" else torch.float32
model = AutoModelForCausalLM.from_pretrained(options.model, dtype=dtype)
with open(options.data) as file:
    # Sorted, so that a batch has little padding, and dealt out so that the copies get equal work.
    prompts = sorted((json.loads(line)["prompt"] for line in file), key=len)
prompts = prompts[dist.get_rank() :: dist.get_world_size()]

dist.barrier()
start, tokens = time.perf_counter(), 0
for first in range(0, len(prompts), options.batch):
    batch = tokenizer.pad({"input_ids": prompts[first : first + options.batch]}, return_tensors="pt")
    with torch.inference_mode():
        whole = model.generate(**batch, max_new_tokens=options.new_tokens, do_sample=False)
    for reply in whole[:, batch.input_ids.shape[1] :].tolist():
        tokens += reply.index(tokenizer.eos_token_id) + 1 if tokenizer.eos_token_id in reply else len(reply)
found = [None] * dist.get_world_size()
dist.all_gather_object(found, (tokens, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024))
if dist.get_rank() == 0:
    counts, peaks = zip(*found, strict=True)
    print(json.dumps({"tokens": sum(counts), "seconds": time.perf_counter() - start, "peak_mb": max(peaks)}))
sys.stdout.flush()
dist.barrier()
# gloo's threads sometimes abort a normal exit.
os._exit(0)
