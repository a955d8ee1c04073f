"""A plain script with transformers, peft or datasets. With several ranks, each has a copy of the model."""

import os

import torch
from peer import first_label, image_processor, job, read_rows, write_results
from PIL import Image
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, AutoTokenizer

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


def describe():
    model = AutoModelForImageTextToText.from_pretrained(job.model, dtype=DTYPE)
    processor, rows = image_processor(), read_rows()[RANK :: job.ranks]
    processor.tokenizer.padding_side = "left"
    for first in range(0, len(rows), job.batch):
        chats = [
            [
                {
                    "role": "user",
                    "content": [
                        {"type": "image", "image": Image.open(it["images"][0])},
                        {"type": "text", "text": it["prompt"][0]["content"]},
                    ],
                }
            ]
            for it in rows[first : first + job.batch]
        ]
        inputs = processor.apply_chat_template(
            chats, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
        )
        new = model.generate(**inputs, max_new_tokens=job.new_tokens, do_sample=False)[
            :, inputs.input_ids.shape[1] :
        ]
        for own in new:
            yield {"tokens": int((own != model.generation_config.pad_token_id).sum())}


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
