"""`stagerun runs`, `status`, `cache` and `--version`."""

import functools
import os
import re
import subprocess
import sys
import time

import faults
import feeding
import pytest
import tiny
from ranks import infer, metrics

from stagerun.api.handle import NOTHING_TO_DO, Handle
from stagerun.api.ticket import Element, Ticket
from stagerun.cli.main import main as stagerun
from stagerun.store.folder import last_lines, read_lines


@pytest.fixture
def printed(capsys):
    def run(*words):
        capsys.readouterr()
        stagerun(list(map(str, words)))
        return capsys.readouterr().out

    return run


def _fail():
    raise ZeroDivisionError("the cause")


def _look(out):
    stagerun(["status", str(out)])


@pytest.mark.slow
def test_runs_and_status_say_where_each_run_stands(job, llama, data, tmp_path, printed):
    keys, runs = {"train__steps": 8, "train__best": "eval_loss"}, tmp_path / "runs"
    looking = faults.at_step(4, functools.partial(_look, runs / "stopped"))
    stopped = job.run(
        runs / "stopped", _name_the_job, looking, faults.at_step(5, faults.send()), count=1, **keys
    )
    assert re.search(
        r"State: +running\n(.*\n)*Step: +3/8 \(38%\)(.*\n)*Time left: .* until", stopped.stopped().output
    )
    job.run(runs / "sweep/failed", faults.at_step(2, _fail), count=1, **keys)
    job.run(runs / "killed", faults.at_step(3, faults.KILL), count=1, **keys).killed()
    os.utime(runs / "killed/.lock", (0, 0))
    infer(1, llama, data, runs / "scores").succeeded()
    (runs / "other").mkdir()
    (runs / "other/run.json").write_text("[]")

    rows = [re.split(r"  +", line) for line in printed("runs", tmp_path).splitlines()]
    assert [row[:3] for row in rows[1:]] == [
        [str(runs / "stopped"), "stopped", "5/8"],
        [str(runs / "sweep/failed"), "failed", "1/8"],
        [str(runs / "killed"), "killed", "2/8"],
        [str(runs / "scores"), "finished", "13/13 rows"],
    ]
    assert rows[1][3] == f"{metrics(runs / 'stopped')[-1]['loss']:.4f}" and rows[1][5] == "sbatch://torchx/41"
    assert re.search(
        r"Best: +eval_loss [\d.]+, at step 4\n(.*\n)*Time left: .*once it runs",
        printed("status", runs / "stopped"),
    )
    assert "ZeroDivisionError: the cause" in printed("status", runs / "sweep/failed")
    with pytest.raises(SystemExit, match="is no run folder"):
        printed("status", runs)


@pytest.mark.slow
def test_runs_and_results_give_the_exported_step_and_not_the_last(job, out, printed):
    job.run(out, count=1, train__steps=4, train__eval_every=1, train__best="max:eval_loss").succeeded()
    best = max(metrics(out), key=lambda line: line["eval_loss"])
    assert best["step"] < 4
    shown = f"step {best['step']}, eval_loss {best['eval_loss']:.4f}"
    assert shown in printed("runs", out) and re.search(f"Exported: +{shown}", printed("status", out))
    part = Element(element=None, out=str(out), point={"train.lr": 1})
    assert Handle(NOTHING_TO_DO, Ticket(kind="train", parts=[part])).results() == [{"train.lr": 1} | best]


def _name_the_job():
    os.environ["TORCHX_JOB_ID"] = "sbatch://torchx/41"


@pytest.mark.parametrize("width", [1, 30_000, 200_000])
def test_the_last_lines_of_a_file_leave_out_a_torn_one(tmp_path, width):
    file = tiny.save_rows(tmp_path / "rows.jsonl", [{"row": n, "text": "x" * width} for n in range(5)])
    file.write_text(file.read_text() + '{"row": 5')
    assert [last_lines(file, count) for count in (1, 3, 9)] == [
        list(read_lines(file))[-count:] for count in (1, 3, 9)
    ]


def test_the_cache_is_shown_and_pruned_by_last_use(llama, tmp_path, printed):
    cache = tmp_path / "cache"
    files = [tiny.save_rows(tmp_path / f"{name}.jsonl", [{"text": name}]) for name in ("old", "used")]
    for file in files:
        feeding.feed(llama, file, data__cache=cache)
    (cache / "notes.txt").write_text("Not ours.")
    for path in cache.rglob("*"):
        os.utime(path, (time.time() - 10 * 86400,) * 2)
    feeding.feed(llama, files[1], data__cache=cache)
    assert re.search(
        r"10d 0h ago +\S*old.jsonl: 5 tokens\n.*\ds ago +\S*used.jsonl: 6", printed("cache", cache)
    )
    pruned = printed("cache", cache, "--prune", 7)
    assert "Removed 1 of 2" in pruned and "used.jsonl" in pruned and "old.jsonl" not in pruned
    assert "Removed 1 of 1" in printed("cache", cache, "--prune", 0) and (cache / "notes.txt").exists()


def test_these_commands_do_not_wait_for_torch(tmp_path):
    script = "import sys; from stagerun.cli.main import main; main(['runs']); main(['cache', '.'])\n"
    script += "assert 'torch' not in sys.modules; main(['--version'])"
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True, check=True
    )
    assert re.search(r"^stagerun \d+\.\d+", done.stdout, re.MULTILINE)
