"""The peer of speed.py: transformers, padding-free and compiled, with fp32 weights under autocast.

It gets the flash kernel that stagerun uses, fused AdamW, and passes that are full to the last token. It
prints a line of JSON for each of its settings that runs.
"""

import gc
import importlib.util
import inspect
import itertools
import json
import resource
import sys
import time
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch.nn.attention.varlen import varlen_attn
from transformers import AttentionInterface, AutoConfig, AutoModelForCausalLM

FOLDER, DEVICE = Path(sys.argv[1]), sys.argv[2]
STEP_TOKENS, WARM_UP_STEPS, STEPS = map(int, sys.argv[3:])
ON_GPU = DEVICE == "cuda"
ROWS = [json.loads(line)["input_ids"] for line in (FOLDER / "rows.jsonl").read_text().splitlines()]
LONGEST = max(map(len, ROWS))
GROUPED = {"enable_gqa": True} if "enable_gqa" in inspect.signature(varlen_attn).parameters else {}


def flash(module, query, key, value, mask, scaling, cu_seq_lens_q, **_):
    q, k, v = (states.squeeze(0).transpose(0, 1).to(value.dtype) for states in (query, key, value))
    ends = cu_seq_lens_q
    output = varlen_attn(q, k, v, ends, ends, LONGEST, LONGEST, scale=scaling, window_size=(-1, 0), **GROUPED)
    return output[None], None


def passes(size):
    """The rows end to end, cut into passes. They are on the device before the clock starts."""
    tokens = np.concatenate(ROWS)
    positions = np.concatenate([np.arange(len(row)) for row in ROWS])
    made = []
    for start in range(0, len(tokens) - size, size):
        own = slice(start, start + size)
        ends = np.union1d(np.flatnonzero(positions[own] == 0), [0, size]).astype(np.int32)
        following = slice(start + 1, start + size + 1)
        labels = np.where(positions[following] == 0, -100, tokens[following])
        arrays = (tokens[own][None], positions[own][None], ends, labels)
        made.append([torch.as_tensor(it, device=DEVICE) for it in arrays])
        torch._dynamo.maybe_mark_dynamic(made[-1][2], 0)
    return itertools.cycle(made)


def plain_loss(weight, hidden, labels):
    return F.cross_entropy(F.linear(hidden, weight).float(), labels)


def liger_loss(*arguments):
    from liger_kernel.transformers import LigerFusedLinearCrossEntropyLoss

    return LigerFusedLinearCrossEntropyLoss()(*arguments)


def measure(model, optimizer, loss_of, size):
    batches = passes(size)
    for step in range(WARM_UP_STEPS + STEPS):
        if step == WARM_UP_STEPS:
            if ON_GPU:
                torch.cuda.synchronize()
                torch.cuda.reset_peak_memory_stats()
            start = time.perf_counter()
        for tokens, positions, ends, labels in itertools.islice(batches, STEP_TOKENS // size):
            with torch.autocast(DEVICE, torch.bfloat16, enabled=ON_GPU):
                hidden = model.model(tokens, position_ids=positions, cu_seq_lens_q=ends, use_cache=False)[0]
                loss = loss_of(model.lm_head.weight, hidden.squeeze(0), labels)
            (loss * size / STEP_TOKENS).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()
    assert loss.isfinite()
    rate = STEPS * STEP_TOKENS / (time.perf_counter() - start)
    resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10
    return {"rate": rate, "peak_mb": torch.cuda.max_memory_allocated() / 2**20 if ON_GPU else resident}


def settings(model):
    """Each one's name, loss and tokens in a pass. It changes the model on the way."""
    if not ON_GPU:
        yield "uncompiled", plain_loss, 512
        return
    for module in (*model.model.layers, model.model.norm):
        module.compile()
    compiled_loss = torch.compile(plain_loss, dynamic=False)
    yield "compiled", compiled_loss, STEP_TOKENS
    if importlib.util.find_spec("liger_kernel"):
        yield "compiled, with Liger's loss", liger_loss, STEP_TOKENS
    # Else a second size would make every shape dynamic, and slower.
    torch._dynamo.reset()
    yield "compiled", compiled_loss, 2048


def main():
    AttentionInterface.register("flash", flash)
    with torch.device(DEVICE):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(FOLDER))
    if ON_GPU:
        model.config._attn_implementation = "flash"
    optimizer = torch.optim.AdamW(model.parameters(), 2e-5, weight_decay=0, fused=True)
    for name, loss_of, size in settings(model):
        name = f"transformers, {name}, {size:,} tokens a pass"
        try:
            print(json.dumps({"name": name} | measure(model, optimizer, loss_of, size)), flush=True)
        except Exception as error:
            print(f"{name} did not run: {error!r:.500}", flush=True)
        optimizer.zero_grad()
        gc.collect()


if __name__ == "__main__":
    main()
