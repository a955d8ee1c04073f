"""DPO, ORPO and reward models, against the plain model and against TRL."""

import gc
import json
import math
import re
from functools import partial

import families
import faults
import preferences
import pytest
import tiny
import torch
from plain_training import assert_lines, assert_trained, with_adapter
from preferences import KEYS, dpo, orpo, started_as_the_job, two_steps
from ranks import infer, metrics, read_lines, train
from reference import Reference, assert_close, weights
from safetensors.torch import load_file
from torch.nn.functional import logsigmoid
from transformers import AutoModelForSequenceClassification

slow = pytest.mark.slow
DPO = KEYS | {"train__task": "dpo"}
LORA = {"model__lora__rank": 4}
SHARDED = {"parallel__pp": 2, "parallel__shard": True}
ONCE, TWICE = "prompt is computed once", "prompt is computed twice"


@pytest.fixture(scope="module")
def rows():
    return preferences.pairs(9)


@pytest.fixture(scope="module")
def data(tmp_path_factory, rows):
    return tiny.save_rows(tmp_path_factory.mktemp("pairs") / "pairs.jsonl", rows)


LAYOUTS = [(1, {}), (3, {}), (4, SHARDED)]
WAYS = {"full": {}, "lora": LORA, "nf4": LORA | {"model__quantize": "nf4"}}
# ORPO has no reference pass for a layout or an adapter to change, so it takes each of them only once.
CASES = [(dpo, *layout, way) for layout in LAYOUTS for way in WAYS]
CASES += [(orpo, *layout, way) for layout, way in zip(LAYOUTS, WAYS, strict=True)]


@pytest.mark.parametrize(
    ("objective", "ranks", "layout", "way"),
    [pytest.param(*it, marks=() if it[1::2] == (1, "full") else slow) for it in CASES],
)
def test_two_steps_equal_the_plain_ones(llama, rows, data, tmp_path, out, objective, ranks, layout, way):
    reference = started_as_the_job(llama, tmp_path, way := WAYS[way])
    expected = two_steps(reference, rows, objective)
    keys = KEYS | layout | way | {"train__task": objective.__name__, "data__eval_path": data}
    assert ONCE in train(ranks, llama, data, out, faults.in_small_pieces, **keys).succeeded().output
    assert_lines(out, expected)
    assert_trained(llama, out, reference)


@slow
@pytest.mark.parametrize(
    ("family", "how", "keys"),
    [
        ("gemma3_text", ONCE, {"parallel__schedule": "1f1b", "parallel__recompute": True}),
        ("gpt_oss", ONCE, {}),
        ("qwen3_moe", ONCE, {}),
        ("llama", ONCE, {"parallel__schedule": "zero_bubble_v"}),
        ("llama", TWICE, {"capture__modules": "model.layers.0"}),
        ("deepseek_v4", TWICE, {"train__indexer_loss": 0}),
        ("qwen3_next", TWICE, {}),
        ("llama4", TWICE, {}),
    ],
)
def test_a_prompt_is_shared_only_where_that_is_exact(tmp_path, rows, data, out, family, how, keys):
    if family in ("qwen3_next", "llama4"):
        model = families.save(tmp_path / "model", family)
    else:
        model = tiny.save_model(
            tmp_path / "model", family, **{"num_hidden_layers": 4} if family == "llama" else {}
        )
    expected = two_steps(Reference(model), rows, dpo)
    keys = DPO | keys | {"data__eval_path": data}
    assert how in train(2, model, data, out, faults.in_small_pieces, **keys).succeeded().output
    assert_lines(out, expected)


def _count_tokens():
    from transformers.models.llama.modeling_llama import LlamaDecoderLayer

    forward = LlamaDecoderLayer.forward

    def spy(layer, hidden, *args, **kwargs):
        if not layer.self_attn.layer_idx:
            print(f"<{hidden.shape[1]} tokens>", flush=True)
        return forward(layer, hidden, *args, **kwargs)

    LlamaDecoderLayer.forward = spy


@pytest.mark.parametrize("streaming", [False, pytest.param(True, marks=slow)])
def test_the_layers_get_the_prompt_once(llama, tmp_path, out, streaming):
    data = tiny.save_rows(tmp_path / "long.jsonl", [{"prompt": "p" * 57, "chosen": "ab", "rejected": "cd"}])
    keys = {"train__steps": 1, "data__streaming": streaming}
    output = train(1, llama, data, out, _count_tokens, **DPO | keys).succeeded().output
    output = output.partition("Loading the weights")[2]
    assert "<64 tokens>" in output and "<128 tokens>" not in output
    assert metrics(out)[0]["tokens"] == 2 * 61
    assert metrics(out)[0]["loss"] == pytest.approx(math.log(2)) and metrics(out)[0]["reward_margin"] == 0


@slow
@pytest.mark.parametrize("way", [{}, LORA | {"model__lora__dropout": 0.5}])
def test_dropout_is_off(gpt2, rows, data, tmp_path, out, way):
    # Only a job file may set a key that the job does not use.
    keys, file = dict(way), tmp_path / "job.yaml"
    file.write_text(f"model.lora.dropout: {keys.pop('model__lora__dropout', '')}")
    reference = started_as_the_job(gpt2, tmp_path, keys)
    reference.model.eval()
    train(2, gpt2, data, out, **DPO | keys | {"--config": file}, data__eval_path=data).succeeded()
    assert_lines(out, two_steps(reference, rows, dpo))
    assert way or json.loads((out / "model/config.json").read_text())["resid_pdrop"] == 0.2


def _require_the_reference_freed():
    def check():
        weights = [it for it in gc.get_objects() if type(it).__name__ == "Qwen3DecoderLayer"]
        assert not weights, "The reference is still in memory."

    faults.on_call("stagerun.train.step.TrainStep.__init__", check)()


@slow
@pytest.mark.parametrize(("ranks", "layout"), [(1, {}), (4, SHARDED)])
def test_another_model_is_the_reference(llama, rows, data, tmp_path, out, ranks, layout):
    other = tiny.save_model(tmp_path / "other", "qwen3")
    start = preferences.logprobs(Reference(other), rows)[0].detach()
    keys = DPO | layout | {"train__reference": other, "data__eval_path": data}
    train(ranks, llama, data, out, _require_the_reference_freed, **keys).succeeded()
    assert_lines(out, two_steps(Reference(llama), rows, dpo, start))
    for changed in (llama, ""):
        again = DPO | {"train__steps": 3, "train__reference": changed}
        train(1, llama, data, out, **again).refused("the model of train.reference differs")
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens(["more"])
    tokenizer.save_pretrained(other)
    train(1, llama, data, tmp_path / "refused", **DPO, train__reference=other).refused("has other tokens")


@slow
def test_the_adapter_that_a_run_starts_from_is_part_of_the_reference(llama, rows, data, tmp_path, out):
    train(
        1, llama, data, tmp_path / "first", **KEYS | LORA | {"train__task": "orpo", "train__lr": 2}
    ).succeeded()
    adapter = tmp_path / "first/model"
    # The evaluation's pairs come only with the second job, which must load the first weights again.
    extra = preferences.pairs(4, seed=1)
    held_out = tiny.save_rows(tmp_path / "held.jsonl", rows + extra)
    reference = with_adapter(Reference(llama), adapter)
    start = preferences.logprobs(reference, rows + extra)[0].detach()
    expected = two_steps(reference, rows, dpo)
    train(2, adapter, data, out, **DPO | {"train__steps": 1}).succeeded()
    output = train(2, adapter, data, out, **DPO, data__eval_path=held_out).succeeded().output
    assert "log-probabilities of 4 pairs" in output
    assert metrics(out)[1]["loss"] == pytest.approx(expected[1]["loss"], rel=1e-4)
    assert metrics(out)[1]["eval_loss"] == pytest.approx(
        dpo(reference, rows + extra, start)[0].item(), rel=1e-4
    )
    train(
        1, adapter, data, tmp_path / "stream", **DPO, data__streaming=True, data__eval_path=data
    ).succeeded()
    assert_lines(tmp_path / "stream", expected)


@slow
@pytest.mark.parametrize(
    ("family", "ranks", "keys"),
    [
        ("llama", 2, LORA | {"model__lora__dora": True}),
        ("llama", 4, LORA | SHARDED),
        ("qwen3_moe", 1, LORA | {"model__lora__targets": "all"}),
        ("llama", 2, {}),
    ],
)
def test_a_stream_is_scored_with_the_starting_weights_also_after_a_resume(
    rows, data, tmp_path, out, family, ranks, keys
):
    model = tiny.save_model(tmp_path / "model", family)
    reference = started_as_the_job(model, tmp_path, keys)
    keys = DPO | keys | {"data__streaming": True, "data__eval_path": data}
    train(ranks, model, data, out, faults.at_step(1, faults.send()), **keys).stopped()
    train(ranks, model, data, out, **keys).succeeded()
    assert_lines(out, two_steps(reference, rows, dpo))
    assert not (out / "reference-logprobs.bin").exists()


def _kill_in_the_reference_pass(marker):
    def second_time():
        if marker.exists():
            faults.KILL()
        marker.touch()

    faults.on_call("stagerun.tasks.preference.records.append_logprobs", second_time, rank=0, after=True)()


@slow
def test_kills_in_the_reference_pass_and_in_training_lose_nothing(tmp_path, out):
    model = tiny.save_model(tmp_path / "model", tie_word_embeddings=True)
    rows = preferences.pairs(150) + preferences.pairs(20)
    data = tiny.save_rows(tmp_path / "many.jsonl", rows)
    keys = {"train__task": "dpo", "data__micro_tokens": 48, "train__microbatches": 24, "train__lr": 1e-3}
    keys |= {"checkpoint__every": 1, "checkpoint__background": False, "data__eval_fraction": 0.1}
    keys |= {"data__overlong": "truncate"}

    def run(ranks, out, before=None):
        return train(ranks, model, data, out, before, **keys)

    whole = run(ranks=2, out=tmp_path / "whole").succeeded().output
    assert "truncated to 48 tokens" in whole
    for folder in (out, tmp_path / "moved"):
        run(
            ranks=2, out=folder, before=partial(_kill_in_the_reference_pass, folder.with_suffix(".x"))
        ).killed()
        with (folder / "reference-logprobs.bin").open("ab") as file:
            file.write(b"a torn record")
        again = run(
            ranks=2 if folder == out else 3, out=folder, before=faults.at_step(3, faults.KILL)
        ).killed()
        first, second = (int(re.search(r"of (\d+) pairs", it)[1]) for it in (whole, again.output))
        assert 0 < second < first
        assert "reference's" not in run(ranks=2 if folder == out else 1, out=folder).succeeded().output
    torch.testing.assert_close(weights(out / "model"), weights(tmp_path / "whole/model"), rtol=0, atol=0)
    losses = [[line["loss"] for line in metrics(it)] for it in (tmp_path / "whole", out, tmp_path / "moved")]
    assert losses[1] == losses[0] and losses[2] == pytest.approx(losses[0], rel=1e-4)


@slow
def test_a_mix_has_its_reference_ahead_for_every_epoch(llama, tmp_path, out):
    renamed = [{"q": it["prompt"], "a": it["chosen"], "b": it["rejected"]} for it in preferences.pairs(3, 2)]
    keys = {
        "data__mix__few__path": tiny.save_rows(tmp_path / "few.jsonl", renamed),
        "data__mix__few__weight": 4,
    }
    keys |= {"data__mix__few__prompt": "q", "data__mix__few__chosen": "a", "data__mix__few__rejected": "b"}
    keys |= {"data__mix__many__path": tiny.save_rows(tmp_path / "many.jsonl", preferences.pairs(12))}
    keys |= {"data__mix__many__weight": 1, "train__steps": 14}
    assert "of 15 pairs" in train(1, llama, "", out, **DPO | keys).succeeded().output


def _as_in_trl(model, rows, folder, **settings):
    """The losses of two steps of TRL's DPOTrainer."""
    from datasets import Dataset
    from trl import DPOConfig, DPOTrainer

    config = DPOConfig(**preferences.trl_settings(folder, len(rows)), **settings)
    trainer = DPOTrainer(str(model), args=config, train_dataset=Dataset.from_list(rows))
    trainer.train()
    names = {"loss": "loss", "reward_margin": "rewards/margins", "reward_chosen": "rewards/chosen"}
    return [{ours: line[theirs] for ours, theirs in names.items()} for line in trainer.state.log_history[:2]]


@slow
@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({"train__beta": 0.3}, {"beta": 0.3}),
        ({"train__dpo_loss": "ipo", "train__beta": 2}, {"loss_type": ["ipo"], "beta": 2}),
        (
            {"train__dpo_loss": "robust", "train__label_smoothing": 0.2},
            {"loss_type": ["robust"], "label_smoothing": 0.2},
        ),
        ({"train__sft_weight": 0.5}, {"loss_type": ["sigmoid", "sft"], "loss_weights": [1.0, 0.5]}),
    ],
)
def test_the_losses_are_those_of_trl(llama, rows, data, tmp_path, out, ours, theirs):
    train(2, llama, data, out, **DPO | ours).succeeded()
    assert_lines(out, _as_in_trl(llama, rows, tmp_path / "trl", **theirs))


@slow
def test_smoothing_and_the_added_loss_do_not_depend_on_the_rounds_of_an_evaluation(
    llama, tmp_path, data, out
):
    held_out = preferences.pairs(60, seed=3)
    keys = {"train__sft_weight": 2, "train__label_smoothing": 0.2, "train__eval_samples": 1}
    keys |= {"data__eval_path": tiny.save_rows(tmp_path / "held.jsonl", held_out), "infer__max_new_tokens": 2}
    assert "A reply at step 2" in train(1, llama, data, out, **DPO | keys).succeeded().output
    start, counts = preferences.logprobs(Reference(llama), held_out)
    sums, _ = preferences.logprobs(Reference(out / "model"), held_out)
    margins = 0.1 * (sums - start) @ torch.tensor([1.0, -1.0])
    smoothed = (-0.8 * logsigmoid(margins) - 0.2 * logsigmoid(-margins)).mean()
    expected = smoothed - 2 * sums[:, 0].sum() / counts[:, 0].sum()
    assert metrics(out)[-1]["eval_loss"] == pytest.approx(expected.item(), rel=1e-4)


def _rewards(reference, rows, _start):
    sides = [
        {"prompt": it["prompt"], "completion": it[side]} for it in rows for side in ("chosen", "rejected")
    ]
    scores = [reference.model(torch.tensor([reference.encode(it, end=True)[0]])).logits for it in sides]
    rewards = torch.cat(scores).view(-1, 2)
    return -logsigmoid(rewards[:, 0] - rewards[:, 1]).mean(), rewards


@pytest.mark.parametrize(
    ("ranks", "layout"), [LAYOUTS[0], *(pytest.param(*it, marks=slow) for it in LAYOUTS[1:])]
)
def test_a_reward_model_is_a_plain_sequence_classifier(llama, rows, data, tmp_path, out, ranks, layout):
    keys, reference = KEYS | {"train__task": "reward", "data__eval_path": data}, Reference(llama)
    train(1, llama, data, tmp_path / "drawn", **keys | {"train__lr": 0}).succeeded()
    reference.model = AutoModelForSequenceClassification.from_pretrained(tmp_path / "drawn/model")
    expected = two_steps(reference, rows, _rewards)
    assert ONCE in train(ranks, llama, data, out, **keys | layout).succeeded().output
    assert_lines(out, expected)
    trained = AutoModelForSequenceClassification.from_pretrained(out / "model")
    assert_close(dict(trained.named_parameters()), dict(reference.model.named_parameters()))
    assert not any("lm_head" in name for file in out.glob("model/*.safetensors") for name in load_file(file))
    keys = {"infer__task": "classify", "data__text": "{prompt}{chosen}"}
    infer(1, out / "model", data, tmp_path / "scores", **keys).succeeded()
    scores = [it["predicted"] for it in read_lines(tmp_path / "scores/results.jsonl")]
    assert scores == pytest.approx(_rewards(reference, rows, None)[1][:, 0].tolist(), abs=1e-5)
