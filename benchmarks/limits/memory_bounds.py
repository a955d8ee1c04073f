"""Peaks against parallel.memory_gb: QLoRA at Llama-8B's size, and a full fine-tune on unlike ranks."""

import argparse
import tempfile
from pathlib import Path

from peaks import plan, run_and_report, save_random_llama

LLAMA_8B = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "vocab_size": 128256}
LLAMA_8B |= {"num_attention_heads": 32, "num_key_value_heads": 8}
SMALL = {"hidden_size": 768, "intermediate_size": 2048, "num_hidden_layers": 28, "vocab_size": 49152}
SMALL |= {"num_attention_heads": 12, "num_key_value_heads": 4, "tie_word_embeddings": True}


def qlora(folder, words):
    if not (folder / "config.json").exists():
        save_random_llama(folder, **LLAMA_8B)
    keys = ["model.quantize=nf4", "model.lora.rank=16", "parallel.memory_gb=3.5"]
    run_and_report(4, [*keys, "data.micro_tokens=128", "train.microbatches=4", "train.steps=1", *words])


def unlike(folder, words):
    save_random_llama(folder, **SMALL)
    words = ["data.micro_tokens=256", "train.microbatches=4", "train.steps=3", "checkpoint.every=1", *words]
    print(plan(3, [*words, "parallel.memory_gb=1.5"]).splitlines()[-1])
    run_and_report(3, [*words, "parallel.memory_gb=3,1.5,1.5"])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gsm8k", type=Path, help="the folder that holds train.jsonl")
    parser.add_argument("case", choices=["qlora", "unlike"])
    parser.add_argument("keys", nargs="*", help="more key=value for the job")
    parser.add_argument(
        "--model", type=Path, help="a folder to keep the random model in. qlora's takes 16 GB"
    )
    options = parser.parse_intermixed_args()
    with tempfile.TemporaryDirectory() as scratch:
        (folder := options.model or Path(scratch)).mkdir(exist_ok=True)
        words = [f"model.name={folder}", f"data.path={options.gsm8k / 'train.jsonl'}", "device=cpu"]
        words += ["data.prompt=question", "data.completion=answer", *options.keys]
        {"qlora": qlora, "unlike": unlike}[options.case](folder, words)


if __name__ == "__main__":
    main()
