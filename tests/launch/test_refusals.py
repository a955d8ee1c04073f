"""What would otherwise fail only after a wait in the queue."""

import json
import os
import subprocess

import pytest
import tiny
from ranks import train
from torchx.specs.finder import ComponentValidationException

from stagerun import components
from stagerun.common import cgroups
from stagerun.common.errors import JobError
from stagerun.launch.command_line import as_if_typed
from stagerun.spec.job import KEYS
from stagerun.spec.key_rules import split_list
from stagerun.spec.load import load_job
from stagerun.spec.other_tools import OUR_KEYS


@pytest.fixture
def submit(llama, data, out):
    def build(*words, model=llama, cfg=None, **flags):
        with as_if_typed("local_durable", cfg or {}):
            return components.pipeline_train(*words, model=str(model), data=str(data), out=str(out), **flags)

    return build


def test_right_targets_are_known_by_the_stored_names_alone(submit, monkeypatch):
    monkeypatch.setattr(subprocess, "run", None)
    assert submit("model.lora.rank=2", "model.lora.targets=q_proj,down_proj").roles


@pytest.mark.slow
def test_wrong_targets_and_patterns_are_refused_by_the_model_itself(submit, tmp_path):
    with pytest.raises(
        ComponentValidationException, match=r"no linear layer is named 'qproj'. Did you mean 'q_proj'"
    ):
        submit("model.lora.rank=2", "model.lora.targets=qproj")
    with pytest.raises(ComponentValidationException, match=r"'layers.0-7' reaches past.*has layers 0-6"):
        submit("model.freeze=layers.0-7")
    experts = tiny.save_model(tmp_path / "experts", "qwen3_moe")
    with pytest.raises(ComponentValidationException, match="name experts in its place"):
        submit("model.lora.rank=2", "model.lora.targets=gate_proj", model=experts)
    assert submit("model.lora.rank=2", "model.lora.targets=experts.gate_up_proj", model=experts).roles


@pytest.mark.parametrize(
    ("word", "message"),
    [
        ("code.task=mine.py:Wieghted", "has no 'Wieghted'. Did you mean 'Weighted'"),
        ("code.task=mine:Wieghted", "has no 'Wieghted'"),
        ("code.task=mien.py:Weighted", "there is no file"),
        ("code.task=mien:Weighted", "there is no module 'mien'"),
        ("code.task=mine.py", "Write module:name or FILE.py:name"),
        ("report.tracker=wandbb", "Did you mean 'wandb'"),
        ("report.tracker=TensorBoard", "TensorBoard needs no"),
        ("train.eval_metric=mine.py:one", r"must take two arguments, as in def one\(completion, row\)"),
        ("packing.selector=tightets", "Did you mean 'tightest'"),
    ],
)
def test_misspelt_code_is_refused_and_none_of_it_runs(submit, tmp_path, monkeypatch, word, message):
    (tmp_path / "mine.py").write_text(
        "raise SystemExit\nfrom json import dumps\nif True:\n    class Weighted: ...\ndef one(reply): ..."
    )
    (tmp_path / "starred.py").write_text("from mine import *")
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ComponentValidationException, match=message):
        submit(word, "data.eval_fraction=0.2")
    for fine in ("mine.py:Weighted", "mine:dumps", "starred:Weighted", "os.path:join", "json.dumps"):
        assert submit(f"code.task={fine}", "report.tracker=mlflow").roles
    assert submit("code.task=elsewhere:Task", cfg={"setup": "module load ours"}).roles


def test_other_rows_on_a_resume_are_refused_and_the_same_rows_under_other_keys_are_not(
    submit, llama, data, out
):
    train(1, llama, data, out, train__steps=1).succeeded()
    for word in ("data.prompt=Q: {prompt}", "data.chat=true"):
        with pytest.raises(
            ComponentValidationException, match=f"content differs .{word.partition('=')[0]} was"
        ):
            submit(word)
    assert submit("data.prompt={PROMPT}", "data.completion=completion").roles


@pytest.mark.parametrize(
    ("kind", "key", "hint"),
    [
        ("infer", "infer.n", "'infer.samples'"),
        ("infer", "infer.max_tokens", "'infer.max_new_tokens'"),
        ("infer", "batch_size", "'infer.rows_in_flight'"),
        ("infer", "seed", "'infer.seed'"),
        ("train", "seed", "'train.seed'"),
        ("train", "lora.r", "'model.lora.rank'"),
        ("train", "train.per_device_train_batch_size", "'train.microbatches'"),
        ("train", "train.packing", "always packed"),
    ],
)
def test_other_tools_names_lead_to_ours(kind, key, hint):
    with pytest.raises(JobError, match=hint):
        load_job(kind, [f"{key}=1"], model="m", data="d")
    assert set(OUR_KEYS.values()) <= KEYS.keys()


def test_a_job_is_named_after_its_run_folder(llama, data, tmp_path):
    def name(**flags):
        return components.pipeline_train(
            model=str(llama), data=str(data), out=f"{tmp_path}/Round 2_b/", **flags
        ).name

    assert [name(), name(name="maths/"), name(name="maths/mine")] == ["round-2-b", "round-2-b", "mine"]


@pytest.mark.parametrize(
    ("line", "files", "cores"),
    [
        ("0::/pod/job", {"pod/job/cpu.max": "max 100000", "pod/cpu.max": "350000 100000"}, 3),
        ("0::/", {"cpu.max": "50000 100000"}, 1),
        (
            "3:cpu,cpuacct:/job",
            {"cpu/job/cpu.cfs_quota_us": "200000", "cpu/job/cpu.cfs_period_us": "50000"},
            4,
        ),
        ("3:cpu,cpuacct:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 64),
    ],
)
def test_threads_keep_to_a_cgroups_quota(tmp_path, monkeypatch, line, files, cores):
    """The files stand in for the kernel's."""
    for name, text in (files | {"own": line}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(cgroups, "_OWN", tmp_path / "own")
    monkeypatch.setattr(cgroups, "_ROOT", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))
    assert cgroups.usable_cores() == cores


@pytest.mark.parametrize(
    ("key", "typed", "items"),
    [
        ("new_tokens", '["<a>", "<b,c>", " km"]', ["<a>", "<b,c>", " km"]),
        ("new_tokens", "['<a>']", ["<a>"]),
        ("new_tokens", "[<a>, <b>]", ["<a>", "<b>"]),
        ("new_tokens", "[INST],[/INST]", ["[INST]", "[/INST]"]),
        ("new_tokens", "[PAD]", ["[PAD]"]),
        ("freeze", "[embeddings,layers.0-1]", ["embeddings", "layers.0-1"]),
        ("freeze", "[gu]*_proj", ["[gu]*_proj"]),
    ],
)
def test_a_list_in_brackets_is_that_list(tmp_path, key, typed, items):
    (tmp_path / "job.yaml").write_text(json.dumps({"model": {key: items}}))
    given = load_job("train", [f"model.{key}={typed}"], model="a/b", data="rows.jsonl")
    assert split_list(getattr(given.model, key)) == items
    assert load_job("train", [], str(tmp_path / "job.yaml"), model="a/b", data="rows.jsonl") == given


def test_a_set_can_hold_no_rows_out():
    words = ["data.eval_fraction=0.2", "data.mix.a.path=a", "data.mix.b.path=b", "data.mix.b.eval_fraction=0"]
    sets = load_job("train", words, model="a/b").data.sets()
    assert (sets["a"].eval_fraction, sets["b"].eval_fraction) == (0.2, None)
