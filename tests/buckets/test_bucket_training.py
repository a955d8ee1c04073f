"""Training into a bucket gives what training into a local folder does."""

import contextlib
import itertools
import json
import os
import re
import signal
import tempfile
import threading
from functools import partial
from pathlib import Path

import pytest
import ranks
import runs
import s3
import shell
import tiny
import torch
import transformers
from faults import KILL, WRITE, at_step, held_at, on_call, send
from reference import weights
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from stagerun import activations
from stagerun.cli.main import main as stagerun

UPLOAD = "stagerun.storage.bucket.transaction.upload"
SAVED = "stagerun.store.checkpoints.saver.Saver._remove_old"


def own_cache(folder):
    """Each rank is then as a node of its own."""
    os.environ["XDG_CACHE_HOME"] = f"{folder}/{os.environ['RANK']}"


def steps_in(url):
    return sorted({name.partition("/")[0] for name in s3.names(f"{url}/checkpoints")})


def assert_same_files(ours, theirs):
    assert {it.name: it.read_bytes() for it in ours.iterdir()} == {
        it.name: it.read_bytes() for it in theirs.iterdir()
    }


def test_a_run_with_its_model_and_data_in_a_bucket_and_the_commands_on_it(job, url, out, tmp_path, capsys):
    inputs = {
        "model__name": job.model,
        "data__path": job.data,
        "data__eval_path": job.keys["data__eval_path"],
    }
    inputs = {key: s3.upload(path, f"{url}/in/{path.name}") for key, path in inputs.items()}
    run = f"{url}/all/run"
    job.run(run, partial(own_cache, tmp_path), report__html=True, **inputs).succeeded()
    job.assert_identical(s3.download(run, out))
    assert_same_files(out / "model", job.unbroken / "model")
    assert not any(b"writer-" in data for data in s3.contents(run).values())
    steps = [line["step"] for line in ranks.metrics(out)]
    assert [it.step for it in EventAccumulator(str(out / "tensorboard")).Reload().Scalars("loss")] == steps
    assert b"finished" in (out / "report.html").read_bytes()
    assert "already finished" in job.run(run, **inputs).succeeded().output

    for words in (
        ["status", run],
        ["runs", url],
        ["report", f"{url}/all"],
        ["export", run, f"{url}/exported"],
    ):
        stagerun(words)
    stagerun(["data", "--model", inputs["model__name"], "--data", inputs["data__path"]])
    stagerun(["plan", "--model", inputs["model__name"]])
    stagerun(["cache"])
    said = capsys.readouterr().out
    assert re.search(rf"State: +finished\n(?s:.*)Checkpoints: +step-\d+, step-{steps[-1]}\n", said)
    assert (
        re.search(rf"{run} +finished +{steps[-1]}/", said) and f"(a copy of {inputs['model__name']})" in said
    )
    assert b"<html" in s3.read(f"{url}/all/report.html")
    exported = weights(s3.download(f"{url}/exported", tmp_path / "exported"))
    torch.testing.assert_close(exported, weights(out / "model"), rtol=0, atol=0)


def test_kills_in_every_part_of_a_save_and_the_export_behind_a_proxy_that_fails(job, url, out, proxy):
    proxy.rate = 0.05
    for fault in (
        on_call(UPLOAD, KILL, rank=1, mentioning="step-3"),
        on_call(UPLOAD, KILL, rank=0, mentioning="step-6/state.json", after=True),
        on_call(SAVED, KILL),
        on_call("stagerun.storage.bucket.transaction.BucketTransaction._publish", KILL),
    ):
        job.run(url, fault).killed()
        assert "model/config.json" not in s3.names(url)
    job.run(url).succeeded()
    job.assert_identical(s3.download(url, out))
    assert len(steps_in(url)) == 2 and not s3.uploads(url) and len(proxy.faults) > 5
    for folder in (out / "checkpoints").iterdir():
        listed = json.loads((folder / "manifest.json").read_text())["files"]
        assert {it.name for it in folder.iterdir()} == {*listed, "manifest.json"}


def test_after_each_request_of_a_later_export_the_model_opens_as_the_old_or_the_new(
    job, url, proxy, tmp_path
):
    """A kill leaves the bucket as it is between two requests. Plain transformers opens each such state."""
    states, one_at_a_time = [], threading.Lock()

    def note(request):
        if request.command not in ("GET", "HEAD") and ("/model/" in request.key or request.query == "delete"):
            with one_at_a_time, contextlib.suppress(s3.client().exceptions.NoSuchKey):
                states.append(s3.contents(f"{url}/model"))

    def opened(state):
        folder = Path(tempfile.mkdtemp(dir=tmp_path))
        for name, data in state.items():
            (folder / name).write_bytes(data)
        return transformers.AutoModelForCausalLM.from_pretrained(folder).state_dict()

    def is_same(ours, theirs):
        return all(torch.equal(ours[name], theirs[name]) for name in theirs)

    job.run(url, count=1, train__steps=1).succeeded()
    proxy.before = note
    # From one file to two shards, to two others, and back to one.
    for steps, count in ((2, 2), (3, 2), (4, 1)):
        old = opened(s3.contents(f"{url}/model"))
        states.clear()
        job.run(url, count=count, train__steps=steps).succeeded()
        new = opened(final := s3.contents(f"{url}/model"))
        seen = [opened(state) for state, _ in itertools.groupby(states)]
        assert len(seen) > 2 and not is_same(old, new) and is_same(seen[0], old)
        assert all(is_same(it, old) or is_same(it, new) for it in seen)
        assert sum(name.endswith(".safetensors") for name in final) == count


def test_a_stopped_run_resumes_from_a_copy_on_either_kind_of_storage(job, url, out, tmp_path):
    job.run(url, at_step(4, send())).stopped()
    assert "Resuming after step 4" in job.run(s3.download(url, out), at_step(7, send())).stopped().output
    again = s3.upload(out, s3.new_url())
    assert "Resuming after step 7" in job.run(again).succeeded().output
    job.assert_identical(s3.download(again, tmp_path / "again"))


def test_a_resume_on_other_layouts_reads_each_tensor_once_in_few_requests(job, url, out, proxy):
    job.run(url, at_step(4, send())).stopped()
    size = sum(
        len(data) for name, data in s3.contents(f"{url}/checkpoints/step-4").items() if "distcp" in name
    )
    proxy.requests.clear()
    job.run(url, at_step(5, send())).stopped()
    reads = [it.received for it in proxy.requests if it.method == "GET" and it.key.endswith("distcp")]
    # The tied table is on both ranks.
    assert size <= sum(reads) < 1.3 * size and len(reads) <= 12
    job.run(url, at_step(7, send()), parallel__pp=1, parallel__shard=True).stopped()
    job.run(url, count=1).succeeded()
    job.assert_equal_to_rounding(s3.download(url, out))


@pytest.mark.parametrize("harm", ["flipped", "missing"])
def test_a_damaged_checkpoint_is_set_aside(job, url, out, harm):
    job.run(url, at_step(4, send())).stopped()
    shard = f"{url}/checkpoints/step-4/" + next(
        it for it in s3.names(f"{url}/checkpoints/step-4") if "__1" in it
    )
    data = bytearray(s3.read(shard))
    data[len(data) // 2] ^= 1
    s3.write(shard, bytes(data)) if harm == "flipped" else s3.remove(shard)
    output = job.run(url).succeeded().output
    assert "is now damaged-step-4" in output and "Resuming after step 3" in output
    assert "damaged-step-4" in steps_in(url)
    job.assert_identical(s3.download(url, out))


def test_steps_go_on_through_an_outage_that_outlasts_the_lease(job, url, out, proxy, tmp_path):
    began, released, went_on = (tmp_path / name for name in ("began", "released", "went on"))

    def outage():
        shell.until(began.exists)
        proxy.down = True
        released.touch()
        try:
            shell.until(lambda: went_on.exists() and proxy.faults["dropped request"] > 25, 60)
        finally:
            proxy.down = False

    threading.Thread(target=outage).start()
    faults = (_short_lease, held_at(2, released), at_step(2, began.touch), at_step(6, went_on.touch))
    output = job.run(url, *faults).succeeded().output
    assert proxy.faults["dropped request"] > 25 and "Resuming" not in output
    job.assert_identical(s3.download(url, out))


def _short_lease():
    from stagerun.storage.bucket import lease

    lease._LEASE_SECONDS, lease._RENEWAL_SECONDS = 1, 0.2


def _pause(note):
    note.write_text(str(os.getpid()))
    os.kill(os.getpid(), signal.SIGSTOP)


@pytest.mark.parametrize(
    "where",
    [partial(on_call, WRITE, mentioning="step-3")]
    + [
        partial(on_call, "stagerun.storage.bucket.client.Bucket.put_if", mentioning=name)
        for name in ("manifest", "model/")
    ],
)
def test_a_paused_job_that_wakes_up_leaves_its_successors_files_alone(job, url, tmp_path, where):
    run, note, outcomes = partial(job.run, url, _short_lease, count=1, train__steps=4), tmp_path / "pid", []
    first = threading.Thread(target=lambda: outcomes.append(run(where(partial(_pause, note)))))
    first.start()
    pid = int(shell.until(lambda: note.exists() and note.read_text(), 40))
    try:
        run().succeeded()
        finished = s3.contents(url)
    finally:
        os.kill(pid, signal.SIGCONT)
        first.join()
    assert s3.contents(url) == finished
    outcomes[0].refused("lost its lock")


def test_each_rank_downloads_only_its_own_weight_files(llama, data, url, tmp_path):
    before, model = partial(own_cache, tmp_path), s3.upload(llama, f"{url}/llama")
    keys = {"train__steps": 1, "data__micro_tokens": 96, "model__lora__rank": 2, "parallel__schedule": "1f1b"}
    output = ranks.train(2, model, data, f"{url}/run", before=before, **keys).succeeded().output
    first, second = ({it.name for it in (tmp_path / rank).rglob("model-*.safetensors")} for rank in "01")
    files = json.loads((llama / "model.safetensors.index.json").read_text())["weight_map"]
    cut = int(re.search(r"rank 1: layers (\d)", output)[1])
    for own, needs in (
        (first, rf"embed|layers\.[0-{cut - 1}]"),
        (second, rf"embed|model.norm|layers\.[{cut}-9]"),
    ):
        assert own == {file for name, file in files.items() if re.search(needs, name)} != set(files.values())
    s3.write(f"{model}/{min(first)}", b"other weights")
    ranks.train(2, model, data, f"{url}/run", **keys | {"train__steps": 2}).refused("have changed since")


def test_an_adapter_its_merge_the_best_step_replies_and_a_capture(job, url, out, tmp_path):
    keys = {"model__lora__rank": 2, "model__lora__merge": True, "train__steps": 4, "train__best": "eval_loss"}
    keys |= {"capture__modules": "transformer.ln_f", "profile__active": 1, "train__lr": 0.3}
    job.run(out, **keys).succeeded()
    job.run(url, at_step(3, KILL), **keys).killed()
    job.run(url, partial(own_cache, tmp_path), **keys).succeeded()
    copy = s3.download(url, tmp_path / "copy")
    assert_same_files(copy / "merged", out / "merged")
    assert (copy / "model/adapter_model.safetensors").read_bytes() == (
        out / "model/adapter_model.safetensors"
    ).read_bytes()
    assert not list(copy.glob("*.partial"))
    torch.testing.assert_close(*(list(activations.load(run)["transformer.ln_f"]) for run in (url, out)))
    stagerun(["export", "--merge", f"{url}/model", str(tmp_path / "merged")])
    torch.testing.assert_close(weights(tmp_path / "merged"), weights(out / "merged"))


def test_an_export_says_so_if_its_checkpoint_is_removed_meanwhile(job, url, out, proxy):
    def remove(request):
        if (
            request.key.endswith("distcp")
            and "Range" in request.headers
            and "If-Match" not in request.headers
        ):
            for name in s3.names(checkpoint):
                s3.remove(f"{checkpoint}/{name}")

    checkpoint = s3.upload(job.unbroken / "checkpoints/step-3", f"{url}/checkpoints/step-3")
    proxy.before = remove
    with pytest.raises(SystemExit, match="was removed during the export"):
        stagerun(["export", checkpoint, str(out)])
    assert not out.exists()


def test_a_run_starts_from_a_checkpoint_in_a_bucket_and_outlives_it(job, url, out, tmp_path):
    job.run(f"{url}/first", at_step(3, send())).stopped()
    start, keys = f"{url}/first/checkpoints/step-3", {"train__steps": 3}
    job.run(out, model__name=job.unbroken / "checkpoints/step-3", **keys).succeeded()
    job.run(f"{url}/second", at_step(2, send()), model__name=start, **keys).stopped()
    for name in s3.names(start):
        s3.remove(f"{start}/{name}")
    job.run(f"{url}/second", model__name=start, **keys).succeeded()
    assert runs.figures(s3.download(f"{url}/second", tmp_path / "second")) == runs.figures(out)


@pytest.mark.parametrize("task", ["dpo", "grpo"])
def test_preferences_and_reinforcement_resume(llama, url, out, tmp_path, task):
    rows = [{"prompt": f"Say {n}", "chosen": f"{n}", "rejected": "no"} for n in range(12)]
    keys = {"train__task": task, "train__steps": 3, "checkpoint__every": 1, "data__micro_tokens": 32}
    if task == "grpo":
        rows = [{"prompt": row["prompt"]} for row in rows]
        keys |= {"rl__rewards": "regex", "rl__regex": "1", "infer__max_new_tokens": 4, "rl__prompts": 2}
    train = partial(ranks.train, 2, llama, tiny.save_rows(tmp_path / "rows.jsonl", rows), **keys)
    train(out).succeeded()
    train(url, before=at_step(3, KILL)).killed()
    train(url).succeeded()
    copy = s3.download(url, tmp_path / "copy")
    assert_same_files(copy / "model", out / "model")
    kept = "reference-logprobs.bin" if task == "dpo" else "rollouts/step-3.jsonl"
    assert (copy / kept).read_bytes() == (out / kept).read_bytes()


def test_a_later_export_of_a_users_own_model_has_the_same_names_and_no_earlier_file(url):
    example = shell.ROOT / "apps/spirals.py"
    keys = {
        "code__model": f"{example}:Stage",
        "code__data": f"{example}:rows",
        "code__task": f"{example}:Classify",
    }
    for count, steps in ((3, 1), (2, 2)):
        words = ranks.overrides(
            keys | {"out": url, "device": "cpu", "train__steps": steps, "report__html": False}
        )
        ranks.on_ranks(count, ranks.app, "train", words, None).succeeded()
        assert sorted(s3.names(f"{url}/model")) == [f"rank-{stage}.safetensors" for stage in range(count)]
