"""report.html, trackers and profiles."""

import base64
import gzip
import itertools
import json
import shutil
import time
from html.parser import HTMLParser

import faults
import pytest
import shell
import tiny
from ranks import infer, metrics, train
from reference import Reference
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from stagerun.cli.main import main as stagerun

NASTY = '<script>alert("x")</script> <img src=//e.invalid/x> & {{ 7*7 }} $a_b$'
TRACKER = """
import json
class Log:
    def __init__(self): self.lines = []
    def __call__(self, metrics): self.lines.append(metrics)
    def close(self): open(__file__ + ".log", "a").write("".join(json.dumps(it) + "\\n" for it in self.lines))
def broken(metrics): raise ConnectionError("no dashboard")
"""


class Page(HTMLParser):
    def __init__(self, file):
        super().__init__()
        self.texts, self.tags, self.images = [], set(), {}
        self.feed(file.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        named = dict(attributes)
        assert all(named[name].startswith("data:") for name in named.keys() & {"src", "href"})
        if tag == "img":
            self.images[named["alt"].removesuffix(", by step")] = base64.b64decode(
                named["src"].split(",")[1]
            ).decode()

    def handle_data(self, data):
        self.texts += [data.strip()] * bool(data.strip())

    def after(self, title, count=1):
        return self.texts[self.texts.index(title) + 1 :][:count]


@pytest.fixture(scope="module")
def run(job, tmp_path_factory):
    """Killed, then stopped, then finished. It keeps the report of the stop too."""
    folder = tmp_path_factory.mktemp("report")
    out = folder / "run"
    (folder / "track.py").write_text(TRACKER)
    keys = {"report__html": True, "report__tracker": f"{folder}/track.py:Log", "train__steps": 10}
    keys |= {"checkpoint__background": False, "parallel__schedule": "1f1b"}
    job.run(out, faults.at_step(5, faults.send(9)), **keys)
    job.run(out, faults.at_step(5, faults.send()), **keys).stopped()
    shutil.copy(out / "report.html", folder / "stopped.html")
    job.run(out, profile__wait=2, profile__active=2, **keys).succeeded()
    return out


def test_a_stop_and_the_end_each_write_a_report(run):
    stopped, page, lines = Page(run.parent / "stopped.html"), Page(run / "report.html"), metrics(run)
    assert stopped.after("State") + stopped.after("Steps") == ["stopped", "5 of 10"]
    assert page.after("State") + page.after("Restarts") == ["finished", "2"]
    assert page.after("Loss") == [f"{lines[-1]['loss']:.4f}"]
    fills = sorted(100 * line["tokens"] / (3 * 48) for line in lines)
    assert page.after("Pack fill, median") == [f"{(fills[4] + fills[5]) / 2:.1f}%"]
    assert {"Gradient norm", "Learning rate", "Tokens/s", "Idle time, %"} < page.images.keys()
    assert all(
        word in page.images["Training and evaluation loss"] for word in ("training", "evaluation", "best")
    )
    best = min((line for line in lines if "eval_loss" in line), key=lambda line: line["eval_loss"])
    assert page.after("Best step") == [f"{best['step']}, with eval_loss {best['eval_loss']:.4f}"]
    assert page.after("Trainable parameters") == [f"{Reference(run / 'model').model.num_parameters():,}"]
    assert page.after("Elapsed")[0].endswith("s")
    assert "killed, or failed" in page.texts and (run / "config.yaml").read_text().strip() in page.texts
    peaks = [
        page.after(text, 2)[1]
        for text in page.texts
        if text.startswith("embedding") or text.endswith("+ head")
    ]
    assert max(int(peak.replace(",", "")) for peak in peaks) == pytest.approx(lines[-1]["peak_mb"], abs=1)


def test_tensorboard_has_each_step_once_and_the_tracker_gets_the_same_lines(run):
    events = EventAccumulator(str(run / "tensorboard")).Reload()
    logged = [(line["step"], pytest.approx(line["loss"])) for line in metrics(run)]
    assert [(event.step, event.value) for event in events.Scalars("loss")] == logged
    assert list(map(json.loads, (run.parent / "track.py.log").read_text().splitlines())) == metrics(run)[3:]


def test_a_failing_tracker_does_not_end_the_run(job, run, out):
    outcome = job.run(out, count=1, report__tracker=f"{run.parent}/track.py:broken", train__steps=2)
    assert outcome.succeeded().output.count("no dashboard") == 1


def test_profiling_gives_each_ranks_trace_and_the_order_in_which_the_pipeline_ran(run):
    for rank in (0, 1):
        trace = json.loads(gzip.decompress((run / f"profile/step-10-rank-{rank}.trace.json.gz").read_bytes()))
        names = [event["name"] for event in trace["traceEvents"] if event.get("ph") == "X"]
        assert sum(name.startswith("ProfilerStep") for name in names) == 2 and "aten::addmm" in names
    first, second = json.loads((run / "profile/lanes.json").read_text())["ranks"]
    assert ["".join(span[0][0] for span in lane) for lane in (first, second)] == ["ffbfbb", "fbfbfb"]
    assert first[0][2] <= second[0][1] and second[1][2] <= first[2][1]
    assert all(a[2] <= b[1] for a, b in itertools.pairwise(first))
    assert "rank 1" in Page(run / "report.html").images["What each rank did, by time"]


def test_a_job_too_short_for_the_profiler_says_so(llama, tmp_path, out):
    data = tiny.save_rows(tmp_path / "rows.jsonl", tiny.rows(4))
    outcome = infer(2, llama, data, out, profile__active=1).succeeded()
    assert outcome.output.count("nothing was profiled") == 1 and not (out / "profile").exists()


def test_results_are_sampled_and_users_text_stays_text_also_side_by_side(llama, run, tmp_path):
    data, out = tiny.save_rows(tmp_path / "rows.jsonl", [{"text": NASTY, "<b>": 1}] * 12), tmp_path / "<i>&"
    keys = {"profile__active": 1, "profile__wait": 0, "profile__warmup": 0}
    assert "nothing was" not in infer(2, llama, data, out, report__html=True, **keys).succeeded().output
    page = Page(out / "report.html")
    assert page.texts.count(f"text: {NASTY}\n<b>: 1") == 10 and page.after("Results")[0].startswith("12 rows")
    assert "The pipeline in round 1" in page.texts
    with (out / "results.jsonl").open("a") as file:
        file.write('{"row": 12, "inp')
    stagerun(
        [
            "report",
            str(out),
            str(run),
            str(shell.ROOT / "tests/stored/run-1/run"),
            f"--out={tmp_path}/all.html",
        ]
    )
    together = Page(tmp_path / "all.html")
    assert together.after("State", 2) == ["finished", "finished"] and "train.steps" in together.texts
    assert not {"script", "b", "i"} & (page.tags | together.tags)
    with pytest.raises(SystemExit, match="is no run folder"):
        stagerun(["report", str(llama)])


@pytest.mark.slow
def test_chats_and_replies_are_readable_text(small_chat_model, tmp_path, out):
    chat = [
        {"role": "user", "content": [{"type": "text", "text": NASTY}]},
        {"role": "assistant", "content": "<b>"},
    ]
    data = tiny.save_rows(tmp_path / "rows.jsonl", [{"messages": chat}])
    infer(1, small_chat_model, data, tmp_path / "scores", report__html=True).succeeded()
    assert f"messages: \n  user: {NASTY}\n  assistant: <b>" in Page(tmp_path / "scores/report.html").texts
    keys = {
        "data__eval_path": data,
        "train__eval_samples": 1,
        "train__eval_first": True,
        "infer__max_new_tokens": 2,
    }
    train(1, small_chat_model, data, out, report__html=True, **keys).succeeded()
    page = Page(out / "report.html")
    assert NASTY in page.after("Prompt")[0] and page.after("Expected") == ["<b>"]
    assert {"Step 0", "Step 1"} < set(page.texts) and not {"script", "b"} & page.tags


def _stop_before_finishing():
    from stagerun.infer import loop

    loop._finish = lambda *_: faults.send()() or time.sleep(60)


def test_inference_that_was_stopped_with_all_its_results_is_then_reported_as_finished(llama, data, out):
    infer(1, llama, data, out, before=_stop_before_finishing, report__html=True).stopped()
    assert Page(out / "report.html").after("State") == ["stopped"]
    infer(1, llama, data, out, report__html=True).succeeded()
    assert Page(out / "report.html").after("State") == ["finished"]


def test_tensorboard_reads_every_step_from_files_of_bounded_size(tmp_path, monkeypatch):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    from stagerun.telemetry import trackers

    monkeypatch.setattr(trackers, "_EVENTS_IN_A_FILE", 4)
    tracker = trackers.TensorBoard(tmp_path, 0)
    for step in range(1, 10):
        tracker({"step": step, "loss": 1.0})
    tracker.close()
    assert len(list(tmp_path.iterdir())) == 3
    assert [it.step for it in EventAccumulator(str(tmp_path)).Reload().Scalars("loss")] == list(range(1, 10))
