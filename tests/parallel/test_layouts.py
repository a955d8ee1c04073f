"""Every schedule, replicas and FSDP give the reference step, with and without recomputation and LoRA."""

import itertools
import re

import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st
from peft import PeftModel
from ranks import infer, metrics, read_lines, train
from reference import Reference, assert_close, load
from safetensors.torch import load_file
from steps import ONE_BATCH, ONE_STEP, assert_reference_step

from stagerun.cli.main import main as stagerun
from stagerun.parallel.pipeline.schedules import SCHEDULES
from stagerun.planner.partition import balance, improve
from stagerun.train.optimizer import Optimizer

SHARDED = {"parallel__shard": True}
LAYOUTS = {name: (2, {"parallel__schedule": name}) for name in SCHEDULES} | {
    "2x2": (4, {"parallel__pp": 2}),
    "2x2-fsdp": (4, {"parallel__pp": 2} | SHARDED),
    "fsdp": (2, {"parallel__pp": 1} | SHARDED),
}
TWO_LORA_STEPS = {"model__lora__rank": 2, "train__steps": 2, "train__lr": 3}


@pytest.fixture(scope="module")
def lora_reference(llama, rows, data, tmp_path_factory):
    """Plain peft, from the adapter that the job starts with. A second step moves both matrices."""
    start = tmp_path_factory.mktemp("start")
    train(1, llama, data, start, **ONE_STEP | TWO_LORA_STEPS | {"train__lr": 0}).succeeded()
    reference = Reference(llama)
    reference.model = PeftModel.from_pretrained(reference.model, start / "model", is_trainable=True)
    trained = {name: p for name, p in reference.model.named_parameters() if p.requires_grad}
    optimizer, losses = torch.optim.SGD(trained.values(), lr=3), []
    for _ in range(2):
        optimizer.zero_grad()
        (loss := reference.loss(rows)).backward()
        optimizer.step()
        losses.append(loss.item())
    before = load_file(start / "model/adapter_model.safetensors")
    after = {name.replace(".default", ""): parameter.detach() for name, parameter in trained.items()}
    return before, {name: after[name] - before[name] for name in before}, losses, reference.loss(rows).item()


@pytest.mark.parametrize("recompute", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_gives_the_reference_step_and_evaluates(llama, rows, data, out, layout, recompute):
    ranks, keys = LAYOUTS[layout]
    keys = ONE_STEP | keys | {"parallel__recompute": recompute, "data__eval_path": data, "train__lr": 10}
    output = train(ranks, llama, data, out, **keys).succeeded().output
    assert_reference_step(llama, rows, out, lr=10)
    assert metrics(out)[0]["eval_loss"] == pytest.approx(Reference(out / "model").loss(rows).item(), rel=1e-4)
    assert ("cannot split its backward" in output) == (recompute and layout.startswith(("zero", "dual")))


@pytest.mark.slow
# The test above has every layout both with and without recomputation, so here they take turns.
@pytest.mark.parametrize(("layout", "recompute"), list(zip(LAYOUTS, itertools.cycle([False, True]))))
def test_each_layout_trains_the_adapter_that_plain_peft_does(
    llama, data, out, lora_reference, layout, recompute
):
    ranks, keys = LAYOUTS[layout]
    keys = ONE_STEP | TWO_LORA_STEPS | keys | {"parallel__recompute": recompute, "data__eval_path": data}
    train(ranks, llama, data, out, **keys, train__eval_every=1).succeeded()
    before, updates, losses, last = lora_reference
    after = load_file(out / "model/adapter_model.safetensors")
    assert_close({name: after[name] - before[name] for name in after}, updates)
    assert [line["loss"] for line in metrics(out)] == pytest.approx(losses, rel=1e-5)
    assert [line["eval_loss"] for line in metrics(out)] == pytest.approx([losses[1], last], rel=1e-5)


@pytest.mark.parametrize(
    ("ranks", "keys"),
    [
        (3, {"parallel__schedule": "dualpipe_v"}),
        (3, {"parallel__schedule": "zero_bubble", "train__microbatches": 7}),
        (4, {"parallel__schedule": "zero_bubble_v", "parallel__pp": 2} | SHARDED),
        pytest.param(
            4, {"parallel__schedule": "interleaved_1f1b", "parallel__pp": 2} | SHARDED, marks=pytest.mark.slow
        ),
        (3, {"parallel__pp": 1, "train__microbatches": 1, "data__micro_tokens": 400} | SHARDED),
        (2, {"parallel__cut": "1,4,1,1"}),
    ],
)
def test_schedules_and_shards_with_empty_packs_and_uneven_shares(llama, rows, data, out, ranks, keys):
    train(ranks, llama, data, out, **ONE_STEP | keys | {"train__clip": 1e-3, "train__lr": 1e6}).succeeded()
    assert_reference_step(llama, rows, out, lr=1e6, clip=1e-3)


@pytest.mark.parametrize("keys", [{"parallel__schedule": "zero_bubble_v"}, {"parallel__pp": 1} | SHARDED])
def test_bf16_stays_close_to_the_reference(llama, rows, data, out, keys):
    train(2, llama, data, out, **ONE_STEP | keys | {"model__precision": "bf16"}).succeeded()
    assert_reference_step(llama, rows, out, tolerance=0.1)


def test_sharded_inference_scores_each_row_once(llama, tmp_path, out):
    data = tiny.save_rows(tmp_path / "rows.jsonl", tiny.rows(7))
    infer(4, llama, data, out, data__micro_tokens=40, parallel__pp=2, **SHARDED).succeeded()
    expected = [Reference(llama).logprobs(row).sum().item() for row in tiny.rows(7)]
    assert [line["logprob"] for line in read_lines(out / "results.jsonl")] == pytest.approx(
        expected, rel=1e-5
    )


def _print_bytes_held():
    step = Optimizer.step

    def spy(self, gradients, *args):
        state = [getattr(tensor, "_local_tensor", tensor) for tensor in self.state(self.trained).values()]
        masters = [master for _, master in self.trained.values()]
        print(
            "holds",
            sum(t.untyped_storage().nbytes() for t in state + masters)
            + sum(g.nbytes for g in gradients.values()),
        )
        step(self, gradients, *args)

    Optimizer.step = spy


def test_two_sharded_replicas_each_hold_half_of_the_training_state(llama, data, out):
    keys = ONE_BATCH | SHARDED | {"parallel__pp": 1, "train__steps": 1}
    output = train(2, llama, data, out, before=_print_bytes_held, **keys).succeeded().output
    half = 16 * load(llama).num_parameters() / 2
    assert list(map(int, re.findall(r"holds (\d+)", output))) == pytest.approx([half, half], rel=0.02)


@given(st.lists(st.integers(1, 30), min_size=4, max_size=12))
def test_improving_a_v_shaped_cut_keeps_every_layer_and_never_harms(costs):
    ranks = [[0, 3], [1, 2]]

    def burden(cut, rank):
        return (sum(costs[index] for stage in ranks[rank] for index in cut[stage]),)

    first = balance(costs, 4)
    cut = improve(first, ranks, burden)
    assert all(cut) and list(itertools.chain(*cut)) == list(range(len(costs)))
    assert max(burden(cut, 0), burden(cut, 1)) <= max(burden(first, 0), burden(first, 1))


def config_only(folder, **sizes):
    tiny.config(
        "llama", **{"hidden_size": 1024, "intermediate_size": 2048, "head_dim": 256} | sizes
    ).save_pretrained(folder)
    return folder


def plan(capsys, model, *words):
    stagerun(["plan", f"--model={model}", "model.precision=fp32", *words])
    return capsys.readouterr().out


def unfit_plan(capsys, model, *words):
    with pytest.raises(SystemExit, match=r"^1$"):
        plan(capsys, model, *words)
    output = capsys.readouterr().out
    assert "does not fit" in output
    return output


def test_the_cut_counts_the_head_and_keeps_within_a_memory_bound(tmp_path, capsys):
    even = config_only(tmp_path / "even", num_hidden_layers=16)
    heavy = config_only(tmp_path / "heavy", num_hidden_layers=16, vocab_size=40_000)
    assert "embedding + layers 0-7" in plan(capsys, even, "parallel.schedule=1f1b")
    free = plan(capsys, heavy, "parallel.schedule=1f1b", "data.micro_tokens=512")
    assert "embedding + layers 0-9" in free
    peak = float(re.search(r"([\d.]+)  embedding", free)[1])
    words = ["parallel.schedule=1f1b", "parallel.recompute=false", "data.micro_tokens=512"]
    bound = plan(capsys, heavy, *words, f"parallel.memory_gb={peak - 0.05}")
    assert "embedding + layers 0-8" in bound and "This fits" in bound


@pytest.mark.parametrize(
    ("words", "schedule", "reason"),
    [
        ([], "zero_bubble_v", "estimated idle time"),
        (["parallel.recompute=true"], "interleaved_1f1b", "recomputation rules out zero-bubble"),
        (["train.microbatches=512"], "1f1b", "estimated idle time"),
        (["-j", "16"], "1f1b", "need more layers or microbatches"),
    ],
)
def test_auto_says_which_schedule_it_takes_and_why(tmp_path, capsys, words, schedule, reason):
    output = plan(capsys, config_only(tmp_path, num_hidden_layers=16), *words)
    assert f"Schedule: {schedule} (" in output and reason in output


def test_the_layout_that_plan_suggests_fits(tmp_path, capsys):
    model = config_only(tmp_path, num_hidden_layers=16)
    output = unfit_plan(capsys, model, "parallel.memory_gb=2")
    ranks, words = re.search(r"The fewest ranks of 2 GB .*: (\d+), with (.*)", output).groups()
    assert "This fits" in plan(capsys, model, "parallel.memory_gb=2", "-j", ranks, *words.split())
    unfit_plan(capsys, model, "parallel.memory_gb=2", "-j", str(int(ranks) - 1))


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["parallel.cut=3,3"], "add up to the model's 7"),
        (["parallel.cut=3,4", "parallel.schedule=dualpipe_v"], "has 4 stages, but parallel.cut has 2"),
        (["-j", "4", "parallel.schedule=looped_bfs"], "has 8 stages, but the model has 7 layers"),
        (["parallel.shard=true"], "Set parallel.pp to fewer"),
        (["model.self_check=false"], "Set parallel.pp=1"),
        (["model.quantize=nf4"], "Set model.lora.rank"),
        (["model.lora.alpha=4"], "LoRA is off"),
        (["model.lora.rank=4", "model.lora.targets=q_prj"], "Did you mean 'q_proj'"),
    ],
)
def test_a_layout_that_cannot_be_is_refused(llama, capsys, words, message):
    with pytest.raises(SystemExit, match=message):
        plan(capsys, llama, *words)


@pytest.mark.slow
def test_ranks_beyond_the_layers_become_replicas(rows, data, tmp_path, out):
    model = tiny.save_model(tmp_path / "model", "llama", num_hidden_layers=2)
    assert "a pipeline of 2 ranks, 2" in train(4, model, data, out, **ONE_STEP | SHARDED).succeeded().output
    assert_reference_step(model, rows, out)
    train(4, model, data, tmp_path / "fixed", parallel__pp=4).refused("2 layers, too few for 4 stages")
