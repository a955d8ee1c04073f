"""The plain run for rows with images: the model's own processor, forward and generate, a row at a time."""

import copy
import warnings

import pytest
import torch
from peft import PeftModel
from PIL import Image
from ranks import infer, metrics, read_lines
from reference import assert_close, load, weights
from steps import LR, ONE_STEP
from transformers import AutoProcessor
from vision_models import chats

_PROJECTOR = ("connector", "merger", "deepstack_merger_list", "multi_modal_projector", "embed_vision")
_TOWER = ("vision_model", "visual", "vision_tower")


def part_of(name):
    """Which part of the model holds the parameter. Qwen's projectors lie inside its tower."""
    path = set(name.split("."))
    return "projector" if path & set(_PROJECTOR) else "vision" if path & set(_TOWER) else "text"


def _picked(logits, tokens):
    return logits.log_softmax(-1)[range(len(tokens)), tokens]


class PlainVision:
    def __init__(self, folder, data, model=None):
        """Images are looked for beside the file `data`. An adapter's folder needs its base as `model`."""
        self.processor, self.beside = AutoProcessor.from_pretrained(folder), data.parent
        self.tokenizer, self.model = self.processor.tokenizer, model or load(folder)

    def train_only(self, *parts):
        for name, parameter in self.model.named_parameters():
            parameter.requires_grad_(part_of(name) in parts)
        return self

    def with_adapter(self, folder):
        with warnings.catch_warnings():
            warnings.filterwarnings("error", ".*(missing|unexpected).*")
            self.model = PeftModel.from_pretrained(self.model, folder, is_trainable=True)
        return self

    def inputs(self, row, count=None, prompt=False):
        """For the row's first `count` messages."""
        messages, paths = copy.deepcopy(row["messages"][:count]), iter(row["images"])
        for part in (part for message in messages for part in message["content"]):
            if part["type"] == "image":
                part["image"] = Image.open(self.beside / next(paths)).convert("RGB")
        return self.processor.apply_chat_template(
            messages, add_generation_prompt=prompt, tokenize=True, return_dict=True, return_tensors="pt"
        )

    def logprobs(self, row, last_only=False):
        """Of the assistant's turns, each with the token that ends it."""
        inputs, places = self.inputs(row), []
        tokens = inputs["input_ids"][0].tolist()
        turns = [number for number, it in enumerate(row["messages"]) if it["role"] == "assistant"]
        for number in turns[-1:] if last_only else turns:
            first = self.inputs(row, number, prompt=True)["input_ids"].shape[1]
            places += range(first, tokens.index(self.tokenizer.eos_token_id, first) + 1)
        logits = self.model(**inputs, use_cache=False).logits[0, [it - 1 for it in places]]
        return _picked(logits, [tokens[it] for it in places])

    def loss(self, rows):
        return -torch.cat([self.logprobs(row) for row in rows]).mean()

    def reply_logprobs(self, row, reply):
        """Of given tokens that follow the row's prompt.

        They go through the cache, as in `generate`. One pass would refuse an image's placeholder there.
        """
        # Qwen would shift the positions of a row without images by those of the row before.
        self.model.base_model.rope_deltas = None
        found = self.model(**self.inputs(row, prompt=True), use_cache=True)
        rest = self.model(input_ids=torch.tensor([reply]), cache=found.cache, use_cache=True)
        return _picked(torch.cat([found.logits[0, -1:], rest.logits[0, :-1]]), reply)

    @torch.no_grad()
    def generate(self, row, most):
        """The greedy reply's tokens, and their log-probabilities."""
        inputs = self.inputs(row, prompt=True)
        found = self.model.generate(
            **inputs, max_new_tokens=most, do_sample=False, return_dict_in_generate=True, output_logits=True
        )
        tokens = found.sequences[0, inputs["input_ids"].shape[1] :].tolist()
        return tokens, _picked(torch.cat(found.logits), tokens).tolist()

    def hidden(self, row):
        return self.model.base_model(**self.inputs(row), use_cache=False).last_hidden_state[0]


def one_step(family=None):
    """The keys of a step that takes all the chats, several to a pack. Gemma 4's images are the longest."""
    return ONE_STEP | {"data__micro_tokens": 208 if family == "gemma4" else 128, "train__microbatches": 6}


def gradients_of(plain, loss):
    loss.backward()
    return {
        name: torch.zeros_like(it) if it.grad is None else it.grad
        for name, it in plain.model.named_parameters()
        if it.requires_grad
    }


def assert_step(model, data, out, parts=("text",), plain=None):
    """Those parts have moved by the plain gradient, and the others not at all."""
    plain = (plain or PlainVision(model, data)).train_only(*parts)
    gradients = gradients_of(plain, loss := plain.loss(chats()))
    assert {part_of(name) for name, it in gradients.items() if it.any()} == set(parts)
    [line] = metrics(out)
    assert line["loss"] == pytest.approx(loss.item(), rel=1e-5)
    norm = torch.nn.utils.get_total_norm(gradients.values())
    assert line["grad_norm"] == pytest.approx(norm.item(), rel=1e-4)
    before, after = dict(plain.model.named_parameters()), weights(out / "model")
    assert_close({name: (before[name].detach() - after[name]) / LR for name in gradients}, gradients)
    assert all(torch.equal(before[name], after[name]) for name in before.keys() - gradients.keys())


def assert_replies(plain, model, prompts, out, ranks=2, most=6, **keys):
    """A job on `model` writes the plain model's greedy replies, with their log-probabilities."""
    keys |= {"infer__task": "generate", "infer__max_new_tokens": most, "infer__token_logprobs": True}
    output = infer(ranks, model, prompts, out, **keys).succeeded().output
    assert "one row at a time" not in output
    for row, line in zip(read_lines(prompts), read_lines(out / "results.jsonl"), strict=True):
        tokens, logprobs = plain.generate(row, most)
        assert line.get("token_ids") == tokens, line
        assert line["token_logprobs"] == pytest.approx(logprobs, abs=2e-4), line
    return output
