"""The head runs with the loss, in chunks, and gives the reference's answers."""

import weakref

import faults
import numpy as np
import pytest
import tiny
import torch
from ranks import infer, read_lines, train
from reference import Reference
from steps import ONE_STEP, assert_reference_step
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import LlamaForCausalLM

from stagerun.data.samples import Sample, join
from stagerun.models import head
from stagerun.models.cut.rank_model import Work
from stagerun.models.cut.selfcheck import find_route
from stagerun.models.cut.skeleton import Skeleton
from stagerun.models.cut.transformers_model import TransformersRankModel
from stagerun.models.kernels import cross_entropy
from stagerun.models.weights.loading.fill import filled_units, from_seed

SHARDED = {"parallel__shard": True}


@pytest.mark.parametrize(
    ("family", "changes", "ranks", "keys"),
    [
        ("gemma2", {"final_logit_softcapping": 0.7, "tie_word_embeddings": True}, 2, {"parallel__pp": 1}),
        ("granite", {"logits_scaling": 0.2, "intermediate_size": 48}, 1, {}),
        (
            "phi",
            {"intermediate_size": 48, "num_hidden_layers": 4},
            2,
            {"parallel__schedule": "zero_bubble_v"},
        ),
        ("bloom", {}, 2, {"parallel__schedule": "gpipe"}),
    ],
    ids=["capped-and-tied", "scaled", "biased-and-deferred", "a-document-at-a-time"],
)
def test_a_step_in_chunks_equals_the_reference(tmp_path, rows, data, out, family, changes, ranks, keys):
    model = tiny.save_model(tmp_path / "model", family, **changes)
    train(ranks, model, data, out, before=faults.in_small_pieces, **ONE_STEP | keys).succeeded()
    assert_reference_step(model, rows, out)


def test_sharded_replicas_may_have_different_numbers_of_chunks(llama, tmp_path, out):
    rows = [{"prompt": "p" * 60, "completion": "ab"}, {"prompt": "q", "completion": "abc" * 20}] * 2
    data = tiny.save_rows(tmp_path / "rows.jsonl", rows)
    keys = ONE_STEP | SHARDED | {"parallel__pp": 2, "parallel__schedule": "interleaved_1f1b"}
    train(4, llama, data, out, before=faults.in_small_pieces, **keys, data__shuffle=False).succeeded()
    assert_reference_step(llama, rows, out)


def test_scores_in_chunks_equal_the_reference(llama, rows, data, out):
    infer(2, llama, data, out, before=faults.in_small_pieces).succeeded()
    expected = [Reference(llama).logprobs(row).sum().item() for row in rows]
    assert [line["logprob"] for line in read_lines(out / "results.jsonl")] == pytest.approx(
        expected, rel=1e-5
    )


class LiveLogits(TorchDispatchMode):
    """The most rows of any tensor that is as wide as the vocabulary, and the most bytes in all of them."""

    def __init__(self):
        super().__init__()
        self.rows, self.bytes, self._alive = 0, 0, weakref.WeakSet()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        output = operator(*args, **kwargs or {})
        for tensor in tree_leaves(output):
            if torch.is_tensor(tensor) and tensor.shape[-1:] == (260,):
                self.rows = max(self.rows, tensor.shape[:-1].numel())
                self._alive.add(tensor.untyped_storage())
        self.bytes = max(self.bytes, sum(it.nbytes() for it in self._alive))
        return output


def live_logits(config):
    cut = [range(3)]
    skeleton = Skeleton(config, torch.float32, find_route(config, cut, torch.float32)[0])
    stage = TransformersRankModel(skeleton, cut, [0], torch.device("cpu"), 700)
    list(filled_units(stage, from_seed(0), None))
    stage.requires_grad_().train().gives_losses = True
    pack = join([Sample(np.arange(700) % 260, np.arange(700) > 0, 0)])
    with LiveLogits() as live:
        stage(0, Work(pack)).sum().backward()
    return live


def test_all_the_logits_never_exist_and_a_soft_cap_takes_no_more_memory(monkeypatch):
    monkeypatch.setattr(head, "_CPU_CHUNK_VALUES", 256 * 260)
    monkeypatch.setattr(cross_entropy, "_CPU_BLOCK_VALUES", 8 * 260)
    plain, capped = (live_logits(tiny.config("gemma2", final_logit_softcapping=it)) for it in (None, 30.0))
    assert (plain.rows, capped.rows) == (256, 128) and capped.bytes <= plain.bytes


@pytest.mark.parametrize("source", [None, "tokens", "parameter"])
def test_logits_that_depend_on_more_than_the_heads_input_are_not_chunked(monkeypatch, source):
    forward = LlamaForCausalLM.forward

    def changed(self, input_ids, **options):
        output = forward(self, input_ids, **options)
        if source == "tokens":
            # It is right for any pack, and wrong for a stand-in token.
            output.logits = output.logits * (1 + input_ids.any())
        elif source == "parameter":
            output.logits = output.logits * self.model.norm.weight[0]
        return output

    monkeypatch.setattr(LlamaForCausalLM, "forward", changed)
    route, _ = find_route(tiny.config("llama"), [range(3)], torch.float32)
    assert route.packed and route.chunks_head == (source is None)


def test_the_loss_that_a_gpu_compiles_equals_torchs(monkeypatch):
    monkeypatch.setattr(cross_entropy, "_for_any_rows", lambda function: function)
    logits, targets, weights = torch.randn(9, 50, requires_grad=True), torch.randint(50, [9]), torch.rand(9)
    plain = torch.nn.functional.cross_entropy(logits, targets, reduction="none")
    ours, theirs = (
        (it, *torch.autograd.grad(it, logits, weights))
        for it in (cross_entropy.token_losses(logits, targets, True), plain)
    )
    torch.testing.assert_close(ours, theirs)
