"""Expert parallelism against the plain model: training, adapters, quantization, resumes and generation."""

import families
import policy_gradient
import pytest
import tiny
import torch
from plain_training import assert_lines
from ranks import infer, read_lines, train
from reference import Reference, assert_close, weights
from runs import figures
from safetensors.torch import load_file
from steps import ONE_BATCH, ONE_STEP, assert_reference_scores, assert_reference_step

from stagerun.models.weights.export.rounding import rounded_stochastically

slow = pytest.mark.slow
EP = {"parallel__ep": 2}


def save(folder, family, **changes):
    if family == "mixtral":
        return tiny.save_model(
            folder, family, intermediate_size=32, num_key_value_heads=2, num_local_experts=4
        )
    return families.save(folder, family, **changes)


@pytest.fixture(scope="module")
def moe(tmp_path_factory):
    return save(tmp_path_factory.mktemp("moe"), "qwen3_moe")


def stored(folder):
    return {key: it for file in folder.glob("*.safetensors") for key, it in load_file(file).items()}


@pytest.mark.parametrize(
    ("family", "ranks", "keys"),
    [
        ("qwen3_moe", 4, EP | {"parallel__cp": 2}),
        pytest.param(
            "gpt_oss",
            4,
            {"parallel__ep": 4, "parallel__recompute": True, "train__microbatches": 5},
            marks=slow,
        ),
        pytest.param("deepseek_v3", 4, EP | {"parallel__pp": 1, "parallel__shard": True}, marks=slow),
        pytest.param("mixtral", 4, EP | {"parallel__pp": 1}, marks=slow),
    ],
)
def test_a_step_is_the_plain_one(rows, data, tmp_path, out, family, ranks, keys):
    model = save(tmp_path / "model", family)
    train(ranks, model, data, out, **ONE_STEP | keys).succeeded()
    assert_reference_step(model, rows, out)
    assert {key: it.shape for key, it in stored(out / "model").items()} == {
        key: it.shape for key, it in stored(model).items()
    }


@slow
def test_a_rank_with_no_pack_and_no_token_holds_nobody_up(tmp_path, out):
    model, rows = save(tmp_path / "model", "gpt_oss"), tiny.rows(1)
    plain = Reference(model).model
    for layer in plain.model.layers:
        layer.mlp.router.bias.data[2:] = -100
    plain.save_pretrained(model)
    train(2, model, tiny.save_rows(tmp_path / "rows.jsonl", rows), out, **ONE_STEP | EP).succeeded()
    assert_reference_step(model, rows, out)


@slow
@pytest.mark.parametrize(
    ("family", "keys"),
    [
        (
            "qwen3_moe",
            {
                "model__init": "random",
                "train__router_loss": 0.5,
                "train__optimizer": "muon",
                "train__lr": 0.01,
            },
        ),
        (
            "gpt_oss",
            {
                "model__lora__rank": 4,
                "model__lora__targets": "all",
                "model__lora__merge": True,
                "model__quantize": "nf4",
            },
        ),
    ],
)
def test_it_changes_nothing_and_resumes_on_other_layouts(data, tmp_path, out, family, keys):
    model = save(tmp_path / "model", family)
    keys = ONE_BATCH | {"train__optimizer": "sgd", "train__momentum": 0.9, "train__lr": 0.3} | keys
    train(1, model, data, tmp_path / "plain", **keys, train__steps=3).succeeded()
    layouts = [(4, EP | {"parallel__cp": 2, "parallel__pp": 1}), (2, {}), (4, EP | {"parallel__shard": True})]
    for steps, (ranks, layout) in enumerate(layouts, 1):
        train(ranks, model, data, out, **keys | layout, train__steps=steps).succeeded()
    torch.testing.assert_close(figures(out), figures(tmp_path / "plain"), rtol=2e-4, atol=0)
    name = "merged" if "model__lora__merge" in keys else "model"
    assert_close(weights(out / name), weights(tmp_path / "plain" / name), 1e-3)


@slow
def test_scores_completions_and_rollouts_are_the_plain_ones(moe, rows, data, tmp_path, out):
    infer(4, moe, data, out, **EP, parallel__pp=2, data__micro_tokens=40).succeeded()
    assert_reference_scores(moe, rows, out)
    # One replica runs out of rows long before the other.
    prompts = tiny.save_rows(tmp_path / "prompts.jsonl", policy_gradient.ROWS[:3])
    keys = {"infer__task": "generate", "infer__max_new_tokens": 5, "infer__token_logprobs": True}
    infer(2, moe, prompts, tmp_path / "generated", **keys | EP, parallel__pp=1).succeeded()
    reference = Reference(moe)
    for line in read_lines(tmp_path / "generated/results.jsonl"):
        ids = torch.tensor([reference.tokenizer(line["input"]["prompt"]).input_ids])
        assert (
            line["token_ids"] == reference.model.generate(ids, max_new_tokens=5)[0, ids.shape[1] :].tolist()
        )
    train(4, moe, prompts, tmp_path / "rl", **policy_gradient.KEYS | EP, parallel__cp=2).succeeded()
    assert_lines(tmp_path / "rl", policy_gradient.follow(reference, tmp_path / "rl"))


@pytest.mark.parametrize("size", [5, 2**19 + 3, 2**20])
def test_shares_round_as_their_whole_stack_does(size):
    whole = torch.randn(3, size, generator=torch.Generator().manual_seed(0))
    shares = [
        rounded_stochastically(it, torch.bfloat16, "a", number * size) for number, it in enumerate(whole)
    ]
    assert torch.equal(torch.stack(shares), rounded_stochastically(whole, torch.bfloat16, "a"))


@slow
def test_what_cannot_be_divided_is_refused(llama, moe, data, out):
    train(2, llama, data, out, **EP).refused("no stacked experts")
    train(3, moe, data, out, parallel__ep=3).refused("does not divide the 4 experts")
