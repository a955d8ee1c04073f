"""Ring buffers for sliding windows, and latents in the place of keys and values."""

import random
import re

import families
import faults
import pytest
import tiny
import torch
from peft import LoraConfig, get_peft_model
from ranks import infer, read_lines
from reference import Reference

slow = pytest.mark.slow
KEYS = {"infer__task": "generate", "infer__max_new_tokens": 40, "infer__token_logprobs": True}


def _with_short_chunks():
    from stagerun.generation import engine
    from stagerun.models import kv_cache

    engine.RING_CHUNK = kv_cache.RING_CHUNK = 20


def _in_plain_torch():
    _with_short_chunks()
    faults.with_no_c_compiler()


def _with_whole_keys():
    from stagerun.models import latent_attention

    latent_attention.has_latents = lambda _: False


def text(seed, length):
    return "".join(random.Random(seed).choices("abcdefgh ", k=length))


def cache_gb(reference, model, prompts, out, ranks=1, before=_with_short_chunks, **keys):
    """It also checks each completion against plain transformers."""
    data = tiny.save_rows(out.with_suffix(".jsonl"), [{"prompt": it} for it in prompts])
    output = infer(ranks, model, data, out, before, **KEYS | keys).succeeded().output
    for prompt, line in zip(prompts, read_lines(out / "results.jsonl"), strict=True):
        wanted = reference.reply_logprobs(reference.tokenizer(prompt).input_ids, line["token_ids"])
        assert line["token_logprobs"] == pytest.approx(wanted, abs=1e-3)
    return float(re.search(r"up to (\S+) GB of cache", output)[1]), "Shared prefixes" in output


@pytest.mark.parametrize(
    ("family", "ranks", "before", "share"),
    [
        ("gemma3_text", 1, _with_short_chunks, 0.5),
        pytest.param("mistral", 2, _with_short_chunks, 0.15, marks=slow),
        pytest.param("gpt_oss", 2, _in_plain_torch, 0.6, marks=slow),
        pytest.param("gemma4", 1, _with_short_chunks, 0.7, marks=slow),
    ],
)
def test_a_sliding_window_reuses_its_blocks(tmp_path, family, ranks, before, share):
    save = families.save if family == "gemma4" else tiny.save_model
    reference = Reference(model := save(tmp_path / "model", family))
    apart, alike = (
        [text(seed, 290) + "ab"[: it % 3] + text(it, 9) for it, seed in enumerate(seeds)]
        for seeds in ([1, 2, 3], [1, 1, 1])
    )
    keys = {"infer__rows_in_flight": 2}
    small, _ = cache_gb(reference, model, [*apart, "a"], tmp_path / "apart", ranks, before, **keys)
    whole, shares = cache_gb(reference, model, alike, tmp_path / "alike", ranks, before, **keys)
    assert small < share * whole and shares


@slow
def test_a_row_that_fits_only_in_rings_gives_up_its_shared_prefix(tmp_path, out):
    reference = Reference(model := tiny.save_model(tmp_path / "model", "mistral"))
    assert not cache_gb(reference, model, [text(1, 300) + it for it in "ab"], out, infer__cache_gb=5e-5)[1]


@pytest.mark.parametrize("adapted", [False, pytest.param(True, marks=slow)])
def test_latent_attention_caches_its_latent(tmp_path, adapted):
    sizes = {"num_attention_heads": 8, "num_key_value_heads": 8}
    reference = Reference(model := families.save(tmp_path / "model", "deepseek_v3", **sizes))
    if adapted:
        torch.manual_seed(0)
        config = LoraConfig(r=2, target_modules=["kv_b_proj"], init_lora_weights=False)
        reference.model = get_peft_model(reference.model, config).eval()
        reference.model.save_pretrained(model := tmp_path / "adapter")
    prompts = [text(1, 30) + text(it, 1 + it) for it in range(3)]
    small, shares = cache_gb(reference, model, prompts, tmp_path / "latent", 2, None)
    whole, _ = cache_gb(reference, model, prompts, tmp_path / "whole", 2, _with_whole_keys)
    assert small < 0.4 * whole and shares


@slow
def test_one_long_row_among_short_ones_brings_no_rings(tmp_path):
    reference = Reference(model := tiny.save_model(tmp_path / "model", "mistral"))
    keys = {"infer__rows_in_flight": 2, "infer__max_new_tokens": 4}
    alone, _ = cache_gb(reference, model, [text(1, 300)], tmp_path / "alone", **keys)
    prompts = [text(1, 300), *(text(seed, 9) for seed in range(2, 30))]
    assert cache_gb(reference, model, prompts, tmp_path / "among", **keys)[0] > 4 * alone
