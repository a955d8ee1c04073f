"""Real tokens/s of fine-tuning a random Llama of 1.2B parameters on one GPU: stagerun, and then its peer.

It downloads nothing. The rows are random tokens, with lengths like those of an instruction data set.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer, models

HERE = Path(__file__).resolve().parent
# The shape of Llama 3.2 1B, and one that a CPU can rehearse with.
SHAPES = {
    "cuda": {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "vocab_size": 128256},
    "cpu": {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "vocab_size": 500},
}
HEAD_WIDTH = {"cuda": 64, "cpu": 16}
WARM_UP_STEPS = 3
# A step has 8 such packs, as with stagerun's default keys on a large set. Every contestant keeps its size.
PACK_TOKENS = {"cuda": 2048, "cpu": 256}


def prepare(folder, device):
    heads = SHAPES[device]["hidden_size"] // HEAD_WIDTH[device]
    config = SHAPES[device] | {
        "model_type": "llama",
        "num_attention_heads": heads,
        "num_key_value_heads": heads // 4,
    }
    (folder / "config.json").write_text(json.dumps(config | {"tie_word_embeddings": True}))
    Tokenizer(models.WordLevel({"<end>": 0, "a": 1, "b": 2}, "a")).save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<end>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    draw = np.random.RandomState(0)
    lengths = draw.lognormal(np.log(350), 0.7, 2000).clip(16, PACK_TOKENS[device]).astype(int)
    rows = ({"input_ids": draw.randint(1, config["vocab_size"], length).tolist()} for length in lengths)
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def ours(folder, options, keys):
    """The first steps of a long job, so that it makes a long job's choices."""
    out = Path(tempfile.mkdtemp(dir=folder))
    keys = keys | {"model.name": folder, "model.init": "random", "data.path": folder / "rows.jsonl"}
    keys |= {"out": out, "device": options.device, "data.cache": folder / "cache"}
    keys |= {"train.steps": 10_000 if options.device == "cuda" else 100, "report.tensorboard": False}
    words = [sys.executable, HERE.parent / "timed_train.py", *(f"{key}={it}" for key, it in keys.items())]
    environment = os.environ | {"STEPS": str(WARM_UP_STEPS + options.steps)}
    if subprocess.run(words, env=environment).returncode:
        return None
    steps = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()][WARM_UP_STEPS:]
    seconds = sum(step["seconds"] for step in steps)
    return {
        "rate": sum(step["tokens"] for step in steps) / seconds,
        "peak_mb": steps[-1]["peak_mb"],
        "mfu": sum(step.get("mfu", 0) * step["seconds"] for step in steps) / seconds,
    }


def results_of(script, *arguments):
    """The script's lines of JSON. Its other output is shown at once, in case time runs out."""
    words = [sys.executable, HERE / script, *map(str, arguments)]
    with subprocess.Popen(words, stdout=subprocess.PIPE, text=True) as child:
        for line in child.stdout:
            if line.startswith('{"'):
                yield json.loads(line)
            else:
                print(line, end="")


def shown(name, figures):
    share = f", {figures['mfu']:.1%} of the peak FLOP/s" if figures.get("mfu") else ""
    print(f"{name}: {figures['rate']:,.0f} tokens/s in {figures['peak_mb']:,.0f} MB{share}", flush=True)
    return figures | {"name": name}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda", choices=SHAPES)
    parser.add_argument("--steps", type=int, help="how many are timed. Default: 20, or 1 on a CPU")
    options = parser.parse_args()
    options.steps = options.steps or (20 if options.device == "cuda" else 1)
    pack = PACK_TOKENS[options.device]
    settings = {
        "stagerun, default keys": {"data.micro_tokens": pack, "train.microbatches": 8},
        f"stagerun, 2 packs of {4 * pack:,}": {"data.micro_tokens": 4 * pack, "train.microbatches": 2},
    }
    with tempfile.TemporaryDirectory() as scratch:
        prepare(folder := Path(scratch), options.device)
        own = [
            shown(name, found) for name, keys in settings.items() if (found := ours(folder, options, keys))
        ]
        peers = results_of("peer.py", folder, options.device, 8 * pack, WARM_UP_STEPS, options.steps)
        others = [shown(figures["name"], figures) for figures in peers]
    if others:
        best = max(others, key=lambda figures: figures["rate"])
        print(f"\nThe fastest peer is {best['name']}.")
        for figures in own:
            speed, memory = (figures[name] / best[name] for name in ("rate", "peak_mb"))
            print(f"{figures['name']}: {speed:.2f} times its speed, in {memory:.2f} of its memory")
    return len(own) < len(settings) or not others


if __name__ == "__main__":
    sys.exit(main())
