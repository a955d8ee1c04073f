"""Jobs on unlike ranks: whatever layout is chosen gives the reference's gradients, and a resume keeps it."""

import functools
import os
import re
import time

import faults
import pytest
import runs
import shell
import torch.distributed as dist
from bounds import memory_gb
from ranks import infer, overrides, read_lines, train
from reference import Reference
from steps import ONE_STEP, assert_reference_scores, assert_reference_step

from stagerun.planner import survey
from stagerun.runtime.backends import planning


def speeds(tflops):
    """Beside a tiny model's passes, any measured link would be slow."""
    return {"parallel__tflops": tflops, "parallel__link_mbit": 1e12}


slow = functools.partial(pytest.param, marks=pytest.mark.slow)
SHARDED = {"parallel__pp": 2, "parallel__shard": True}
# The ranks, the keys, and what the job must say.
HARDWARE = {
    "a slow rank": (
        2,
        speeds("1,0.3") | {"parallel__schedule": "1f1b"},
        r"rank 0: .*layers 0-[45],",
    ),
    "a slow link": (2, {"parallel__tflops": 1e-3, "parallel__link_mbit": 20}, "Schedule: (eager_1f1b|gpipe)"),
    "little memory": (2, {"parallel__memory_gb": memory_gb(1400)}, r"\(recomputes [123] layer"),
    "2:1:1": (3, {"parallel__memory_gb": memory_gb(700, 1400, 700)}, "recomputation is on"),
    "unlike replicas": (4, {"parallel__pp": 2} | speeds("1,3,3,1"), "ranks 1, 2: "),
    "unlike shards": (4, SHARDED | speeds("1,3,3,1"), "ranks 1, 2: "),
}


def layers_by_rank(output):
    return re.findall(r"^  ranks? [\d, ]+: (?:embedding|layer).*", output, re.MULTILINE)


@pytest.mark.parametrize("name", [it if "a slow" in it or "2:" in it else slow(it) for it in HARDWARE])
def test_the_chosen_layout_gives_the_reference_step(llama, rows, data, out, name):
    count, keys, expected = HARDWARE[name]
    keys = ONE_STEP | keys | {"data__eval_path": data, "train__lr": 10}
    output = train(count, llama, data, out, **keys).succeeded().output
    assert re.search(expected, output), output
    assert_reference_step(llama, rows, out, lr=10)


def _in_order(*order):
    from stagerun.planner.search import Planner

    Planner._best_order = lambda *_: order


@pytest.mark.slow
@pytest.mark.parametrize("schedule", ["1f1b", "eager_1f1b", "interleaved_1f1b", "zero_bubble_v"])
def test_rank_0_may_stand_anywhere_in_a_pipeline(llama, rows, data, out, schedule):
    keys = ONE_STEP | {"parallel__schedule": schedule}
    output = (
        train(3, llama, data, out, before=functools.partial(_in_order, 2, 0, 1), **keys).succeeded().output
    )
    assert "rank 2: embedding" in output
    assert_reference_step(llama, rows, out)


@pytest.mark.slow
def test_inference_takes_its_ranks_in_another_order(llama, rows, data, tmp_path, out):
    infer(3, llama, data, out, before=functools.partial(_in_order, 2, 0, 1)).succeeded()
    assert_reference_scores(llama, rows, out)
    keys = {"infer__task": "generate", "infer__max_new_tokens": 4}
    infer(3, llama, data, tmp_path / "text", before=functools.partial(_in_order, 0, 2, 1), **keys).succeeded()
    reference = Reference(llama)
    expected = [reference.generate(reference.tokenizer(row["prompt"]).input_ids, 4)[0] for row in rows]
    assert [line["generated"] for line in read_lines(tmp_path / "text/results.jsonl")] == expected


@pytest.mark.slow
def test_a_budget_that_the_data_cannot_fill_gets_no_job_refused(llama, rows, data, out):
    keys = {"data__micro_tokens": 100_000, "parallel__memory_gb": memory_gb(20_000)}
    assert "recomputes" not in train(2, llama, data, out, **ONE_STEP | keys).succeeded().output
    assert_reference_step(llama, rows, out)


@pytest.mark.slow
def test_generation_takes_fewer_rows_where_the_cache_has_little_room(llama, rows, data, out):
    keys = {"infer__task": "generate", "infer__max_new_tokens": 20, "parallel__memory_gb": memory_gb(650)}
    assert "all that the memory allows" in infer(2, llama, data, out, **keys).succeeded().output
    reference = Reference(llama)
    expected = [reference.generate(reference.tokenizer(row["prompt"]).input_ids, 20)[0] for row in rows]
    assert [line["generated"] for line in read_lines(out / "results.jsonl")] == expected


def _no_loading():
    faults.on_call("stagerun.runtime.backends.parallelize.Parallelizer.parallelize", faults.KILL)()


def test_a_job_that_cannot_fit_is_refused_before_loading_with_a_change_that_does(llama, rows, data, out):
    keys = ONE_STEP | {"parallel__memory_gb": memory_gb(700), "parallel__recompute": False}
    train(3, llama, data, out, before=_no_loading, **keys).refused("does not fit", "rank 2 needs")
    keys["parallel__memory_gb"] = memory_gb(700, 1400, 700)
    train(3, llama, data, out, before=_no_loading, **keys).refused(
        "these ranks: remove parallel.recompute=false"
    )


def _measure(slow_rank):
    """Each rank counts as having a core of its own. One of them pauses in every matmul."""
    planning._WORTH_MEASURING, survey._WINDOW_SECONDS, survey._MOST_BYTES = 0, 0.02, 2**18
    survey.card_of = lambda _: os.environ["RANK"]
    usual = survey._matmul_rate

    def paused(*args):
        linear, survey.onednn_linear.linear = survey.onednn_linear.linear, lambda *_: time.sleep(pause)
        try:
            return usual(*args)
        finally:
            survey.onednn_linear.linear = linear

    pause = 0.08 if int(os.environ["RANK"]) == slow_rank else 0.02
    survey._matmul_rate = paused


@pytest.mark.slow
def test_a_resume_keeps_the_measured_layout_and_stays_exact(llama, tmp_path, out):
    job, stop = runs.Job(llama, tmp_path), faults.at_step(4, faults.send())
    first_is_slow, second_is_slow = (functools.partial(_measure, rank) for rank in (0, 1))
    unbroken = job.run(tmp_path / "whole", first_is_slow).succeeded().output
    assert re.search(r"rank 0: cpu, 1 thread, [\d.]+ GB, [\d.]+ TFLOP/s; [\d,]+ Mbit/s", unbroken)
    job.run(out, first_is_slow, stop).stopped()
    resumed = job.run(out, second_is_slow).succeeded().output
    assert layers_by_rank(resumed) == layers_by_rank(unbroken) and "as before the stop" in resumed
    assert runs.figures(out) == runs.figures(tmp_path / "whole")
    assert layers_by_rank(job.run(tmp_path / "other", second_is_slow, stop).output) != layers_by_rank(
        unbroken
    )


def _with_free_memory(kilobytes):
    limit = 2 * float(memory_gb(kilobytes)) * 2**30
    survey.cgroups.memory_limit = lambda: limit


@pytest.mark.slow
def test_with_less_memory_free_a_resume_recomputes_and_stays_exact(llama, tmp_path, out):
    job = runs.Job(llama, tmp_path)
    job.keys["parallel__schedule"] = "1f1b"
    assert "recomputes" not in job.run(out, faults.at_step(4, faults.send())).stopped().output
    job.run(out, functools.partial(_with_free_memory, 200)).refused("does not fit")
    output = job.run(out, functools.partial(_with_free_memory, 1200)).succeeded().output
    assert "as before the stop" in output and "recomputes" in output
    job.assert_identical(out)


def _on_nodes(*numbers):
    os.environ["STAGERUN_NODE"] = str(numbers[int(os.environ["RANK"])])


@pytest.mark.slow
def test_a_resume_finds_its_ranks_when_the_nodes_meet_in_another_order(llama, tmp_path, out):
    job = runs.Job(llama, tmp_path)
    job.keys |= speeds("1,3")
    job.run(out, functools.partial(_on_nodes, 0, 1), faults.at_step(4, faults.send())).stopped()
    output = job.run(out, functools.partial(_on_nodes, 1, 0)).succeeded().output
    assert "as before the stop" in output and "in the order 1, 0" in output
    job.assert_identical(out)


def _say_how_it_saves():
    from stagerun.store.checkpoints.saver import Saver

    save = Saver.save
    Saver.save = lambda *args: print(f"<{dist.get_rank()} {args[3]}>") or save(*args)


@pytest.mark.slow
@pytest.mark.parametrize(("kilobytes", "background"), [(1000, False), (9000, True)])
def test_a_save_makes_no_copy_that_would_not_fit(llama, data, out, kilobytes, background):
    keys = {"data__micro_tokens": 48, "train__steps": 2, "checkpoint__every": 1}
    keys["parallel__memory_gb"] = memory_gb(kilobytes)
    output = train(2, llama, data, out, before=_say_how_it_saves, **keys).succeeded().output
    assert ("<0 True>" in output) == background == ("no room for a background save" not in output)


@pytest.mark.slow
def test_nodes_with_different_numbers_of_ranks_give_the_reference_step(llama, rows, data, out):
    keys = ONE_STEP | {"model__precision": "fp32", "device": "cpu", "parallel__tflops": "1,1,2"}
    shell.torchx_run(
        "pipeline_train", "--model", llama, "--data", data, *overrides(keys), "-j", "1x2,1x1", f"--out={out}"
    )
    assert len(read_lines(out / "metrics.jsonl")[0]["idle_seconds"]) == 3
    assert_reference_step(llama, rows, out)


def test_training_runs_replicas_where_a_pipeline_would_wait_and_resumes_on_them(llama, rows, data, out):
    """Two packs keep a pipeline of two ranks idle for a fifth of the time."""
    keys = ONE_STEP | speeds(1e-3) | {"train__microbatches": 2, "data__micro_tokens": 192}
    keys |= {"parallel__recompute": False, "parallel__memory_gb": 8}
    assert "no pipeline, 2 replicas" in train(2, llama, data, out, **keys).succeeded().output
    assert_reference_step(llama, rows, out)
    again = train(2, llama, data, out, **keys | {"train__steps": 2}).succeeded().output
    assert "no pipeline, 2 replicas" in again and "There is room" not in again
    assert (
        "a pipeline of 2"
        in train(2, llama, data, out, **keys | {"train__steps": 3, "parallel__pp": 2}).output
    )
