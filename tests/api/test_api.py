"""The Python API, on real local jobs."""

import importlib
import inspect
import os
import re
import signal
import threading

import fsspec
import pandas
import pytest
import shell
from ranks import metrics, read_lines
from reference import Reference

from stagerun.api import Handle, JobError, JobFailed, Launcher, attach
from stagerun.api.keywords import as_words
from stagerun.protocols import Task

SMALL = {"device": "cpu", "model.precision": "fp32", "data.micro_tokens": 64, "report.html": False}


@pytest.fixture
def launcher(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Launcher(j="1x1")


@pytest.fixture
def workspace():
    memory = fsspec.filesystem("memory")
    yield lambda name, text: memory.pipe(f"/torchx-workspace/{name}", text.encode())
    memory.rm("/torchx-workspace", recursive=True)


@pytest.mark.slow
def test_a_function_runs_on_every_rank_with_the_workers_options(launcher, workspace):
    workspace("tools/greeting.py", "WORD = 'hello'")
    suffix = "$HOME ${local_rank}"

    def greet(name, *, mark):
        from tools.greeting import WORD

        print("greeting")
        return f"{WORD} {name}{mark} {suffix}", os.environ["RANK"], os.environ["NOTE"]

    cfg = {"python_prefix": ["env", f"NOTE={suffix}"], "log_workers": True}
    handle = launcher.using(cfg, j="2x1").run(greet, "you", mark="!")
    workspace("tools/greeting.py", "WORD = 'changed too late'")
    lines = list(handle.logs(follow=True))
    assert attach(handle.id).results() == [(f"hello you! {suffix}", rank, suffix) for rank in "01"]
    assert sum(line.endswith(" greeting") for line in lines) == 2 and handle.status() == "SUCCEEDED"
    assert any(f"Worker 0 of node 1: {os.uname().nodename}, Python 3" in it and "cpu" in it for it in lines)


def test_a_map_keeps_its_order_and_one_failure_spares_the_rest(launcher):
    def divide(a, b=1):
        return a / b, os.environ["MY_INDEX"]

    handle = launcher.using({"array_variable": "MY_INDEX"}).map(divide, [(6, 3), (1, 0), 5], at_once=2)
    with pytest.raises(
        JobFailed, match=r"(?s)Element 1 failed.*in divide.*ZeroDivisionError.*1 of 3"
    ) as failure:
        handle.results()
    assert isinstance(failure.value.__cause__, ZeroDivisionError)
    first, second, third = handle.results(return_exceptions=True)
    assert (first, type(second), third) == ((2, "0"), JobFailed, (5, "2"))


@pytest.mark.slow
def test_a_task_and_rows_from_here_reach_the_workers(launcher, llama, rows):
    class Longest(Task):
        def results(self, outputs, batch):
            return [{"length": length, "prompt": "mine"} for length in batch.lengths]

    handle = launcher.infer(model=llama, data=pandas.DataFrame(rows), task=Longest, out="run", **SMALL)
    frame, reference = handle.results(frame=True), Reference(llama)
    assert list(frame["length"]) == [len(reference.encode(row, end=False)[0]) for row in rows]
    assert list(frame["input.prompt"]) == [row["prompt"] for row in rows] and handle.results()[0]["row"] == 0


@pytest.mark.slow
def test_reward_functions_from_here_reach_the_workers(launcher, llama, rows):
    def first_id(completion_ids, **_):
        return [ids[0] for ids in completion_ids]

    rl = {
        "rewards": [first_id, lambda prompts: list(map(len, prompts)), "length_penalty"],
        "weights": [1, 2, 0],
    }
    keys = {"train": {"task": "grpo", "steps": 1}, "infer": {"max_new_tokens": 3}, "rl": rl | {"prompts": 2}}
    prompts = [{"prompt": row["prompt"] + "?"} for row in rows]
    lines = read_lines(
        launcher.train(model=llama, data=prompts, **keys, **SMALL).wait().out / "rollouts/step-1.jsonl"
    )
    assert len(lines) == 16 and list(lines[0]["rewards"]) == ["first_id", "lambda", "length_penalty"]
    assert all(it["reward"] == it["token_ids"][0] + 2 * len(prompts[it["row"]]["prompt"]) for it in lines)


@pytest.mark.slow
def test_an_interrupt_saves_and_stops_a_local_job_also_behind_a_prefix(launcher, llama, data, out):
    forking = launcher.using({"python_prefix": ["bash", "-c", '"$@"; exit $?', "-"]})
    handle = forking.train(model=llama, data=data, out=out, train={"steps": 2000}, **SMALL)
    shell.until(handle.metrics)
    with pytest.raises(TimeoutError):
        handle.wait(timeout=0)
    # A shell's background job starts with SIGINT ignored.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Timer(0.2, signal.pthread_kill, (threading.get_ident(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        handle.wait()
    assert handle.status() == "CANCELLED" and (out / f"checkpoints/step-{len(metrics(out))}").is_dir()
    with pytest.raises(JobFailed, match="Submit it again"):
        handle.wait()


@pytest.mark.slow
def test_a_sweep_does_only_what_is_unfinished_and_a_failure_has_the_workers_words(
    launcher, llama, data, tmp_path
):
    def sweep(rates, targets=("q_proj", "v_proj")):
        keys = {"model": {"name": llama, "lora": {"rank": 2}}, "data": data, "train": {"steps": 2}}
        grid = {"model.lora.targets": [list(targets)], "train.lr": rates}
        return launcher.sweep(grid, out="a $sweep", **keys | SMALL)

    with pytest.raises(JobError, match="no linear layer is named 'absent'"):
        sweep([1e-3], ["absent"])
    first = sweep([1e-3, 1e30])
    good, bad = first.results(return_exceptions=True)
    assert (good["model.lora.targets"], good["step"]) == (["q_proj", "v_proj"], 2)
    assert re.search(r"Error: The \w+ of step 2 is not finite", str(bad))
    assert first.out == tmp_path / "a $sweep" and len(first.metrics()) == 3
    again = sweep([1e-3])
    assert attach(again.id).wait().results() == [good] and not list(again.logs())


@pytest.mark.slow
def test_a_job_of_the_command_line_can_be_attached(llama, data, tmp_path, bare_path, monkeypatch):
    # On a host with Slurm or LSF, `auto` would submit there.
    monkeypatch.setenv("PATH", bare_path["PATH"])
    out = tmp_path / "it's $5"
    words = [
        "-cfg",
        "detach=true",
        "components.py:pipeline_infer",
        "-j1x1",
        f"--model={llama}",
        f"--data={data}",
    ]
    output = shell.run("torchx", "run", "-s", "auto", *words, f"--out={out}", "report.html=false")
    handle = attach(next(line for line in output.splitlines() if line.startswith("auto://")))
    assert handle.out == out and len(handle.results()) == 13


@pytest.mark.slow
def test_a_job_may_name_what_its_dependency_will_make(launcher, llama, data, tmp_path):
    (tmp_path / ".torchxconfig").write_text("[local_durable]\njob_name = overruled\n")
    first = launcher.run(lambda: os.symlink(llama, "later"))
    second = launcher.using({"dependency": first.id, "name": "second"})
    handle = second.infer(model=tmp_path / "later", data=data, out="run", **SMALL)
    assert "/second-" in handle.id and len(handle.results()) == 13


def test_an_empty_cell_of_a_data_frame_is_null():
    frame = pandas.DataFrame([{"text": "a", "n": 1.5}, {}])
    provider = as_words({"data.path": frame}, {})[1]["code.data"]
    assert provider("train") == [{"text": "a", "n": 1.5}, {"text": None, "n": None}]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda _: Launcher("slurp"), "Unknown scheduler"),
        (lambda _: Launcher(gpus=8), "Did you mean 'gpu'"),
        (lambda it: it.train(model="m", data="d", lr=1), "Did you mean 'train.lr'"),
        (lambda it: it.train("absent.yaml"), "Cannot read the job file"),
        (lambda it: it.using({"tiem": 1}).run(print), "Did you mean 'time'"),
        (lambda it: it.run(print, threading.Lock()), "cannot be sent"),
        (lambda it: it.map(print, []), "no arguments"),
        (lambda _: Launcher("local_cwd").map(print, [1]), "has no arrays"),
        (lambda it: it.sweep({"train.lr": 1e-3}, out="o"), "must be a list"),
        (lambda it: it.sweep({"train.lr": [1, 1]}, out="o"), "twice"),
        (lambda _: attach("1234"), "no job's id"),
        (lambda _: attach("local_durable://torchx/absent"), "There is no job"),
    ],
)
def test_a_mistake_is_refused_before_anything_runs(launcher, call, message):
    with pytest.raises(JobError, match=message):
        call(launcher)


OFFERED = {
    "stagerun.api": "Handle JobError JobFailed Launcher attach",
    "stagerun.components": "ddp pipeline_infer pipeline_train sh spmd",
    "stagerun.protocols": "DataProvider ModelProvider Task Tracker",
    "stagerun.activations": "context load save versions",
    "stagerun.packing": "Pack Sample first_fit join tightest",
}
METHODS = {
    Launcher: "infer(config keys) map(function arguments at_once) run(function args kwargs) "
    "sweep(grid config out kind at_once keys) train(config keys) using(cfg flags)",
    Handle: "cancel() logs(follow) metrics(frame) results(frame return_exceptions) status() "
    "summary(frame) wait(timeout)",
}


def test_the_names_on_offer_are_these_and_are_documented():
    pages = "".join(page.read_text() for page in (shell.ROOT / "docs").rglob("*.md"))
    for module, names in OFFERED.items():
        assert sorted(importlib.import_module(module).__all__) == names.split()
        assert [name for name in names.split() if not re.search(rf"[`.]{name}\b", pages)] == []
    for kind, methods in METHODS.items():
        public = [it for it in inspect.getmembers(kind, inspect.isfunction) if it[0][0] != "_"]
        shown = [f"{name}({' '.join(list(inspect.signature(it).parameters)[1:])})" for name, it in public]
        assert " ".join(shown) == methods


@pytest.mark.slow
def test_a_handle_gives_the_summary_of_a_function_from_here(launcher, llama, rows):
    keys = {"task": "generate", "max_new_tokens": 2, "rewards": [lambda completion, row: len(row["prompt"])]}
    handle = launcher.infer(model=llama, data=rows, out="scored", infer=keys, **SMALL)
    assert handle.summary()["reward"] == pytest.approx(sum(len(it["prompt"]) for it in rows) / len(rows))
