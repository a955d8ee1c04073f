"""Peaks against parallel.memory_gb: QLoRA at 8B, unlike ranks, a large layer, and a long document."""

import argparse
import bisect
import json
import random
import tempfile
from pathlib import Path

from peaks import plan, run_and_report, save_random_model

LLAMA_8B = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "vocab_size": 128256}
LLAMA_8B |= {"num_attention_heads": 32, "num_key_value_heads": 8}
SMALL = {"hidden_size": 768, "intermediate_size": 2048, "num_hidden_layers": 28, "vocab_size": 49152}
SMALL |= {"num_attention_heads": 12, "num_key_value_heads": 4, "tie_word_embeddings": True}
_NARROW = {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2, "vocab_size": 49152}
_NARROW |= {"tie_word_embeddings": True}


def qlora(folder, words):
    if not (folder / "config.json").exists():
        save_random_model(folder, **LLAMA_8B)
    keys = ["model.quantize=nf4", "model.lora.rank=16", "parallel.memory_gb=3.5"]
    run_and_report(4, [*keys, "data.micro_tokens=128", "train.microbatches=4", "train.steps=1", *words])


def unlike(folder, words):
    save_random_model(folder, **SMALL)
    words = ["data.micro_tokens=256", "train.microbatches=4", "train.steps=3", "checkpoint.every=1", *words]
    print(plan(3, [*words, "parallel.memory_gb=1.5"]).splitlines()[-1])
    run_and_report(3, [*words, "parallel.memory_gb=3,1.5,1.5"])


def experts(folder, words):
    """Two layers, of which either one is more than a rank can train."""
    sizes = {"num_experts": 64, "num_experts_per_tok": 2, "moe_intermediate_size": 5120, "hidden_size": 256}
    save_random_model(folder, "qwen3_moe", **_NARROW | sizes)
    words = [
        "data.micro_tokens=256",
        "train.microbatches=4",
        "train.steps=2",
        "parallel.memory_gb=3.5",
        *words,
    ]
    print(plan(4, [*words, "parallel.pp=2", "parallel.ep=1"]))
    run_and_report(4, [*words, "parallel.pp=1"])


def context(folder, words):
    """One document, three times as long as the longest that fits one rank."""
    sizes = {"hidden_size": 256, "intermediate_size": 16384, "max_position_embeddings": 2**17}
    save_random_model(folder, **_NARROW | sizes)
    words = [it for it in words if not it.startswith(("data.p", "data.c"))]
    words += ["train.microbatches=1", "train.steps=1", "parallel.memory_gb=3.5", "parallel.pp=1"]

    def does_not_fit(tokens):
        return "This fits" not in plan(1, [*words, f"data.micro_tokens={tokens}"])

    lengths = range(1024, 2**14, 512)
    tokens = 3 * (longest := lengths[bisect.bisect(lengths, False, key=does_not_fit) - 1])
    print(f"One rank holds {longest:,} tokens.")
    (folder / "rows.jsonl").write_text(
        json.dumps({"input_ids": random.Random(0).choices(range(9, 999), k=tokens)})
    )
    run_and_report(4, [*words, f"data.path={folder / 'rows.jsonl'}", f"data.micro_tokens={tokens}"])


CASES = {it.__name__: it for it in (qlora, unlike, experts, context)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gsm8k", type=Path, help="the folder that holds train.jsonl")
    parser.add_argument("case", choices=CASES)
    parser.add_argument("keys", nargs="*", help="more key=value for the job")
    parser.add_argument(
        "--model", type=Path, help="a folder to keep the random model in. qlora's takes 16 GB"
    )
    options = parser.parse_intermixed_args()
    with tempfile.TemporaryDirectory() as scratch:
        (folder := options.model or Path(scratch)).mkdir(exist_ok=True)
        words = [f"model.name={folder}", f"data.path={options.gsm8k / 'train.jsonl'}", "device=cpu"]
        words += ["data.prompt=question", "data.completion=answer", *options.keys]
        CASES[options.case](folder, words)


if __name__ == "__main__":
    main()
