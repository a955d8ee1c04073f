"""A replica that is slow takes fewer rows, and the results stay the same."""

import re
import time

import pytest
import tiny
import torch.distributed as dist
from ranks import infer, read_lines
from reference import Reference
from steps import assert_reference_scores

slow = pytest.mark.slow
GENERATE = {"infer__task": "generate", "infer__max_new_tokens": 4, "infer__rows_in_flight": 2}


def _with_a_slow_replica():
    from stagerun.models.cut.transformers_model import TransformersRankModel

    forward = TransformersRankModel.forward

    def spy(model, stage, work, *received):
        # The self-check's models have another budget, and only the first rank runs them.
        if not stage and model.budget != 60:
            print(f"<{dist.get_rank()} ran {len(work.inputs.tokens)}>", flush=True)
            time.sleep(0.1 * dist.get_rank())
        return forward(model, stage, work, *received)

    TransformersRankModel.forward = spy


def slow_share(model, rows, out, ranks=2, **keys):
    data = tiny.save_rows(out.with_suffix(".jsonl"), rows)
    output = (
        infer(ranks, model, data, out, _with_a_slow_replica, parallel__pp=ranks // 2, **keys)
        .succeeded()
        .output
    )
    output = output.partition("Loading the weights")[2]
    fast, slow = (sum(map(int, re.findall(rf"<{rank} ran (\d+)>", output))) for rank in range(2))
    return slow / (fast + slow)


@pytest.mark.parametrize("prefix", ["", pytest.param("a long start that they all have. ", marks=slow)])
def test_scoring_in_packs_and_through_the_engine(llama, out, prefix):
    rows = [it | {"prompt": prefix + it["prompt"]} for it in tiny.rows(160)]
    assert slow_share(llama, rows, out, data__micro_tokens=80) < 0.4
    assert_reference_scores(llama, rows, out)


@pytest.mark.parametrize(
    ("ranks", "is_fixed"), [(2, False), pytest.param(4, False, marks=slow), pytest.param(2, True, marks=slow)]
)
def test_generation(llama, out, ranks, is_fixed):
    rows, reference = [{"prompt": it["prompt"]} for it in tiny.rows(60)], Reference(llama)
    share = slow_share(llama, rows, out, ranks, **GENERATE, train__deterministic=is_fixed)
    assert (share > 0.4) == is_fixed
    for row, line in zip(rows, read_lines(out / "results.jsonl"), strict=True):
        assert line["generated"] == reference.generate(reference.tokenizer(row["prompt"]).input_ids, 4)[0]
