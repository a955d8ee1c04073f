"""What travels between stages: only a pack's own rows, a tied table's used rows, and 8 bits if asked."""

import functools
import re

import families
import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st
from ranks import infer, metrics, read_lines, train
from reference import Reference
from steps import ONE_STEP, assert_reference_step

from stagerun.models.cut.transformers_model import TransformersRankModel
from stagerun.parallel.pipeline import int8
from stagerun.train.step import TrainStep

ONE_STAGE_EACH = ONE_STEP | {"parallel__schedule": "1f1b"}


def _count_bytes():
    """Beneath every send and collective of a step."""
    sizes = {"send": [], "broadcast": [], "allreduce": []}

    def counted(name, usual, group, tensors, *args, **kwargs):
        sizes[name] += [it.nbytes for it in tensors if it.nbytes > 64]
        return usual(group, tensors, *args, **kwargs)

    def step(*args, usual=TrainStep.step):
        for name in sizes:
            count = functools.partial(counted, name, getattr(dist.ProcessGroup, name))
            setattr(dist.ProcessGroup, name, lambda *args, count=count, **kwargs: count(*args, **kwargs))
        figures = usual(*args)
        print("".join(f"<{dist.get_rank()} {name} {sum(own)}>" for name, own in sizes.items()), flush=True)
        return figures

    TrainStep.step = step


def bytes_of(*args, **keys):
    output = train(2, *args, before=_count_bytes, **keys).succeeded().output
    return {(int(rank), name): int(size) for rank, name, size in re.findall(r"<(\d) (\w+) (\d+)>", output)}


def test_padding_fillers_and_unused_rows_of_a_tied_table_stay_behind(llama, rows, data, out):
    sent = bytes_of(llama, data, out, **ONE_STAGE_EACH | {"data__micro_tokens": 2048})
    assert_reference_step(llama, rows, out)
    tokens = [token for row in rows for token in Reference(llama).encode(row, end=True)[0]]
    row_bytes = 32 * 4
    # One pack, rounded up to a multiple of 32 tokens, and a token for each of three fillers.
    assert sent[0, "send"] == sent[1, "send"] == (-(-len(tokens) // 32) * 32 + 3) * row_bytes
    assert sent[0, "broadcast"] == 2 * len({0, *tokens}) * row_bytes and sent[0, "allreduce"] == 0


def _forget_a_row():
    usual = TransformersRankModel.tokens_looked_up
    TransformersRankModel.tokens_looked_up = lambda *args: (found := usual(*args))[found != found.max()]


@pytest.mark.slow
def test_a_row_of_a_tied_table_that_was_not_sent_cannot_pass_for_right(llama, data, out):
    outcome = train(2, llama, data, out, before=_forget_a_row, **ONE_STAGE_EACH)
    assert 0 not in outcome.statuses and not (out / "model").exists()


@pytest.mark.slow
def test_8_bits_send_about_a_quarter_and_stay_near_the_reference(llama, rows, data, tmp_path, out):
    exact = bytes_of(llama, data, tmp_path / "exact", **ONE_STAGE_EACH)
    lossy = bytes_of(llama, data, out, **ONE_STAGE_EACH, parallel__compress="int8")
    assert [lossy[rank, "send"] / exact[rank, "send"] for rank in (0, 1)] == pytest.approx(
        [34 / 128] * 2, rel=0.02
    )
    assert metrics(out)[0]["loss"] != metrics(tmp_path / "exact")[0]["loss"]
    assert_reference_step(llama, rows, out, tolerance=0.03)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gemma4", "glm_moe_dsa"])
def test_8_bits_also_carry_what_crosses_beside_the_hidden_state(tmp_path, rows, data, out, family):
    model = families.save(tmp_path / "model", family)
    train(2, model, data, out, **ONE_STEP, parallel__compress="int8", train__indexer_loss=0).succeeded()
    assert metrics(out)[0]["loss"] == pytest.approx(Reference(model).loss(rows).item(), rel=2e-3)


@pytest.mark.slow
def test_inference_takes_8_bits_too(llama, rows, data, tmp_path, out):
    infer(3, llama, data, out, parallel__compress="int8").succeeded()
    reference = Reference(llama)
    expected = [reference.logprobs(row).sum().item() for row in rows]
    scores = [line["logprob"] for line in read_lines(out / "results.jsonl")]
    assert scores == pytest.approx(expected, rel=2e-3) and scores != pytest.approx(expected, rel=1e-6)
    keys = {"infer__task": "generate", "infer__max_new_tokens": 2, "parallel__compress": "int8"}
    infer(2, llama, data, tmp_path / "text", **keys).succeeded()
    replies = [reference.generate(reference.tokenizer(row["prompt"]).input_ids, 2)[0] for row in rows]
    found = [line["generated"] for line in read_lines(tmp_path / "text/results.jsonl")]
    assert sum(map(str.__eq__, found, replies)) >= len(rows) - 2


@given(st.lists(st.integers(1, 70), min_size=2, max_size=3), st.integers(-25, 25), st.integers(0, 99))
def test_a_value_comes_back_within_a_step_of_its_own_group(shape, exponent, seed):
    values = torch.randn(shape, generator=torch.Generator().manual_seed(seed)) * 10.0**exponent
    rows = values.view(len(values), -1)
    rows[:, 0] *= 1000
    rows[0] = 0
    octets = int8.encode(values)
    assert octets.shape == int8.room_for(values, values.device).shape
    int8.decode(octets, back := torch.empty_like(values))
    for group, found in zip(rows.split(32, 1), back.view_as(rows).split(32, 1), strict=True):
        assert ((found - group).abs() <= group.abs().amax(1, keepdim=True) / 250).all()


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_value_that_is_not_finite_stays_so_and_spoils_no_other_token(value):
    values = torch.ones(3, 40)
    values[1, 5] = value
    int8.decode(int8.encode(values), back := torch.empty_like(values))
    assert back.isfinite().all(1).tolist() == [True, False, True]
