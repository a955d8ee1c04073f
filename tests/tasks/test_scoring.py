import re

import pytest
import shell
import tiny
from ranks import infer, read_lines
from reference import Reference
from steps import assert_reference_scores

from stagerun.models.cut.transformers_model import TransformersRankModel

TEXTS = [
    {"text": "The lighthouse keeper counted 214 steps, twice a day, for thirty years.", "id": 1},
    {"text": "def area(radius):\n    return 3.14159 * radius ** 2\n", "id": "two"},
    {"text": "Ça va très bien, merci. 谢谢!", "id": None},
    {"text": "Yes, and no."},
]


@pytest.mark.slow
@pytest.mark.parametrize(
    "model", ["HuggingFaceTB/SmolLM2-135M", "distilbert/distilgpt2", "EleutherAI/pythia-70m"]
)
def test_real_models_score_as_in_plain_transformers(tmp_path, out, model):
    infer(2, model, tiny.save_rows(tmp_path / "rows.jsonl", TEXTS), out, data__micro_tokens=48).succeeded()
    assert_reference_scores(model, TEXTS, out)


@pytest.mark.parametrize(
    ("count", "ranks", "pp"), [(1, 3, 1), (7, 3, 1), (101, 3, 1), (101, 3, 3), (40, 1, 1)]
)
def test_each_row_is_scored_once_and_in_order(llama, tmp_path, out, count, ranks, pp):
    data = tiny.save_rows(tmp_path / "rows.jsonl", tiny.rows(count))
    infer(ranks, llama, data, out, data__micro_tokens=40, parallel__pp=pp).succeeded()
    assert_reference_scores(llama, tiny.rows(count), out)


def printing_packs():
    forward = TransformersRankModel.forward

    def printing(stage, number, work, *received):
        print(f"<{len(work.inputs)} tokens>" * (number == 0), end="", flush=True)
        return forward(stage, number, work, *received)

    TransformersRankModel.forward = printing


@pytest.mark.parametrize(
    ("longest", "keys", "least", "most"),
    [
        (0, {}, 500, 512),
        (700, {}, 701, 704),
        (1100, {}, 2000, 2048),
        (0, {"packing__selector": "first_fit"}, 2000, 2048),
    ],
    ids=["short rows", "a longer row", "a long row", "other packing"],
)
def test_a_cpu_scores_in_the_shortest_packs_that_suit_the_rows(
    llama, tmp_path, out, longest, keys, least, most
):
    rows = tiny.rows(150) + [{"prompt": "x" * (longest - 2), "completion": "yz"}] * bool(longest)
    data = tiny.save_rows(tmp_path / "rows.jsonl", rows)
    output = infer(2, llama, data, out, before=printing_packs, **keys).succeeded().output
    assert least <= max(map(int, re.findall(r"<(\d+) tokens>", output))) <= most
    assert_reference_scores(llama, rows, out)


def test_a_row_that_cannot_be_scored_gets_a_line_that_says_why(llama, tmp_path, out):
    data = tiny.save_rows(tmp_path / "rows.jsonl", [{"text": "x" * 50}, {"text": ""}, {"text": "fine"}])
    outcome = infer(2, llama, data, out, data__micro_tokens=32, data__overlong="drop").succeeded()
    long, empty, fine = read_lines(out / "results.jsonl")
    assert "51 tokens" in long["error"] and "no token" in empty["error"] and fine["tokens"] == 4
    assert "3 rows (1 dropped for having over 32 tokens, 1 left out" in outcome.output


@pytest.mark.slow
def test_the_installed_component_scores_from_any_folder(llama, tmp_path):
    template = 'it\'s "$$5", ${{app_id}} `id` = $(id) \\ {{x}}\n{Question}'
    tiny.save_rows(tmp_path / "my $rows.jsonl", [{"question": "why?", "answer": "so"}])
    words = [
        "--model",
        llama,
        "--data",
        "my $rows.jsonl",
        f"data.prompt={template}",
        "data.completion=answer",
    ]
    component = ["-s", "local_cwd", "stagerun.components.pipeline_infer"]
    shell.run("torchx", "run", *component, *words, "model.precision=fp32", cwd=tmp_path)
    [result] = read_lines(tmp_path / "runs/infer/results.jsonl")
    row = {"prompt": 'it\'s "$$5", ${app_id} `id` = $(id) \\ {x}\nwhy?', "completion": "so"}
    assert result["logprob"] == pytest.approx(Reference(llama).logprobs(row).sum().item(), rel=1e-5)
