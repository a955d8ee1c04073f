"""What releases have stored resumes, exports and reports. tests/stored/README.md says what each folder is."""

import json
import os
import shutil
import time

import pytest
import shell
import tiny
import torch
from faults import KILL, at_step
from ranks import infer, metrics, read_lines, run_app, train
from runs import figures
from safetensors.torch import load_file

from stagerun import activations
from stagerun.cli.main import main as stagerun

STORED = shell.ROOT / "tests/stored"
RUNS = STORED / "a3f584e"
SAME_TOKENS = ("sft", "lora", "dpo", "grpo")


def copied(run, out):
    shutil.copytree(run, out)
    # A checkout gives its files any times, and the rows must not seem to be newer than the run.
    (out / "run.json").touch()
    return out


def resume(name, out, ranks=2, rows=None, **keys):
    job = json.loads((RUNS / name / "job.json").read_text())
    rows = rows or RUNS / name / "rows.jsonl"
    return run_app(job["kind"], ranks, RUNS / "model", rows, out, **job["keys"] | keys)


def weights(folder):
    return {name: it for file in folder.glob("*.safetensors") for name, it in load_file(file).items()}


def learnt(out):
    return [{k: v for k, v in line.items() if not k.endswith("seconds")} for line in figures(out)]


@pytest.mark.parametrize("name", ["run-1", "run-1-stream", "run-1-experts"])
def test_the_first_runs_end_as_they_would_have(name, out):
    stored = STORED / name
    keys = json.loads((stored / "keys.json").read_text())
    done = train(3, stored / "model", stored / "rows.jsonl", copied(stored / "run", out), **keys).succeeded()
    assert "Resuming after step" in done.output and "other tokens" not in done.output
    wanted = json.loads((stored / "unbroken.json").read_text())
    torch.testing.assert_close(figures(out), wanted, rtol=1e-4, atol=0)


def test_the_first_results_count_as_finished(out):
    stored = STORED / "scores-1"
    outcome = infer(1, stored / "model", stored / "rows.jsonl", copied(stored / "run", out)).succeeded()
    assert "already finished" in outcome.output
    assert (out / "results.jsonl").read_bytes() == (stored / "run/results.jsonl").read_bytes()


@pytest.mark.parametrize("name", SAME_TOKENS)
def test_training_ends_as_it_would_have_with_no_key_repeated(name, out):
    copied(RUNS / name / "stopped", out)
    output = train(2, RUNS / "model", RUNS / name / "rows.jsonl", out).succeeded().output
    assert "Resuming after step 4" in output and "train.lr=0.01" in output
    assert "Notice" not in output.replace("Notice: eval_loss was", "") and "reference's log" not in output
    # Another CPU rounds otherwise.
    torch.testing.assert_close(learnt(out), learnt(RUNS / name / "finished"), rtol=1e-4, atol=1e-5)
    wanted = weights(RUNS / name / "finished/model")
    torch.testing.assert_close(weights(out / "model"), wanted, rtol=1e-3, atol=1e-4)


def test_sampling_goes_on_with_the_same_replies(out):
    assert "Resuming after 4 of 20" in resume("generate", copied(RUNS / "generate/stopped", out)).output
    assert read_lines(out / "results.jsonl") == read_lines(RUNS / "generate/finished/results.jsonl")


def test_a_capture_goes_on_in_its_version(out):
    resume("capture", copied(RUNS / "capture/stopped", out)).succeeded()
    ours, theirs = (activations.load(run) for run in (out, RUNS / "capture/finished"))
    torch.testing.assert_close(list(ours["model.norm"]), list(theirs["model.norm"]))
    assert len(ours["model.norm"]) == 40 and [it.name for it in (out / "activations").iterdir()] == ["v1"]


def test_training_whose_tokens_a_fix_changes_carries_on_and_says_so(out):
    before = metrics(copied(RUNS / "implicit-prompts/stopped", out))
    killed = resume("implicit-prompts", out, before=at_step(6, KILL)).killed()
    # By now run.json is of this release, and the checkpoint is not.
    for output in (killed.output, resume("implicit-prompts", out).succeeded().output):
        assert "other tokens" in output and "Resuming after step 4" in output
    assert metrics(out)[:4] == before
    # The same rows, in the same steps. Only their labels differ.
    wanted = metrics(RUNS / "implicit-prompts/finished")
    assert [it["tokens"] for it in metrics(out)] == [it["tokens"] for it in wanted]
    assert metrics(out)[4]["loss"] != pytest.approx(wanted[4]["loss"], rel=1e-4)


def test_the_first_chats_carry_on_with_their_new_tokens(out):
    stored = STORED / "run-1-chats"
    before = metrics(copied(stored / "run", out))
    assert "other tokens" in train(2, stored / "model", stored / "rows.jsonl", out).succeeded().output
    assert metrics(out)[:5] == before and len(metrics(out)) == 9


def test_inference_whose_tokens_a_fix_changes_keeps_its_results(out):
    before = read_lines(copied(RUNS / "prefills/stopped", out) / "results.jsonl")
    assert "other tokens" in resume("prefills", out).succeeded().output
    results = read_lines(out / "results.jsonl")
    assert results[:4] == before and [it["row"] for it in results] == list(range(20))


@pytest.mark.parametrize("name", ["lora", "generate"])
def test_other_rows_are_still_refused(name, tmp_path, out):
    copied(RUNS / name / "stopped", out)
    rows = read_lines(RUNS / name / "rows.jsonl")
    edited = tiny.save_rows(tmp_path / "rows.jsonl", [rows[0], rows[1] | {"prompt": "new"}, *rows[2:]])
    os.utime(edited, (time.time() + 60,) * 2)
    resume(name, out, 1, edited).refused("content differs")
    resume(name, out, 1, data__prompt="Q: {prompt}").refused("content differs")


@pytest.mark.parametrize("name", [*SAME_TOKENS, "generate", "capture"])
@pytest.mark.slow
def test_a_finished_run_stays_as_it_is(name, out):
    copied(RUNS / name / "finished", out)
    assert "already finished" in resume(name, out, 1).succeeded().output
    assert (out / "run.json").read_bytes() == (RUNS / name / "finished/run.json").read_bytes()


@pytest.mark.parametrize("name", SAME_TOKENS)
def test_a_checkpoint_exports_what_its_run_did(name, tmp_path):
    stagerun(["export", str(RUNS / name / "finished"), str(tmp_path / "new"), "--model", str(RUNS / "model")])
    wanted = weights(RUNS / name / "finished/model")
    torch.testing.assert_close(weights(tmp_path / "new"), wanted, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("name", "tensor"), [("run-1", "embed_tokens"), ("run-1-experts", "out_proj.lora_A")]
)
def test_the_first_checkpoints_export(name, tensor, tmp_path):
    stagerun(
        ["export", str(STORED / name / "run"), str(tmp_path / "new"), "--model", str(STORED / name / "model")]
    )
    assert any(tensor in it for it in weights(tmp_path / "new"))


@pytest.mark.slow
def test_every_run_is_reported(tmp_path, capsys):
    runs = [it.parent for it in STORED.rglob("run.json") if it.parent.name != "bucket"]
    assert len(runs) == 21
    for run in runs:
        stagerun(["report", str(run), "--out", str(tmp_path / "report.html")])
        assert "The resolved job" in (tmp_path / "report.html").read_text()
        stagerun(["status", str(run)])
        assert ("finished" in run.name or "scores" in str(run)) <= ("finished" in capsys.readouterr().out)
