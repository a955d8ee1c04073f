"""When replicas sum their gradients, and how much else travels in a step."""

import functools
import re

import faults
import pytest
import runs
import tiny
import torch.distributed as dist
from ranks import metrics, train
from reference import Reference
from steps import ONE_STEP, assert_reference_step
from torch.utils._python_dispatch import TorchDispatchMode

from stagerun.cli.main import main as stagerun
from stagerun.parallel.pipeline.runner import Pipeline
from stagerun.train.step import TrainStep

SHARDED = {"parallel__shard": True}


def say(word):
    if dist.get_rank() == 0:
        print(f"<{word}>", flush=True)


class Collectives(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "c10d":
            say(operator.__name__.partition(".")[0].strip("_").removesuffix("_base"))
        return operator(*args, **kwargs or {})


def during_the_passes():
    usual = Pipeline.train

    def watched(*args):
        with Collectives():
            usual(*args)

    Pipeline.train = watched


def watching(*args, **keys):
    before = functools.partial(runs.plant, [faults.in_small_pieces, during_the_passes])
    return re.findall(r"<(\w+)>", train(*args, before=before, **keys).succeeded().output)


@pytest.mark.parametrize(
    ("ranks", "keys"),
    [
        (2, {"parallel__pp": 1, "parallel__recompute": True}),
        (4, {"parallel__pp": 2, "parallel__schedule": "zero_bubble_v"}),
        pytest.param(4, {"parallel__pp": 2, "parallel__schedule": "looped_bfs"}, marks=pytest.mark.slow),
    ],
)
def test_replicas_sum_buckets_during_the_last_backward_pass(llama, rows, data, out, ranks, keys):
    assert 1 <= watching(ranks, llama, data, out, **ONE_STEP | keys).count("allreduce") <= 4
    assert_reference_step(llama, rows, out)


def test_so_do_those_of_a_model_that_runs_a_document_at_a_time(tmp_path, rows, data, out):
    model = tiny.save_model(tmp_path / "model", "bloom")
    assert watching(2, model, data, out, **ONE_STEP, parallel__pp=1).count("allreduce") == 3
    assert_reference_step(model, rows, out)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ranks", "keys", "units"),
    [
        (2, {"parallel__pp": 1}, 8),
        (2, {"parallel__pp": 1, "model__precision": "bf16", "parallel__recompute": True}, 8),
        (4, {"parallel__pp": 2, "parallel__cut": "2,2,2,1", "parallel__schedule": "zero_bubble_v"}, 4),
    ],
)
def test_with_room_fsdp_gathers_and_sums_each_layer_once_a_step(llama, rows, data, out, ranks, keys, units):
    keys = ONE_STEP | SHARDED | keys | {"parallel__memory_gb": 8, "data__eval_path": data, "train__lr": 10}
    calls = watching(ranks, llama, data, out, **keys)
    assert calls.count("allgather") == calls.count("reduce_scatter") == units
    tolerance = 0.1 if "model__precision" in keys else 1e-4
    assert_reference_step(llama, rows, out, lr=10, tolerance=tolerance)
    # The gathered weights must not outlive the update.
    expected = Reference(out / "model").loss(rows).item()
    assert metrics(out)[0]["eval_loss"] == pytest.approx(expected, rel=tolerance / 2)


def test_plan_keeps_layers_gathered_only_where_there_is_room(tmp_path, capsys):
    tiny.config("llama", hidden_size=2048, intermediate_size=8192, num_hidden_layers=16).save_pretrained(
        tmp_path
    )
    found = []
    for size in (8, 24):
        stagerun(
            [
                "plan",
                f"--model={tmp_path}",
                "-j8",
                "device=cuda",
                "parallel.pp=1",
                "parallel.shard=true",
                f"parallel.memory_gb={size}",
            ]
        )
        found.append(capsys.readouterr().out)
    assert ["keep the layers gathered" in it for it in found] == [False, True]
    assert all("This fits" in it for it in found)


def note_messages():
    faults.on_call("stagerun.parallel.messages.encode", functools.partial(say, "encoded"))()
    step = TrainStep.step
    TrainStep.step = lambda *args: say("step") or step(*args)


def test_after_the_first_step_only_numbers_travel(llama, data, out):
    output = train(2, llama, data, out, before=note_messages, train__steps=4).succeeded().output
    assert re.findall(r"<(\w+)>", output).count("step") == 4
    assert ["<encoded>" in it for it in output.split("<step>")[1:4]] == [True, False, False]
