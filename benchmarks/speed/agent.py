"""The tool of the job with tools, and a model that calls it twice and then answers."""

import asyncio
import random

_STEPS = 40


async def stock(item: int) -> int:
    """Gives the number in stock.

    Args:
        item: The item's number.
    """
    await asyncio.sleep(0.5)
    return _in_stock(int(item))


def _in_stock(item):
    return item * 7 % 100


def episode(seed):
    items = random.Random(seed).sample(range(10, 100), 2)
    messages = [
        {"role": "user", "content": "How many of item {} are in stock, and of item {}?".format(*items)}
    ]
    for item in items:
        call = {"type": "function", "function": {"name": "stock", "arguments": {"item": item}}}
        messages.append({"role": "assistant", "content": "", "tool_calls": [call]})
        messages.append({"role": "tool", "name": "stock", "content": str(_in_stock(item))})
    return [
        *messages,
        {"role": "assistant", "content": "There are {} and {}.".format(*map(_in_stock, items))},
    ]


def save_model(base, folder):
    """It gets Qwen2.5's chat template, which both tools know, and a short fine-tune."""
    import torch
    import transformers
    from trl import chat_template_utils as templates

    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    tokenizer.chat_template = templates.qwen2_5_chat_template
    model = transformers.AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    optimizer = torch.optim.AdamW(model.parameters(), 2e-4, fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0.1, _STEPS)
    for step in range(_STEPS):
        ids = tokenizer.apply_chat_template(episode(step), tools=[stock], return_tensors="pt").input_ids
        model(ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
