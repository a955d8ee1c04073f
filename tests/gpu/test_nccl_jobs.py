"""Every schedule and the generation ring keep NCCL's rules, and give the reference on the stand-in device."""

import families
import faults
import nccl_rules
import policy_gradient
import preferences
import pytest
import stand_in_jobs
import tiny
import torch.distributed as dist
from plain_training import assert_lines
from ranks import metrics, read_lines
from reference import Reference
from stand_in_jobs import checked
from steps import ONE_STEP, assert_reference_step

from stagerun.parallel.pipeline.schedules import SCHEDULES

SHARDED = {"parallel__pp": 2, "parallel__shard": True}
# Three ranks are the fewest with a middle one, and with a ring whose next rank is not its previous one.
LAYOUTS = {name: (3, {"parallel__schedule": name, "train__microbatches": 6}) for name in SCHEDULES}
LAYOUTS |= {"2x2": (4, {"parallel__pp": 2}), "2x2-fsdp": (4, SHARDED)}
QUICK = ("1f1b", "zero_bubble_v", "2x2-fsdp")


@pytest.fixture(scope="module")
def rows():
    """Few, since each operation on the stand-in device goes through Python."""
    return tiny.rows(5)


@pytest.fixture(scope="module")
def data(tmp_path_factory, rows):
    return tiny.save_rows(tmp_path_factory.mktemp("data") / "rows.jsonl", rows)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Large weights, so that a reply depends on its whole context."""
    return tiny.save_model(tmp_path_factory.mktemp("model"), "mistral", initializer_range=0.3)


def senders(calls):
    return {call.rank for call in calls if call.op == "send"}


@pytest.mark.parametrize(
    "layout", [it if it in QUICK else pytest.param(it, marks=pytest.mark.slow) for it in LAYOUTS]
)
def test_a_step_and_an_evaluation(llama, rows, data, out, layout):
    count, keys = LAYOUTS[layout]
    keys = ONE_STEP | keys | {"data__eval_path": data, "data__micro_tokens": 48, "train__lr": 10}
    calls = checked("train", count, llama, data, out, **keys)
    assert len(senders(calls)) == count
    assert_reference_step(llama, rows, out, lr=10)
    assert metrics(out)[0]["eval_loss"] == pytest.approx(Reference(out / "model").loss(rows).item(), rel=1e-4)


@pytest.mark.slow
def test_replicas_and_the_ends_of_a_tied_table_connect_before_the_step(llama, rows, data, out):
    """With small buckets, the replicas' sums start in the backward pass."""
    keys = ONE_STEP | {"parallel__pp": 2, "data__micro_tokens": 48}
    calls = checked("train", 4, llama, data, out, faults.in_small_pieces, **keys)
    assert any(call.in_backward for call in calls)
    # On each rank: the pipeline's group, the ends' and the replicas'.
    firsts = [call.tensors for call in nccl_rules.first_calls(calls) if call.peer is None]
    assert firsts == [[["float32", 1]]] * 3 * 4
    assert_reference_step(llama, rows, out)


DIVIDED = {"parallel__ep": 2, "parallel__cp": 2}


@pytest.fixture(scope="module")
def moe(tmp_path_factory):
    return families.save(tmp_path_factory.mktemp("moe"), "qwen3_moe")


@pytest.mark.slow
@pytest.mark.parametrize(
    "keys",
    [*({"parallel__schedule": it} for it in SCHEDULES), SHARDED | {"parallel__recompute": True}],
    ids=[*SCHEDULES, "fsdp"],
)
def test_a_step_with_divided_experts_and_packs(moe, rows, data, out, keys):
    keys = ONE_STEP | DIVIDED | keys | {"data__micro_tokens": 48, "train__microbatches": 4}
    calls = checked("train", 4, moe, data, out, **keys)
    assert len({it.group for it in calls if it.splits[0] and it.in_backward}) >= 2
    assert_reference_step(moe, rows, out)


@pytest.mark.slow
def test_grpo_with_divided_experts_and_packs(moe, tmp_path, out):
    data = tiny.save_rows(tmp_path / "prompts.jsonl", policy_gradient.ROWS)
    keys = policy_gradient.KEYS | DIVIDED | {"rl__samples": 2, "infer__max_new_tokens": 3}
    checked("train", 4, moe, data, out, **keys, parallel__schedule="1f1b")
    assert_lines(out, policy_gradient.follow(Reference(moe), out))


def test_scoring_over_several_rounds(model, tmp_path, out):
    rows = tiny.rows(50)
    data = tiny.save_rows(tmp_path / "rows.jsonl", rows)
    assert senders(checked("infer", 2, model, data, out, data__micro_tokens=40))
    reference = Reference(model)
    expected = [reference.logprobs(row).sum().item() for row in rows]
    assert [it["logprob"] for it in read_lines(out / "results.jsonl")] == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(
    ("count", "keys"), [(3, {}), pytest.param(4, SHARDED, marks=pytest.mark.slow)], ids=["3", "2x2-fsdp"]
)
def test_the_generation_ring(model, rows, data, out, count, keys):
    keys = keys | {"infer__task": "generate", "infer__rows_in_flight": 3, "infer__max_new_tokens": 6}
    assert len(senders(checked("infer", count, model, data, out, **keys))) == 2
    reference = Reference(model)
    expected = [reference.generate(reference.tokenizer(row["prompt"]).input_ids, 6)[0] for row in rows]
    assert [it["generated"] for it in read_lines(out / "results.jsonl")] == expected


@pytest.mark.slow
@pytest.mark.parametrize("layout", QUICK)
def test_grpo_generates_and_learns_in_turn(llama, tmp_path, out, monkeypatch, layout):
    count, keys = LAYOUTS[layout]
    keys = {"parallel__schedule": "1f1b"} | keys
    if layout == "zero_bubble_v":
        # With two stages on a rank, generation's hidden states take gloo.
        monkeypatch.setattr(nccl_rules, "_MOST_FLOATS_BY_GLOO", 2**20)
    data = tiny.save_rows(tmp_path / "prompts.jsonl", policy_gradient.ROWS)
    keys = policy_gradient.KEYS | keys | {"rl__kl": 1, "rl__samples": 2, "infer__max_new_tokens": 3}
    checked("train", count, llama, data, out, **keys, data__eval_path=data)
    assert_lines(out, policy_gradient.follow(Reference(llama), out, kl=1, start=Reference(llama)))


@pytest.mark.slow
def test_dpo_with_its_reference_pass(model, tmp_path, out):
    rows = preferences.pairs(3)
    data = tiny.save_rows(tmp_path / "pairs.jsonl", rows)
    checked("train", 2, model, data, out, **preferences.KEYS, train__task="dpo", data__eval_path=data)
    assert_lines(out, preferences.two_steps(Reference(model), rows, preferences.dpo))


def _batch_nothing():
    dist.batch_isend_irecv = lambda ops: [it.op(it.tensor, it.peer, it.group) for it in ops]


def test_1f1b_without_its_batches_passes_on_gloo_and_is_caught(model, data, out):
    keys = ONE_STEP | {"parallel__schedule": "1f1b"}
    outcome, logs = stand_in_jobs.run("train", 2, model, data, out, _batch_nothing, **keys)
    outcome.succeeded()
    with pytest.raises(AssertionError, match="would deadlock"):
        nccl_rules.check(logs)
