"""GRPO's steps against the plain policy gradient, on any layout and across kills."""

import gc
import json
import string
from functools import partial

import families
import faults
import pytest
import tiny
import torch
from plain_training import assert_lines, assert_trained
from policy_gradient import KEYS, ROWS, follow, rollouts
from preferences import started_as_the_job
from ranks import metrics, train
from reference import Reference, weights
from rewards import named

slow = pytest.mark.slow
LORA = {"model__lora__rank": 4}
REPLICAS, SHARDED = {"parallel__pp": 2}, {"parallel__pp": 2, "parallel__shard": True}
SCHEDULES = [(2, "1f1b"), (2, "interleaved_1f1b"), (2, "dualpipe_v"), (3, "zero_bubble_v")]
# Any letter ends a reply, so that the replies differ in length.
STOPS = {"infer__stop": json.dumps(list(string.ascii_lowercase))}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return tiny.save_rows(tmp_path_factory.mktemp("prompts") / "prompts.jsonl", ROWS)


def drawn(out, steps=2):
    return [
        [(it["row"], it["sample"], it["token_ids"], it["reward"]) for it in rollouts(out, step)]
        for step in range(1, steps + 1)
    ]


@pytest.mark.parametrize(
    ("way", "layouts"),
    [
        ({}, [(1, {}), (2, {})]),
        pytest.param({}, [(1, {}), (4, REPLICAS), (4, SHARDED)], marks=slow),
        pytest.param(LORA, [(1, {}), (2, {}), (4, REPLICAS), (4, SHARDED)], marks=slow),
        pytest.param(LORA | {"model__quantize": "nf4"}, [(1, {}), (4, REPLICAS)], marks=slow),
        pytest.param(
            {}, [(1, {}), *((ranks, {"parallel__schedule": it}) for ranks, it in SCHEDULES)], marks=slow
        ),
    ],
    ids=["full", "2x2", "lora", "nf4", "schedules"],
)
def test_every_layout_draws_the_same_replies_and_follows_their_gradient(llama, data, tmp_path, way, layouts):
    reference = started_as_the_job(llama, tmp_path, way)
    outs = [tmp_path / str(number) for number in range(len(layouts))]
    for out, (ranks, layout) in zip(outs, layouts, strict=True):
        train(ranks, llama, data, out, faults.in_small_pieces, **KEYS | STOPS | way | layout).succeeded()
    expected = follow(reference, outs[0])
    for out in outs:
        assert drawn(out) == drawn(outs[0])
        assert_lines(out, expected)
        assert_trained(llama, out, reference)
    first, second = (rollouts(outs[0], step) for step in (1, 2))
    assert sorted((it["row"], it["sample"]) for it in first) == [divmod(it, 4) for it in range(16)]
    assert len({tuple(it["token_ids"]) for it in first + second}) > 28
    assert len({len(it["token_ids"]) for it in first}) > 2
    assert all(it["prompt_ids"] == reference.tokenizer(ROWS[it["row"]]["prompt"]).input_ids for it in first)
    assert metrics(outs[0])[0]["no_signal_share"] >= 0.25


@slow
@pytest.mark.parametrize(
    ("keys", "settings"),
    [
        ({"infer__temperature": 0.6, "rl__divide_by_std": False}, {"temperature": 0.6, "divides": False}),
        ({"rl__drop_cut_off": True, "infer__top_p": 0.9}, {"drops": True}),
        ({"rl__kl": 2, "infer__temperature": 1.3}, {"kl": 2, "temperature": 1.3}),
        ({"rl__kl": 2} | SHARDED, {"kl": 2}),
        ({"rl__kl": 20} | LORA, {"kl": 20}),
    ],
)
def test_the_keys_change_the_loss_as_they_say(llama, data, tmp_path, out, keys, settings):
    reference, start = (started_as_the_job(llama, tmp_path, keys) for _ in range(2))
    ranks, keys = 4 if "parallel__pp" in keys else 2, KEYS | STOPS | keys
    # After a resume, the KL term is still against the first weights.
    train(ranks, llama, data, out, **keys | {"train__steps": 1}).succeeded()
    train(ranks, llama, data, out, **keys).succeeded()
    assert_lines(out, follow(reference, out, start=start, **settings))
    assert_trained(llama, out, reference)
    if "rl__kl" in keys:
        assert abs(metrics(out)[0]["kl"]) < 1e-8 < metrics(out)[1]["kl"]


@slow
@pytest.mark.parametrize("family", ["gpt2", "gemma3_text", "qwen3_moe", "gpt_oss", "qwen3_next"])
def test_other_architectures_learn_alike(gpt2, data, tmp_path, out, family):
    save = families.save if family == "qwen3_next" else tiny.save_model
    model = gpt2 if family == "gpt2" else save(tmp_path / "model", family)
    train(2, model, data, out, **KEYS).succeeded()
    assert_lines(out, follow(Reference(model), out))


def _watch_the_passes():
    from transformers.models.llama.modeling_llama import LlamaDecoderLayer

    forward = LlamaDecoderLayer.forward

    def spy(layer, hidden, *args, **kwargs):
        if not layer.self_attn.layer_idx:
            print(f"<{'learning' if layer.training else 'drawing'} {hidden.shape[:-1].numel()}>", flush=True)
        return forward(layer, hidden, *args, **kwargs)

    def require_no_cache():
        print(f"<{sum(type(it).__name__ == 'KVCache' for it in gc.get_objects())} caches>", flush=True)

    LlamaDecoderLayer.forward = spy
    faults.at_step(1, require_no_cache)()


def test_a_prompt_is_computed_once_and_a_group_with_equal_rewards_is_not_learnt_from(llama, tmp_path, out):
    rows = [{"prompt": "p" * 95, "kind": "plain"}, {"prompt": "q" * 95, "kind": "flat"}]
    keys = {"rl__prompts": 2, "data__micro_tokens": 512, "train__steps": 1, "infer__max_new_tokens": 8}
    data = tiny.save_rows(tmp_path / "long.jsonl", rows)
    output = train(1, llama, data, out, _watch_the_passes, **KEYS | keys).succeeded().output
    passes = [line.strip("<>").split() for line in output.partition("Trainable")[2].splitlines()]
    drawing, learning = ([int(it[1]) for it in passes if it[0] == name] for name in ("drawing", "learning"))
    assert learning == [96 + 4 * 8]
    assert sum(drawing) < 2 * (96 + 4 * (16 + 8))
    assert "<0 caches>" in output


@slow
def test_steps_with_no_signal_change_nothing_and_are_warned_of(llama, data, out):
    keys = KEYS | {"rl__rewards": named("constant"), "train__steps": 6, "rl__keep_rollouts": 2}
    assert train(2, llama, data, out, **keys).succeeded().output.count("the rewards taught nothing") == 1
    torch.testing.assert_close(weights(out / "model"), weights(llama), rtol=0, atol=0)
    assert sorted(it.name for it in (out / "rollouts").iterdir()) == ["step-5.jsonl", "step-6.jsonl"]


def _while_generating(step, action):
    """Acts after the first batches of that step have gone round."""
    lap = faults.on_call("stagerun.generation.engine.Engine.step", action, rank=1, after=True)
    faults.at_step(step - 1, lap)()


def _while_learning(step):
    summing = faults.on_call("stagerun.parallel.gradients.BucketedGradients.summed", faults.KILL, rank=0)
    faults.at_step(step, summing)()


def _lasting(out):
    changing = ("seconds", "peak_mb", "time")
    return [{name: it for name, it in line.items() if not name.endswith(changing)} for line in metrics(out)]


@slow
@pytest.mark.parametrize("way", [{}, LORA | {"rl__kl": 0.1}], ids=["full", "lora"])
def test_kills_while_generating_and_while_learning_lose_nothing(llama, tmp_path, out, way):
    rows = [{"prompt": it["prompt"], "kind": "plain"} for it in tiny.rows(14)]
    data = tiny.save_rows(tmp_path / "more.jsonl", rows)
    keys = KEYS | STOPS | way | {"train__optimizer": "adamw", "train__lr": 1e-2, "train__steps": 7}
    keys |= {"checkpoint__every": 2, "checkpoint__background": False, "infer__max_new_tokens": 8}
    keys |= {"data__eval_fraction": 0.2, "train__eval_every": 2}
    whole = tmp_path / "whole"
    train(2, llama, data, whole, **keys).succeeded()
    train(2, llama, data, out, partial(_while_generating, 4, faults.KILL), **keys).killed()
    train(2, llama, data, out, partial(_while_generating, 4, faults.send()), **keys).stopped()
    train(2, llama, data, out, partial(_while_learning, 6), **keys).killed()
    train(2, llama, data, out, **keys).succeeded()
    assert _lasting(out) == _lasting(whole)
    for pattern in ("rollouts/*", "replies/*", "model/*.safetensors"):
        ours, theirs = ({it.name: it.read_bytes() for it in run.glob(pattern)} for run in (out, whole))
        assert ours and ours == theirs
