"""The same command carries on where the run stopped, on any layout."""

import itertools
import json
import shutil
import signal
import zlib
from functools import partial

import pytest
import shell
import tiny
import torch
import torch.distributed.checkpoint as dcp
from faults import KILL, WRITE, at_step, on_call, send, sleep
from ranks import infer, metrics, train
from reference import weights
from runs import checkpoints, figures
from safetensors.torch import load_file, save_file

from stagerun.cli.main import main as stagerun
from stagerun.common.errors import JobError
from stagerun.store.checkpoints.format import Checkpoint

STEPS = 12


def stop_at(step):
    return at_step(step, send(), rank=0)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_run_killed_and_stopped_in_every_epoch_ends_bit_for_bit_as_an_unbroken_one(job, out):
    assert len(metrics(job.unbroken)) == STEPS
    assert -9 in job.run(out, at_step(2, KILL, rank=1)).statuses
    job.run(out, stop_at(1)).stopped()
    assert -9 in job.run(out, at_step(5, KILL, rank=0)).statuses
    job.run(out, stop_at(7)).stopped()
    assert Checkpoint(out / "checkpoints/step-7").state().position["epoch"] == 1
    job.run(out, stop_at(8)).stopped()
    assert -9 in job.run(out, at_step(11, KILL)).statuses
    with (out / "metrics.jsonl").open("a") as file:
        file.write('{"step": 11, "lo')
    job.run(out).succeeded()
    job.assert_identical(out)
    assert checkpoints(out) == ["step-12", "step-9"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "keys",
    [
        {"model__precision": "bf16"},
        {"train__optimizer": "sgd", "model__init": "random"},
        {"model__precision": "bf16", "parallel__pp": 1, "parallel__shard": True},
    ],
)
def test_ten_steps_equal_five_plus_five(job, tmp_path, out, keys):
    job.run(tmp_path / "ten", train__steps=10, **keys).succeeded()
    job.run(out, stop_at(5), train__steps=10, **keys).stopped()
    job.run(out, train__steps=10, **keys).succeeded()
    assert figures(out) == figures(tmp_path / "ten")
    torch.testing.assert_close(weights(out / "model"), weights(tmp_path / "ten/model"), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ({"count": 2}, {"count": 1}),
        pytest.param({"count": 2}, {"count": 3, "parallel__schedule": "gpipe"}, marks=pytest.mark.slow),
        pytest.param(
            {"count": 4, "parallel__pp": 2}, {"count": 4, "parallel__pp": 1}, marks=pytest.mark.slow
        ),
        ({"count": 4, "parallel__pp": 2, "parallel__shard": True}, {"count": 2}),
        ({"count": 2, "parallel__recompute": True}, {"count": 3, "parallel__pp": 1, "parallel__shard": True}),
    ],
)
def test_a_checkpoint_resumes_on_another_layout(job, out, first, second):
    job.run(out, stop_at(5), **first).stopped()
    assert "Resuming after step 5" in job.run(out, **second).succeeded().output
    job.assert_equal_to_rounding(out)


def _prefer_another_cut():
    from stagerun.planner import search

    search.improve = lambda *_: [range(1), range(1, 3)]


def test_a_resume_on_the_same_layout_reuses_the_cut(job, out):
    assert "embedding + layer 0," in job.run(out, _prefer_another_cut, stop_at(1)).stopped().output
    assert "embedding + layer 0," in job.run(out, stop_at(2)).stopped().output
    assert "embedding + layer 0," not in job.run(out / "../fresh", stop_at(1)).stopped().output


@pytest.mark.slow
@pytest.mark.parametrize(
    "fault",
    [
        on_call(WRITE, KILL, rank=1, mentioning="step-9"),
        on_call(WRITE, KILL, rank=0, mentioning="step-9", after=True),
        on_call("stagerun.storage.atomic.publish", KILL, mentioning="step-9"),
        on_call("stagerun.storage.atomic.set_aside", KILL, mentioning="step-3"),
        on_call("shutil.rmtree", KILL, mentioning="step-3.old", after=True),
        on_call("stagerun.models.weights.export.exporter.Exporter.write_shards", KILL, rank=1, after=True),
        on_call("stagerun.models.weights.export.exporter.Exporter.finish", KILL, after=True),
        on_call("stagerun.runtime.backends.exporting.export_model", KILL, after=True),
    ],
    ids=["write", "written", "publish", "prune", "pruning", "shards", "export", "exported"],
)
def test_a_kill_at_any_phase_of_a_save_or_the_export_loses_nothing(job, out, fault):
    assert -9 in job.run(out, fault).statuses
    if (out / "model").exists():
        job.assert_identical(out)
    assert "damaged" not in job.run(out).succeeded().output
    job.assert_identical(out)
    assert not list(out.rglob("*.partial"))


def _until_step_five_is_logged(out):
    shell.until(lambda: (out / "metrics.jsonl").read_text().count("\n") >= 5)


def test_a_slow_background_save_holds_the_step_that_it_names(job, out):
    slow = on_call(WRITE, partial(_until_step_five_is_logged, out), mentioning="step-3")
    job.run(out, slow, checkpoint__keep=99).succeeded()
    saved = []
    for run in (out, job.unbroken):
        checkpoint = Checkpoint(run / "checkpoints/step-3")
        tensors = {name: torch.empty_like(t, device="cpu") for name, t in checkpoint.meta_tensors("").items()}
        checkpoint.fill("", tensors)
        saved.append((tensors, checkpoint.state().position))
    torch.testing.assert_close(saved[0][0], saved[1][0], rtol=0, atol=0)
    assert saved[0][1] == saved[1][1] and "optimizer/transformer.wte.weight/exp_avg" in saved[0][0]


def test_with_no_step_count_checkpoints_come_by_the_clock(job, out):
    job.run(
        out,
        at_step(4, sleep(1.5)),
        at_step(8, KILL),
        checkpoint__every=0,
        checkpoint__minutes=0.02,
        checkpoint__background=False,
    ).killed()
    assert Checkpoint.all_in(out / "checkpoints")[-1].state().step >= 4


def _change_version(path, version):
    path.write_text(json.dumps(json.loads(path.read_text()) | {"version": version}))


@pytest.fixture
def stored_step(tmp_path):
    return shutil.copytree(shell.ROOT / "tests/stored/run-1/run/checkpoints/step-5", tmp_path / "step-5")


def test_any_flipped_bit_in_a_manifests_version_is_damage_and_none_elsewhere_is_an_error(stored_step):
    manifest = stored_step / "manifest.json"
    whole = manifest.read_bytes()
    for place, bit in itertools.product(range(len(whole)), range(8)):
        manifest.write_bytes(whole[:place] + bytes([whole[place] ^ 1 << bit]) + whole[place + 1 :])
        damage = Checkpoint(stored_step).damage()
        assert damage or place > whole.index(b"files"), manifest.read_bytes()


@pytest.mark.parametrize("version", [2, 3, 5])
def test_a_checkpoint_that_a_later_release_wrote_is_no_damage(stored_step, version):
    _change_version(stored_step / "state.json", version)
    state, manifest = (stored_step / "state.json").read_bytes(), stored_step / "manifest.json"
    files = json.loads(manifest.read_text())["files"] | {"state.json": [len(state), zlib.crc32(state)]}
    manifest.write_text(json.dumps({"version": version, "files": files}))
    with pytest.raises(JobError, match=f"version {version}. Upgrade stagerun"):
        Checkpoint(stored_step).damage()


def _flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


@pytest.mark.slow
@pytest.mark.parametrize(
    "damage",
    [
        lambda step: _flip_a_bit(step / "__1_0.distcp"),
        lambda step: _flip_a_bit(step / "state.json"),
        lambda step: (step / ".metadata").unlink(),
        lambda step: (step / "manifest.json").write_text(""),
        lambda step: _change_version(step / "manifest.json", 3),
    ],
)
def test_a_damaged_checkpoint_is_set_aside_for_the_one_before(job, out, damage):
    job.run(out, stop_at(5)).stopped()
    damage(out / "checkpoints/step-5")
    output = job.run(out).succeeded().output
    assert "step-5 is damaged" in output and "Resuming after step 3" in output
    assert "damaged-step-5" in checkpoints(out)
    job.assert_identical(out)


def test_a_finished_run_does_nothing_until_its_steps_are_raised(job, tmp_path, out):
    keys = {"train__lr_schedule": "constant"}
    job.run(out, train__steps=4, **keys).succeeded()
    before = contents(out)
    assert "already finished" in job.run(out, count=3, train__steps=4, **keys).succeeded().output
    assert (
        "0.5, which changes nothing" in job.run(out, train__steps=4, train__lr=0.5, **keys).succeeded().output
    )
    assert contents(out) == before
    job.run(out, train__steps=6, **keys).succeeded()
    job.run(tmp_path / "six", train__steps=6, **keys).succeeded()
    assert figures(out) == figures(tmp_path / "six")
    torch.testing.assert_close(weights(out / "model"), weights(tmp_path / "six/model"), rtol=0, atol=0)
    job.run(out, train__steps=8, train__lr_schedule="linear").succeeded()
    assert [line["lr"] for line in metrics(out)[6:]] == pytest.approx([1e-2 * 2 / 6, 1e-2 / 6])
    shutil.rmtree(out / "checkpoints")
    assert "already finished" in job.run(out, train__steps=8).succeeded().output
    job.run(out, train__steps=9).refused("no whole checkpoint")


@pytest.mark.slow
def test_the_batch_keys_may_change_and_each_label_is_still_trained_once(job, out):
    keys = {"train__epochs": 1, "data__overlong": "split"}
    job.run(out, stop_at(1), **keys).stopped()
    output = (
        job.run(out, partial(_log_labels, out.parent / "labels"), count=1, **keys, data__micro_tokens=12)
        .succeeded()
        .output
    )
    assert "data.micro_tokens was 48 and is now 12, so the packs will differ" in output
    job.run(
        out.parent / "first", partial(_log_labels, out.parent / "labels"), count=1, **keys, train__steps=1
    ).succeeded()
    trained = sum(map(int, (out.parent / "labels").read_text().split()))
    assert trained == sum(len(row["completion"]) + 1 for row in tiny.rows(28))


def _log_labels(path):
    from stagerun.train.step import TrainStep

    step = TrainStep.step

    def logged(self, batch, *args):
        with path.open("a") as file:
            print(batch.label_count, file=file)
        return step(self, batch, *args)

    TrainStep.step = logged


@pytest.mark.slow
def test_another_run_is_refused_and_a_moved_one_is_not(job, tmp_path, out):
    job.run(out, stop_at(5)).stopped()
    before = contents(out)
    job.run(out, train__steps=4).refused("past the end")
    job.run(out, train__seed=1).refused("train.seed was 0 and is now 1")
    job.run(out, data__prompt="Q: {prompt}").refused("data's content differs (data.prompt was None")
    edited = tiny.save_rows(tmp_path / "edited.jsonl", [*tiny.rows(27), {"prompt": "a", "completion": "b"}])
    job.run(out, data__path=edited).refused("data's content differs")
    infer(2, job.model, job.data, out).refused("made by pipeline_train")
    other = shutil.copytree(job.model, tmp_path / "other")
    tensors = load_file(other / "model.safetensors")
    save_file({name: 2 * tensor for name, tensor in tensors.items()}, other / "model.safetensors")
    job.run(out, model__name=other).refused("the model differs")
    assert contents(out) == before

    moved = out.rename(tmp_path / "moved")
    (tmp_path / "crlf.jsonl").write_bytes(job.data.read_bytes().replace(b"\n", b"\r\n"))
    model = shutil.copytree(job.model, tmp_path / "same")
    job.run(moved, model__name=model, data__path=tmp_path / "crlf.jsonl").succeeded()
    job.assert_identical(moved)


def test_a_run_that_failed_before_its_first_step_leaves_the_folder_free(job, out):
    job.run(out, at_step(1, KILL), train__seed=9).killed()
    job.run(out).succeeded()
    job.assert_identical(out)


def test_finished_inference_does_nothing_and_a_stopped_one_runs_again(llama, data, tmp_path, out):
    stop = on_call("stagerun.parallel.pipeline.runner.Pipeline.infer", _stop_and_wait, rank=1)
    infer(2, llama, data, out, before=stop).stopped()
    infer(2, llama, data, out).succeeded()
    assert "already finished" in infer(1, llama, data, out).succeeded().output
    infer(2, llama, tiny.save_rows(tmp_path / "other.jsonl", tiny.rows(3)), out).refused("content differs")
    infer(1, llama, data, out, data__overlong="drop").refused("data.overlong was 'auto'")
    noted = tiny.save_rows(tmp_path / "noted.jsonl", [row | {"note": 1} for row in tiny.rows(13)])
    infer(1, llama, noted, out).refused("content differs")


def _stop_and_wait():
    send(signal.SIGTERM)()
    sleep(60)()


@pytest.mark.parametrize("file", ["run.json", "checkpoints/step-1/manifest.json"])
def test_a_later_format_is_refused_and_left_alone(job, out, file):
    job.run(out, stop_at(1)).stopped()
    (out / file).write_text(json.dumps({"version": 99}))
    job.run(out).refused("Upgrade stagerun")
    assert checkpoints(out) == ["step-1"]


@pytest.mark.slow
def test_any_checkpoint_exports_as_the_run_would_have(job, tmp_path, out):
    job.run(out, train__steps=6, train__lr_schedule="constant", checkpoint__keep=9).succeeded()
    job.run(tmp_path / "three", train__steps=3, train__lr_schedule="constant").succeeded()
    shell.run("stagerun", "export", out / "checkpoints/step-3", tmp_path / "early")
    stagerun(["export", str(out), str(tmp_path / "newest")])
    torch.testing.assert_close(weights(tmp_path / "early"), weights(tmp_path / "three/model"), rtol=0, atol=0)
    torch.testing.assert_close(weights(tmp_path / "newest"), weights(out / "model"), rtol=0, atol=0)
    assert (tmp_path / "early/tokenizer.json").exists()


@pytest.mark.parametrize("family", ["qwen3_moe", "opt"])
def test_an_exported_checkpoint_has_the_sources_own_names(tmp_path, data, out, family):
    model = tiny.save_model(tmp_path / "model", family, dtype=torch.bfloat16)
    train(2, model, data, out, train__lr=0).succeeded()
    stagerun(["export", str(out), str(tmp_path / "new"), "--dtype", "source"])
    exported, source = (load_file(folder / "model.safetensors") for folder in (tmp_path / "new", model))
    torch.testing.assert_close(exported, source, rtol=0, atol=0)


def test_export_refuses_what_it_cannot_do(job, llama, tmp_path):
    for words, message in [
        ([tmp_path, tmp_path / "a"], "no whole checkpoint"),
        ([job.unbroken, job.folder], "already exists"),
        ([job.unbroken, tmp_path / "a", "--model", llama], "does not hold the tensors"),
    ]:
        with pytest.raises(SystemExit, match=message):
            stagerun(["export", *map(str, words)])
    assert not list(tmp_path.iterdir())


def test_torchs_own_loader_reads_a_checkpoint(job):
    step = job.unbroken / f"checkpoints/step-{STEPS}"
    expected = {f"weights/{name}": it for name, it in weights(job.unbroken / "model").items()}
    loaded = {name: torch.empty_like(it) for name, it in expected.items() if "lm_head" not in name}
    dcp.load(loaded, checkpoint_id=step, no_dist=True)
    torch.testing.assert_close(loaded, {name: expected[name] for name in loaded}, rtol=0, atol=0)
