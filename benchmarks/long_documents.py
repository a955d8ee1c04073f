"""Peak memory of training on one long document, against what `stagerun plan` estimates.

The models are tiny but for one thing each, so that whatever grows with the document stands out.
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from running import overrides, read_lines
from tokenizers import Tokenizer, models
from transformers import AutoConfig, PreTrainedTokenizerFast

SIZES = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2, "vocab_size": 1000}
SIZES |= {
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 16,
    "max_position_embeddings": 32768,
}
MODELS = {
    "Llama with 131,072 words": ("llama", {"vocab_size": 131072}),
    "Gemma 2": ("gemma2", {}),
    "Soft-capped head with 49,152 words": ("gemma2", {"vocab_size": 49152}),
    "Mistral": ("mistral", {"sliding_window": 4096}),
}


def measure(folder, tokens):
    """The peak and its estimate, in MB."""
    ids = np.random.RandomState(0).randint(3, 1000, tokens - 1).tolist()
    (data := folder / f"{tokens}.jsonl").write_text(json.dumps({"input_ids": ids}))
    keys = {"model.name": folder, "model.init": "random", "model.precision": "fp32", "device": "cpu"}
    keys |= {"data.path": data, "data.cache": folder / "cache", "data.micro_tokens": tokens}
    keys |= {
        "train.microbatches": 1,
        "train.steps": 2,
        "model.compile": "never",
        "out": folder / f"run-{tokens}",
    }
    keys |= {"report.html": False}
    command = [Path(sys.executable).with_name("stagerun"), "plan", "-j", "1", *overrides(keys)]
    estimate = float(re.search(r"([\d.]+)  embedding", subprocess.check_output(command, text=True))[1])
    # With room to spare, a rank keeps the memory that it frees, and its peak says little.
    keys["parallel.memory_gb"] = 1.1 * estimate
    subprocess.run(
        [sys.executable, "-m", "stagerun.apps.train", *overrides(keys)], check=True, capture_output=True
    )
    return read_lines(keys["out"] / "metrics.jsonl")[-1]["peak_mb"], 1024 * estimate


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, nargs="+", default=[512, 4096, 16384])
    parser.add_argument("--only", default="", help="the models whose names hold this")
    options = parser.parse_args()
    for name, (family, changes) in MODELS.items():
        if options.only not in name:
            continue
        with tempfile.TemporaryDirectory() as scratch:
            AutoConfig.for_model(family, **SIZES | changes).save_pretrained(scratch)
            words = Tokenizer(models.WordLevel({"<end>": 0, "a": 1, "b": 2}, "a"))
            PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<end>").save_pretrained(scratch)
            for tokens in options.tokens:
                peak, estimate = measure(Path(scratch), tokens)
                planned = f"Planned: {estimate:,.0f} ({estimate / peak - 1:+.0%})"
                print(f"{name}, {tokens:,} tokens: {peak:,.0f} MB. {planned}", flush=True)


if __name__ == "__main__":
    main()
