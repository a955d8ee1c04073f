"""The real `lm_eval` command, with stagerun on two stages and with its own model `hf`."""

import json
from functools import partial
from types import SimpleNamespace

import pytest
import shell
import tiny
import yaml
from ranks import read_lines

from stagerun.common.errors import JobError

GENERATING = {"until": ["\n", "e"], "max_gen_toks": 12, "do_sample": False}
TASKS = {
    "choices": {
        "output_type": "multiple_choice",
        "doc_to_choice": "choices",
        "doc_to_target": "label",
        "num_fewshot": 2,
    },
    "generated": {"output_type": "generate_until", "generation_kwargs": GENERATING, "num_fewshot": 5},
    "rolling": {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "long"},
}


def evaluate(folder, name, model, arguments):
    words = ["--model", model, "--model_args", arguments, "--tasks", ",".join(TASKS), "--device", "cpu"]
    log = shell.run(
        "lm_eval", *words, "--include_path", ".", "--log_samples", "--output_path", name, cwd=folder
    )
    samples = {it: read_lines(next((folder / name).rglob(f"samples_{it}_*"))) for it in TASKS}
    return {task: [it["resps"] for it in own] for task, own in samples.items()}, log


def numbers(responses):
    return [it if it in ("True", "False") else pytest.approx(float(it), abs=2e-3) for it in flat(responses)]


def flat(value):
    return [it for own in value for it in flat(own)] if isinstance(value, list) else [value]


@pytest.mark.slow
def test_it_gives_what_hf_gives_and_resumes(tmp_path):
    """The context is so short that some prompts are cut, and a long text takes several windows."""
    model = tiny.save_model(tmp_path / "model", max_position_embeddings=96, initializer_range=0.25)
    docs = [
        it | {"choices": [it["completion"], "a", "bb c"], "label": 0, "long": it["completion"] * 20}
        for it in tiny.rows(10)
    ]
    files = {
        "data_files": {"test": str(tiny.save_rows(tmp_path / "docs.jsonl", docs))},
        "cache_dir": str(tmp_path),
    }
    for name, own in TASKS.items():
        task = {
            "task": name,
            "dataset_path": "json",
            "dataset_kwargs": files,
            "test_split": "test",
            "fewshot_split": "test",
        }
        task |= {"doc_to_text": "Q: {{prompt}}\nA: ", "doc_to_target": "completion"}
        (tmp_path / f"{name}.yaml").write_text(yaml.safe_dump(task | own))
    common = f"pretrained={model},dtype=float32"
    expected, _ = evaluate(tmp_path, "hf", "hf", common)
    ours = f"{common},scheduler=local_durable,report.html=false"
    found, log = evaluate(tmp_path, "ours", "stagerun", f"{ours},j=1x2,parallel.pp=2")
    assert found["generated"] == expected["generated"] and len(set(flat(found["generated"]))) > 5
    for task in ("choices", "rolling"):
        assert [it if it in ("True", "False") else float(it) for it in flat(found[task])] == numbers(
            expected[task]
        )
    assert "already finished" not in log
    ranks = json.loads(next(tmp_path.glob("runs/lm_eval/generate-*/attempts.json")).read_text())["attempts"][
        0
    ]["ranks"]
    assert len({it["holds"] for it in ranks}) == 2
    again, log = evaluate(tmp_path, "again", "stagerun", f"{ours},j=1x1")
    assert again == found and log.count("already finished") == 3


@pytest.fixture
def backend(llama, tmp_path):
    from stagerun.lm_eval.model import StagerunLM

    return partial(StagerunLM, str(llama), scheduler="local_durable", out=str(tmp_path))


@pytest.mark.parametrize(
    ("method", "request_", "message"),
    [
        ("loglikelihood", ("Q", ""), "no token of its own"),
        ("generate_until", ("Q", {"until": ["a"], "num_beams": 4}), "num_beams=4"),
    ],
)
def test_a_request_that_would_go_wrong_starts_no_job(backend, tmp_path, method, request_, message):
    with pytest.raises(JobError, match=message):
        getattr(backend(), method)([SimpleNamespace(args=request_)])
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["enable_thinking", "think_end_token", "infer.temperature"])
def test_an_argument_that_would_do_nothing_is_refused(backend, name):
    with pytest.raises(JobError, match=r"think_end_token|--gen_kwargs"):
        backend(**{name: 1})
