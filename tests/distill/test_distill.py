"""Both forms of distillation against plain models, on any layout."""

import faults
import pytest
import tiny
import torch
from distillation import (
    KEYS,
    fixed_rows_metrics,
    label_logits,
    on_policy_metrics,
    save_teacher,
    train_plainly,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from plain_training import assert_lines, assert_trained
from policy_gradient import ROWS, rollouts
from preferences import started_as_the_job
from ranks import infer, metrics, train
from reference import Reference
from steps import ONE_BATCH

from stagerun.tasks.distill.losses import soft_labels, student_losses

slow = pytest.mark.slow
SGD = {"train__steps": 2, "train__optimizer": "sgd", "train__lr": 0.3, "train__clip": 0}
FIXED = KEYS | ONE_BATCH | SGD
ON_POLICY = SGD | {"train__task": "distill", "distill__on_policy": True, "train__lr_schedule": "constant"}
ON_POLICY |= {"rl__prompts": 4, "rl__samples": 2, "infer__max_new_tokens": 6, "data__micro_tokens": 64}
LORA, SHARDED = {"model__lora__rank": 4}, {"parallel__pp": 2, "parallel__shard": True}


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    return save_teacher(tmp_path_factory.mktemp("teacher"))


@pytest.mark.parametrize(
    ("ranks", "keys", "settings"),
    [
        (2, {}, {}),
        pytest.param(1, {}, {"temperature": 2.0, "label_weight": 0.5}, marks=slow),
        pytest.param(4, SHARDED | {"distill__pp": 1}, {"top_k": 1}, marks=slow),
        pytest.param(4, LORA | {"parallel__pp": 2}, {"label_weight": 1.0}, marks=slow),
        pytest.param(3, {"parallel__schedule": "zero_bubble_v"}, {}, marks=slow),
    ],
)
def test_fixed_rows_give_the_plain_gradient(llama, teacher, rows, data, tmp_path, out, ranks, keys, settings):
    student, plain = started_as_the_job(llama, tmp_path, keys), Reference(teacher)
    keys = FIXED | keys | {f"distill__{name}": it for name, it in settings.items()}
    job = train(
        ranks,
        llama,
        data,
        out,
        faults.in_small_pieces,
        distill__teacher=teacher,
        data__eval_path=data,
        **keys,
    )
    assert job.succeeded().output.count("The teacher scores 13 rows") == 1
    assert_lines(out, train_plainly(student, lambda _: fixed_rows_metrics(student, plain, rows, **settings)))
    assert_trained(llama, out, student)
    for name, expected in fixed_rows_metrics(student, plain, rows, **settings).items():
        assert metrics(out)[-1][f"eval_{name}"] == pytest.approx(expected.item(), rel=1e-4)


@slow
@pytest.mark.parametrize("table", [258, 300])
def test_tables_may_differ_in_padding_and_rows_share_their_prefixes(llama, tmp_path, out, table):
    rows = [it | {"prompt": "a start that all rows have " + it["prompt"]} for it in tiny.rows(6)]
    teacher, student = save_teacher(tmp_path / "teacher", "qwen3_moe", vocab_size=table), Reference(llama)
    keys = FIXED | {"distill__teacher": teacher, "data__micro_tokens": 128}
    job = train(2, llama, tiny.save_rows(tmp_path / "rows.jsonl", rows), out, **keys).succeeded()
    assert "computes such a prefix once" in job.output
    assert_lines(out, train_plainly(student, lambda _: fixed_rows_metrics(student, Reference(teacher), rows)))


@slow
def test_with_the_whole_vocabulary_the_loss_is_trls_forward_kl(llama, teacher, rows, data, out):
    from trl.experimental.gkd import GKDTrainer

    keys = FIXED | {"distill__top_k": 1000, "distill__temperature": 1.5, "train__steps": 1}
    train(2, llama, data, out, distill__teacher=teacher, **keys).succeeded()
    logits = (torch.cat([label_logits(Reference(it), row)[0] for row in rows]) for it in (llama, teacher))
    expected = GKDTrainer.generalized_jsd_loss(*logits, beta=0, temperature=1.5)
    assert metrics(out)[0]["loss"] == pytest.approx(expected.item(), rel=1e-5)


@settings(max_examples=30)
@given(st.integers(1, 12), st.sampled_from([0.1, 3, 40]), st.sampled_from([0.5, 1, 2]), st.integers(0, 99))
def test_the_loss_is_exact_even_where_the_rest_is_tiny(top_k, scale, temperature, seed):
    ours, theirs = scale * torch.randn(2, 5, 10, generator=torch.Generator().manual_seed(seed))
    labels = soft_labels(theirs, None, top_k, temperature)
    targets = torch.cat([torch.zeros(5, 1), labels], 1)
    found = student_losses(ours.requires_grad_(), targets, temperature, 0)[:, 0]
    q, p = (
        (it.double() / temperature).log_softmax(1).gather(1, theirs.argsort(descending=True))
        for it in (ours, theirs)
    )
    if top_k < 10:
        q, p = (torch.cat([it[:, :top_k], it[:, top_k:].logsumexp(1, keepdim=True)], 1) for it in (q, p))
    expected = (p.exp() * (p - q)).sum(1)
    torch.testing.assert_close(found.double(), expected, rtol=1e-4, atol=1e-5)
    gradients = (torch.autograd.grad(it.sum(), ours)[0] for it in (found, expected))
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize(
    ("ranks", "keys"),
    [
        (2, {}),
        pytest.param(1, LORA | {"infer__temperature": 0.7}, marks=slow),
        pytest.param(4, SHARDED, marks=slow),
    ],
)
def test_on_policy_follows_the_plain_policy_gradient(llama, teacher, tmp_path, out, ranks, keys):
    data = tiny.save_rows(tmp_path / "prompts.jsonl", [{"prompt": it["prompt"]} for it in ROWS])
    student, plain = started_as_the_job(llama, tmp_path, keys), Reference(teacher)
    keys = ON_POLICY | keys | {"distill__teacher": teacher, "data__eval_path": data, "train__best": "eval_kl"}
    keys |= {"train__eval_every": 2, "train__lr": 0.03}
    train(ranks, llama, data, out, **keys).succeeded()
    temperature = keys.get("infer__temperature", 1.0)
    lines = train_plainly(
        student, lambda step: on_policy_metrics(student, plain, rollouts(out, step), temperature), lr=0.03
    )
    assert_lines(out, [it | {"loss": it["kl"]} for it in lines])
    assert_trained(llama, out, student)
    assert metrics(out)[-1]["eval_loss"] == metrics(out)[-1]["eval_kl"] > 0


@slow
def test_a_student_with_more_padding_samples_only_what_the_teacher_knows(teacher, tmp_path, out):
    student = tiny.save_model(tmp_path / "student", vocab_size=1024)
    data = tiny.save_rows(tmp_path / "prompts.jsonl", [{"prompt": it["prompt"]} for it in ROWS])
    train(1, student, data, out, **ON_POLICY, distill__teacher=teacher).succeeded()
    known = Reference(teacher).model.config.vocab_size
    assert max(token for it in rollouts(out, 1) for token in it["token_ids"]) < known


@slow
def test_rows_beyond_the_teachers_context_are_refused(llama, data, tmp_path, out):
    teacher = save_teacher(tmp_path / "teacher", max_position_embeddings=8)
    train(1, llama, data, out, **FIXED, distill__teacher=teacher).refused("has 8 positions")
    keys = {"infer__task": "distill", "distill__student": llama}
    infer(1, teacher, data, tmp_path / "pass", **keys).refused("has 8 positions")
