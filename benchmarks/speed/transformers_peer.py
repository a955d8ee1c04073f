"""A plain script with transformers, peft or datasets. With several ranks, each has a copy of the model."""

import os

import torch
from peer import first_label, job, read_rows, write_results
from transformers import AutoModelForCausalLM, AutoTokenizer

DTYPE = torch.bfloat16 if job.precision == "bf16" else torch.float32
RANK = int(os.environ.get("RANK", 0))


def batches():
    """Sorted by length, so that they have little padding, and dealt out so that the ranks get equal work."""
    rows = sorted(read_rows(), key=lambda row: -len(row["input_ids"]))[RANK :: job.ranks]
    return (rows[first : first + job.batch] for first in range(0, len(rows), job.batch))


def score():
    model = AutoModelForCausalLM.from_pretrained(job.model, dtype=DTYPE)
    for batch in batches():
        ids = torch.nn.utils.rnn.pad_sequence(
            [torch.tensor(it["input_ids"]) for it in batch], batch_first=True
        )
        for logits, row in zip(model(ids, use_cache=False).logits, batch, strict=True):
            labels = torch.tensor(row["labels"][first_label(row) :])
            own = logits[first_label(row) - 1 :][: len(labels)].float()
            loss = torch.nn.functional.cross_entropy(own, labels, reduction="sum")
            yield {"logprob": -loss.item(), "tokens": len(labels)}


def merge():
    from peft import AutoPeftModelForCausalLM

    AutoPeftModelForCausalLM.from_pretrained(job.model).merge_and_unload().save_pretrained(job.out)
    AutoTokenizer.from_pretrained(job.model).save_pretrained(job.out)
    return ()


def data():
    from datasets import load_dataset

    tokenizer = AutoTokenizer.from_pretrained(job.model)
    rows = load_dataset("json", data_files=job.data, split="train", cache_dir=f"{job.out}-cache")
    rows.map(lambda it: tokenizer.apply_chat_template(it["messages"]), batched=True)
    return ()


with torch.inference_mode():
    write_results(globals()[job.task](), RANK)
