"""CUDA graphs on a CPU, with CUDA mocked. A replay calls the pass with the arguments of its capture.

So it is right only if all that differs between batches is in the graphs' buffers. It runs no CUDA.
"""

import functools
import inspect
import os
import re
from unittest import mock

import numpy as np
import policy_gradient
import pytest
import tiny
import torch
from plain_training import assert_lines
from ranks import infer, on_ranks, read_lines, train
from reference import Reference

from stagerun.generation import engine, graphs, runner
from stagerun.models import compiling
from stagerun.models.kernels import trial
from stagerun.models.kv_cache import BatchLayout, PromptChunk
from stagerun.planner import memory
from stagerun.runtime.generation import Generator

slow = pytest.mark.slow


class Graph:
    """It prints what happens to it. The last rank's graphs have the fault, if there is one."""

    def __init__(self, fault):
        self.fault = fault if int(os.environ["RANK"]) == int(os.environ["WORLD_SIZE"]) - 1 else None

    def capture_begin(self, *_, **__):
        caller = inspect.currentframe().f_back.f_locals
        self.write, self.owner = caller["write"], caller["self"]
        print(f"Captured size {caller['size']}.", flush=True)

    def capture_end(self):
        if self.fault == "capture":
            raise RuntimeError("operation not permitted")

    def replay(self):
        print("Replayed.", flush=True)
        if self.fault == "replay":
            raise RuntimeError("invalid argument")
        if self.fault != "does nothing":
            self.write()
        if self.fault == "wrong":
            self.owner._outputs[0].neg_()

    def reset(self):
        self.write = None


def with_mock_graphs(fault=None):
    for name in ("Stream", "stream", "current_stream", "graph_pool_handle", "default_generators"):
        setattr(torch.cuda, name, mock.MagicMock())
    torch.cuda.get_sync_debug_mode = torch.cuda.set_sync_debug_mode = mock.Mock()
    torch.cuda.memory._cuda_endAllocateToPool = lambda *_: print("Left the pool.", flush=True)
    torch.cuda.CUDAGraph = functools.partial(Graph, fault)
    runner._LEAST_PREDICTORS = 2
    graphs.runs_on = engine.plans_ahead_on = lambda _: True


@pytest.mark.parametrize(
    ("ranks", "fault"),
    [
        (3, None),
        (1, "capture"),
        (2, "wrong"),
        pytest.param(1, "replay", marks=slow),
        pytest.param(1, "does nothing", marks=slow),
    ],
)
def test_replies_from_replayed_batches_are_the_references(tmp_path, out, ranks, fault):
    model = tiny.save_model(tmp_path / "model", "gemma2", initializer_range=0.3)
    prompts = ["The same start. " * (number % 3) + row["prompt"] for number, row in enumerate(tiny.rows(14))]
    data = tiny.save_rows(tmp_path / "rows.jsonl", [{"prompt": prompt} for prompt in prompts])
    keys = {"infer__task": "generate", "infer__max_new_tokens": 7, "infer__rows_in_flight": 10}
    output = (
        infer(ranks, model, data, out, functools.partial(with_mock_graphs, fault), **keys).succeeded().output
    )
    assert output.count("a CUDA graph failed its trial, so batches run without") == bool(fault)
    assert ("Left the pool." in output) == (fault == "capture")
    # Another rank's graphs go on.
    assert (output.count("Replayed.") > 5) == (ranks > 1)
    reference = Reference(model)
    assert [line["generated"] for line in read_lines(out / "results.jsonl")] == [
        reference.generate(reference.tokenizer(prompt).input_ids, 7)[0] for prompt in prompts
    ]


def with_graphs_for_few_tokens():
    with_mock_graphs()
    runner._MOST_IN_A_GRAPH = 4


def test_large_batches_run_without_graphs(llama, tmp_path, out):
    rows = [{"prompt": letter + " long enough prompt"} for letter in "abcd"]
    data = tiny.save_rows(tmp_path / "rows.jsonl", rows)
    keys = {"infer__task": "generate", "infer__max_new_tokens": 5, "infer__rows_in_flight": 1}
    output = infer(1, llama, data, out, with_graphs_for_few_tokens, **keys).succeeded().output
    assert set(re.findall(r"Captured size \((\d+)", output)) == {"8"} and "Replayed." in output
    reference = Reference(llama)
    assert [line["generated"] for line in read_lines(out / "results.jsonl")] == [
        reference.generate(reference.tokenizer(row["prompt"]).input_ids, 5)[0] for row in rows
    ]


def _replay_wrongly_with_no_logits_wanted():
    with_mock_graphs("wrong")
    own, zeros = graphs.Graphs(torch.device("cpu"), 8, 2), np.zeros(8, int)
    layout = BatchLayout([PromptChunk(0, 0, 8, 99)], zeros, zeros[:2])
    for _ in range(3):
        own.run(lambda *_: [torch.ones(2, 5)], layout, torch.tensor(layout.integers()), [], rows=0)


def test_a_graph_is_tried_even_in_the_middle_of_a_long_prompt():
    output = on_ranks(1, _replay_wrongly_with_no_logits_wanted).succeeded().output
    assert "a CUDA graph failed its trial" in output


def in_training(change):
    with_mock_graphs()
    usual = Generator.generate
    if change == "no room":
        memory.room_beside_training = lambda *_: 1000

    def generate(self, *args):
        if change == "a weight moves":
            norm = next(iter(self._model.layers.values())).input_layernorm
            norm.register_buffer("moved", torch.ones(1) + getattr(norm, "moved", 0), persistent=False)
        print("Generating.", flush=True)
        completions = usual(self, *args)
        print("Kept." * any(it.cache is not None for it in self.engine._runners), flush=True)
        return completions

    Generator.generate = generate


@pytest.mark.parametrize(
    ("ranks", "change", "keys"),
    [
        (1, None, {}),
        pytest.param(2, None, {"parallel__schedule": "interleaved_1f1b", "rl__kl": 1}, marks=slow),
        pytest.param(1, "no room", {}, marks=slow),
        pytest.param(1, "a weight moves", {}, marks=slow),
    ],
)
def test_grpo_keeps_its_graphs_if_it_can_and_samples_as_without_them(tmp_path, out, ranks, change, keys):
    model = tiny.save_model(tmp_path / "model", num_hidden_layers=4, tie_word_embeddings=True)
    data, keys = tiny.save_rows(tmp_path / "rows.jsonl", policy_gradient.ROWS), policy_gradient.KEYS | keys
    output = train(ranks, model, data, out, functools.partial(in_training, change), **keys).succeeded().output
    assert "failed its trial" not in output
    assert output.count("CUDA graphs, which are kept between steps") == (change != "no room")
    assert output.count("Kept.") == (0 if change == "no room" else 2 * ranks)
    assert "Replayed." in output.rpartition("Generating.")[2]
    # Each stage captures the size of a decoding batch once, unless it must do so again in the second step.
    assert output.count(f"Captured size {(16 // ranks,) * 2}.") == (2 if change else 4 if ranks > 1 else 1)
    train(1, model, data, tmp_path / "plain", **keys | {"parallel__schedule": "auto"}).succeeded()
    for step in (1, 2):
        assert policy_gradient.rollouts(out, step) == policy_gradient.rollouts(tmp_path / "plain", step)
    kl = keys.get("rl__kl", 0)
    assert_lines(out, policy_gradient.follow(Reference(model), out, kl=kl, start=Reference(model)))


def with_compiling_that_pays_only_for_generation(mode):
    with_mock_graphs()
    trial.runs_on, compiling.pays, compiling.BACKEND = lambda _: True, lambda *args: args[2], "aot_eager"
    torch._dynamo.config.error_on_recompile, usual = mode == "auto", compiling.compiled

    def compiled(layer):
        run, torch._dynamo.config.suppress_errors = usual(layer), False

        def shown(*args, **kwargs):
            if isinstance(layer, torch.nn.Module):
                print(f"Compiled, with gradients: {torch.is_grad_enabled()}.", flush=True)
            return run(*args, **kwargs)

        return shown

    compiling.compiled = compiled


@slow
@pytest.mark.parametrize("mode", ["auto", "always"])
def test_grpo_generates_with_compiled_layers_whether_or_not_it_trains_with_any(llama, tmp_path, out, mode):
    data = tiny.save_rows(tmp_path / "rows.jsonl", policy_gradient.ROWS)
    keys = policy_gradient.KEYS | {"model__lora__rank": 2, "train__lr": 3}
    before = functools.partial(with_compiling_that_pays_only_for_generation, mode)
    output = train(1, llama, data, out, before, model__compile=mode, **keys).succeeded().output
    assert "gradients: False" in output and "failed its trial" not in output
    assert ("gradients: True" in output) == (mode == "always")
    train(1, llama, data, tmp_path / "plain", **keys).succeeded()
    assert policy_gradient.rollouts(out, 2) == policy_gradient.rollouts(tmp_path / "plain", 2)
