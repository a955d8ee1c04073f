"""What can be checked of the fast paths with no GPU, and with no clock."""

import faults
import pytest
import tiny
import torch
import torch.nn.functional as F
from hypothesis import example, given, settings
from hypothesis import strategies as st
from ranks import metrics, train
from reference import Reference, relative_error
from torch.utils.flop_counter import FlopCounterMode

from stagerun.models.kernels import cpu_attention


@settings(max_examples=25)
@example(lengths=(1,), groups=1, sharers=1, dtype=torch.float32)
@example(lengths=(1, 1), groups=2, sharers=2, dtype=torch.bfloat16)
@example(lengths=(3, 1, 2), groups=2, sharers=3, dtype=torch.float32)
@example(lengths=(2, 1, 2), groups=2, sharers=3, dtype=torch.bfloat16)
@given(
    lengths=st.lists(st.integers(1, 150), min_size=1, max_size=4).map(tuple).filter(lambda it: max(it) > 3),
    groups=st.integers(1, 2),
    sharers=st.integers(1, 3),
    dtype=st.sampled_from([torch.float32, torch.bfloat16]),
)
def test_attention_in_blocks_equals_torchs_on_each_document(lengths, groups, sharers, dtype):
    torch.manual_seed(0)
    shapes = [(groups * sharers, 8), (groups, 8), (groups, 6)]
    inputs = [torch.randn(1, heads, sum(lengths), width).to(dtype) for heads, width in shapes]
    # Some models have keys so far from zero that scores in bf16 would be noise. Over so few tokens,
    # such keys would leave the queries' gradient no larger than its rounding.
    inputs[1] += 20 * (dtype == torch.bfloat16 and max(lengths) > 3)
    inputs = [it.requires_grad_() for it in inputs]
    plain = [
        F.scaled_dot_product_attention(*it, is_causal=True, scale=0.3, enable_gqa=True)
        for it in zip(*(states.float().split(list(lengths), 2) for states in inputs), strict=True)
    ]
    outputs = cpu_attention.attend(*inputs, lengths, 0.3), torch.cat(plain, 2).transpose(1, 2)
    weights = torch.randn(outputs[0].shape)
    ours, theirs = ((it, *torch.autograd.grad((it * weights).sum(), inputs)) for it in outputs)
    tolerances = [1e-5] * 4 if dtype == torch.float32 else [0.01, 0.2, 0.02, 0.02]
    for actual, expected, tolerance in zip(ours, theirs, tolerances, strict=True):
        assert relative_error(actual.float(), expected.float()) < tolerance


def test_the_metrics_give_the_share_of_the_peak_and_each_ranks_idle_time(llama, tmp_path, out):
    rows = [{"text": text} for text in ("x" * 30, "y" * 40, "z" * 50)]
    keys = {
        "train__steps": 1,
        "train__peak_tflops": 1e-3,
        "data__micro_tokens": 64,
        "parallel__schedule": "1f1b",
    }
    slow = faults.on_call(
        "stagerun.models.cut.transformers_model.TransformersRankModel.forward", faults.sleep(0.3), rank=1
    )
    train(2, llama, tiny.save_rows(tmp_path / "rows.jsonl", rows), out, before=slow, **keys).succeeded()
    [line] = metrics(out)
    with FlopCounterMode(display=False) as counter:
        Reference(llama).gradients(rows)
    # The counter's plain attention also computes the half that the mask then hides.
    hidden = 7 * 3 * 2 * 32 * sum((len(row["text"]) + 2) ** 2 for row in rows)
    assert line["mfu"] * line["seconds"] * 2e9 == pytest.approx(counter.get_total_flops() - hidden, rel=0.02)
    waiting, sleeping = line["idle_seconds"]
    assert waiting >= 0.9 and sleeping <= line["seconds"] - 0.9


def test_waiting_for_a_rank_to_start_is_not_idle_time(llama, tmp_path, out):
    late = faults.on_call("stagerun.train.metrics_logger.MetricsLogger.tracking", faults.sleep(1), rank=0)
    data = tiny.save_rows(tmp_path / "rows.jsonl", tiny.rows(8))
    train(2, llama, data, out, before=late, train__steps=1).succeeded()
    [line] = metrics(out)
    assert max(line["idle_seconds"]) < line["seconds"]


@pytest.mark.slow
def test_over_fifty_steps_the_bf16_loss_stays_within_a_hundredth_of_fp32s(tmp_path):
    model, data = tiny.save_model(tmp_path / "model"), tiny.save_rows(tmp_path / "rows.jsonl", tiny.rows(400))
    keys = {"train__steps": 50, "train__lr": 3e-3, "data__micro_tokens": 64, "train__microbatches": 2}
    losses = {}
    for precision in ("fp32", "bf16"):
        train(2, model, data, tmp_path / precision, model__precision=precision, **keys).succeeded()
        losses[precision] = [line["loss"] for line in metrics(tmp_path / precision)]
    assert losses["bf16"] == pytest.approx(losses["fp32"], rel=0.01) and losses["bf16"] != losses["fp32"]
    assert losses["fp32"][-1] < 0.6 * losses["fp32"][0]
