"""Generated tokens/s of speed.py's random Llama on one GPU: stagerun, and then transformers' `generate`."""

import argparse
import json
import sys
import tempfile
import time
from pathlib import Path

import torch
from speed import SHAPES, prepare, results_of
from transformers import AutoConfig, AutoModelForCausalLM

# The rows, those in flight, and the new tokens.
SIZES = {"cuda": (1024, 256, 128), "cpu": (8, 4, 4)}


def ours(folder, device):
    _, in_flight, new_tokens = SIZES[device]
    keys = {"model.name": folder, "model.init": "random", "data.path": folder / "prompts.jsonl"}
    keys |= {"out": folder / "out", "device": device, "data.cache": folder / "cache", "report.html": False}
    keys |= {"infer.task": "generate", "infer.rows_in_flight": in_flight, "infer.max_new_tokens": new_tokens}
    keys["model.compile"] = "always" if device == "cuda" else "never"
    rounds = list(results_of("timed_engine.py", *(f"{key}={it}" for key, it in keys.items())))
    if len(rounds) < 4:
        sys.exit("stagerun did not run to the end.")
    *warm_up, last = rounds
    print(
        "Not timed: rounds that compile and capture, of",
        ", ".join(f"{it['seconds']:.1f} s" for it in warm_up),
    )
    return last["tokens"] / last["seconds"]


@torch.inference_mode()
def peer(folder, device, prompts):
    """Sorted by length, so that a batch has little padding."""
    _, in_flight, new_tokens = SIZES[device]
    torch.backends.cuda.enable_cudnn_sdp(False)
    with torch.device(device):
        dtype = torch.bfloat16 if device == "cuda" else torch.float32
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder), dtype=dtype).eval()
    ids = torch.ones(in_flight, 16, dtype=torch.long, device=device)
    model.generate(ids, attention_mask=ids, max_new_tokens=4, pad_token_id=0).cpu()
    prompts, start, tokens = sorted(prompts, key=len), time.perf_counter(), 0
    for first in range(0, len(prompts), in_flight):
        rows = [torch.tensor(prompt) for prompt in prompts[first : first + in_flight]]
        ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_side="left").to(device)
        whole = model.generate(ids, attention_mask=ids > 0, max_new_tokens=new_tokens, pad_token_id=0)
        tokens += whole[:, ids.shape[1] :].cpu().numel()
    return tokens / (time.perf_counter() - start)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda", choices=SHAPES)
    device = parser.parse_args().device
    with tempfile.TemporaryDirectory() as scratch:
        prepare(folder := Path(scratch), device)
        lines = (folder / "rows.jsonl").read_text().splitlines()[: SIZES[device][0]]
        prompts = [json.loads(line)["input_ids"][:1024] for line in lines]
        (folder / "prompts.jsonl").write_text("".join(json.dumps({"input_ids": it}) + "\n" for it in prompts))
        print(f"stagerun: {(own := ours(folder, device)):,.0f} tokens/s", flush=True)
        other = peer(folder, device, prompts)
    print(f"transformers: {other:,.0f} tokens/s\nstagerun: {own / other:.2f} times its speed")


if __name__ == "__main__":
    main()
