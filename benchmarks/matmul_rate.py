"""FLOP/s of all ranks at once on the model's widest product, with torch's matmul and with ours."""

import json
import os
import sys
import time

import torch
import torch.distributed as dist
import torch.nn.functional as F

from stagerun.models.kernels import onednn_linear

SECONDS = 2
dtype = torch.bfloat16 if sys.argv[1] == "bf16" else torch.float32
left, right = torch.randn(576, 576, dtype=dtype), torch.randn(1536, 576, dtype=dtype)


def rate(linear):
    dist.barrier()
    start, count = time.perf_counter(), 0
    while (seconds := time.perf_counter() - start) < SECONDS:
        linear(left, right)
        count += 1
    total = torch.tensor(count * 2 * len(left) * right.numel() / seconds)
    dist.all_reduce(total)
    return total.item()


dist.init_process_group("gloo")
rates = {"torch": rate(F.linear), "ours": rate(onednn_linear.linear)}
if dist.get_rank() == 0:
    print(json.dumps(rates | {"best": max(rates.values())}), flush=True)
dist.barrier()
# gloo's threads sometimes abort a normal exit.
os._exit(0)
