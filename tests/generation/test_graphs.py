"""CUDA graphs on a CPU, with CUDA mocked. A replay calls the pass with the arguments of its capture.

So it is right only if all that differs between batches is in the graphs' buffers. It runs no CUDA.
"""

import functools
from unittest import mock

import pytest
import tiny
import torch
from ranks import infer, read_lines
from reference import Reference

from stagerun.generation import graphs


def with_mock_graphs(fails):
    for name in ("CUDAGraph", "Stream", "stream", "current_stream", "graph_pool_handle"):
        setattr(torch.cuda, name, mock.MagicMock())
    torch.cuda.get_sync_debug_mode = torch.cuda.set_sync_debug_mode = mock.Mock()
    torch.Tensor.pin_memory = lambda tensor: tensor
    graphs.runs_on = lambda _: True
    if fails:
        torch.cuda.CUDAGraph().capture_end.side_effect = RuntimeError("operation not permitted")
    usual = graphs.Graphs._record

    def record(self, forward, outputs):
        def replay():
            print("A graph ran.", flush=True)
            for room, output in zip(outputs, forward(), strict=True):
                room.copy_(output)

        usual(self, forward, outputs)
        return mock.Mock(replay=replay)

    graphs.Graphs._record = record


@pytest.mark.parametrize(("ranks", "fails"), [(3, False), (1, True)])
def test_replies_from_replayed_batches_are_the_references(tmp_path, out, ranks, fails):
    model = tiny.save_model(tmp_path / "model", "gemma2", initializer_range=0.3)
    prompts = ["The same start. " * (number % 3) + row["prompt"] for number, row in enumerate(tiny.rows(14))]
    data = tiny.save_rows(tmp_path / "rows.jsonl", [{"prompt": prompt} for prompt in prompts])
    keys = {"infer__task": "generate", "infer__max_new_tokens": 7, "infer__rows_in_flight": 10}
    output = (
        infer(ranks, model, data, out, functools.partial(with_mock_graphs, fails), **keys).succeeded().output
    )
    assert output.count("failed its trial") == fails and ("A graph ran." in output) != fails
    reference = Reference(model)
    assert [line["generated"] for line in read_lines(out / "results.jsonl")] == [
        reference.generate(reference.tokenizer(prompt).input_ids, 7)[0] for prompt in prompts
    ]
