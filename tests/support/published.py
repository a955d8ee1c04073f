"""What must hold for any model as it is published. `plain` is the folder that the reference loads."""

import functools
import math
import shutil
import warnings

import pytest
import tiny
import torch
from peft import PeftModel
from ranks import infer, metrics, read_lines, train
from reference import Reference, assert_close
from safetensors.torch import load_file, save_file
from steps import ONE_STEP, assert_reference_scores

RANK = 3


def assert_scores(model, plain, rows, data, out, ranks=2, **keys):
    output = infer(ranks, model, data, out, **keys).succeeded().output
    assert "a document at a time" not in output
    assert_reference_scores(plain, rows, out)


def assert_greedy_text(model, plain, rows, _data, out, ranks=2, **keys):
    keys |= {"infer__task": "generate", "infer__max_new_tokens": 10, "infer__rows_in_flight": 6}
    # Some rows share more than a block of the cache.
    rows = [{"prompt": "A start in common. " * (at % 3 == 0) + row["prompt"]} for at, row in enumerate(rows)]
    data = tiny.save_rows(out.with_suffix(".prompts.jsonl"), rows)
    output = infer(ranks, model, data, out, **keys).succeeded().output
    assert "one row at a time" not in output
    reference = Reference(plain)
    expected = [reference.generate(reference.tokenizer(row["prompt"]).input_ids, 10) for row in rows]
    found = [
        (line["generated"], line["finish"], line["tokens"]) for line in read_lines(out / "results.jsonl")
    ]
    assert found == expected and len(set(found)) > 1


def assert_lora_step(model, plain, rows, data, out, ranks=2, before=None, **keys):
    """Plain peft opens the adapter, and has the same gradients for both of its matrices."""
    keys = (
        ONE_STEP | {"model__lora__rank": RANK, "model__lora__targets": "all", "train__indexer_loss": 0} | keys
    )
    train(ranks, model, data, out, before=functools.partial(start_from_noise, before), **keys).succeeded()
    reference = with_adapter(plain, out / "model")
    matrices = {name: it for name, it in reference.model.named_parameters() if ".lora_" in name}
    steps = {name: (_noise(it.shape) - it.detach()) / keys["train__lr"] for name, it in matrices.items()}
    for matrix in matrices.values():
        matrix.requires_grad_().data = _noise(matrix.shape)
    loss, gradients = reference.gradients(rows)
    assert metrics(out)[0]["loss"] == pytest.approx(loss, rel=1e-5)
    assert_close(steps, {name: gradients[name] for name in matrices}, 3e-4)


def with_adapter(plain, adapter):
    """No key is missing or unexpected."""
    reference = Reference(plain)
    if reference.model.config.model_type == "gemma3n_text":
        adapter = _for_the_text_model(adapter)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*(missing|unexpected).*")
        reference.model = PeftModel.from_pretrained(reference.model, adapter)
    held = {
        name.replace(".default.", ".") for name, _ in reference.model.named_parameters() if ".lora_" in name
    }
    stored = load_file(adapter / "adapter_model.safetensors").keys()
    assert held == stored
    return reference


def _for_the_text_model(adapter):
    """The reference for Gemma 3n is not its wrapper, whose names the adapter has."""
    renamed = shutil.copytree(adapter, adapter.with_name("renamed"), dirs_exist_ok=True)
    config, file = renamed / "adapter_config.json", renamed / "adapter_model.safetensors"
    config.write_text(config.read_text().replace("language_model.", ""))
    stored = load_file(adapter / file.name)
    assert all(key.startswith("base_model.model.model.language_model.layers.") for key in stored)
    save_file({key.replace("language_model.", ""): tensor for key, tensor in stored.items()}, file)
    return renamed


def start_from_noise(also=None):
    """With B at zero, as it usually starts, A would have no gradient."""
    from stagerun.models.adapters.lora import Adapter

    if also:
        also()
    usual = Adapter._value
    Adapter._value = lambda it, name, shape: usual(it, name, shape) if it.values else _noise(shape)


def _noise(shape):
    return 0.05 * torch.randn(shape, generator=torch.Generator().manual_seed(math.prod(shape) + shape[0]))
