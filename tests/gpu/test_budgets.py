"""What the host does for one pack, or one step of decoding, stays within a budget for any number of rows.

The stage is on the meta device, which has no values and takes the paths of a GPU.
"""

from unittest import mock

import numpy as np
import pytest
import tiny
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from stagerun.data.samples import Sample, join
from stagerun.generation import sampling
from stagerun.models.cut import transformers_model as stage_module
from stagerun.models.cut.rank_model import Work
from stagerun.models.cut.skeleton import Route, Skeleton
from stagerun.models.cut.transformers_model import TransformersRankModel
from stagerun.models.embedding.embedder import Embedder
from stagerun.models.embedding.folder import Folder
from stagerun.models.experts.routers import Routers
from stagerun.models.kernels import trial, varlen
from stagerun.models.kv_cache import BatchLayout, DecodeBatch, KVCache, PromptChunk
from stagerun.spec.job import Infer, Job
from stagerun.tasks.causal_lm import CausalLM
from stagerun.tasks.embed import Embed
from stagerun.tasks.score import Score

aten, META = torch.ops.aten, torch.device("meta")
LAYERS, TOKENS = 3, 192
# Their results, or the sizes of those, depend on values.
WAITING = {aten._local_scalar_dense, aten.nonzero, aten.masked_select, aten.equal, aten._unique2}


class Waited(Exception):
    pass


class Counting(TorchDispatchMode):
    operations = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        given = [it for it in tree_leaves([args, kwargs]) if torch.is_tensor(it)]
        on_device = any(it.is_meta for it in given)
        if on_device and operator.overloadpacket in WAITING:
            raise Waited(operator)
        moves = operator.overloadpacket is aten._to_copy and kwargs.get("device") not in (
            None,
            given[0].device,
        )
        if moves and (on_device or not kwargs.get("non_blocking")):
            raise Waited("a blocking copy")
        self.operations += on_device and not operator.is_view
        return operator(*args, **kwargs)


@pytest.fixture(autouse=True)
def _with_flash_attention(monkeypatch):
    monkeypatch.setattr(varlen, "runs_on", lambda device: device == META)
    monkeypatch.setattr(trial, "first_to_pass", lambda *_: True)


def stage_of(family, pooling=None):
    skeleton = Skeleton(tiny.config(family), torch.bfloat16, Route(chunks_head=True), pooling)
    stage = TransformersRankModel(skeleton, [range(LAYERS)], [0], META, TOKENS).to(META)
    stage.gives_losses = not pooling
    return stage


def pack_of(documents):
    length = TOKENS // documents
    return join([Sample(np.arange(length), np.arange(length) > 0, row) for row in range(documents)])


def train(family, documents):
    stage, pack = stage_of(family).train(), pack_of(documents)
    if "moe" in family:
        stage.side_losses = [Routers(stage.model, 0.1)]
    with Counting() as counting:
        CausalLM(Job()).loss(stage(0, Work(pack)), pack).backward()
    assert all(parameter.grad is not None for parameter in stage.parameters())
    return counting.operations


@torch.no_grad()
def infer(family, documents, pooling=None):
    stage, pack = stage_of(family, pooling).eval(), pack_of(documents)
    task = (Embed if pooling else Score)(Job(infer=Infer(normalize=True)))
    task.embedder = Embedder(Folder(), task.job.infer, None, tiny.config(family))
    with Counting() as counting:
        task.results(stage(0, Work(pack)), pack)
    return counting.operations


def embed(family, documents):
    return infer(family, documents, "mean")


@torch.no_grad()
def decode(family, rows):
    stage, keys = stage_of(family).eval(), sampling.Sampling(temperature=0.7, top_k=20)
    stage.gives_losses = False
    with Counting() as counting:
        pieces = [PromptChunk(row, 5 + row, 1, 6 + row) for row in range(rows)]
        layout = BatchLayout(pieces, np.arange(rows), np.arange(rows))
        logits = stage(0, Work(DecodeBatch(KVCache(rows, 64, 4 * rows, META), layout)))
        sampling.choose(logits, [(0, row, 6 + row) for row in range(rows)], keys)
    return counting.operations


def assert_within_budget(run, family, budget):
    """Each budget is about a tenth above the operations of an uncompiled stage."""
    few, many = run(family, 2), run(family, 24)
    assert few == many, "The operations grow with the rows."
    assert few <= budget


@pytest.mark.parametrize(
    ("run", "family", "budget"),
    [
        (train, "llama", 460),
        (train, "gemma3_text", 860),
        (train, "gpt2", 200),
        (train, "qwen3_moe", 800),
        (infer, "mistral", 180),
        (embed, "llama", 180),
        (decode, "llama", 290),
        (decode, "gemma2", 380),
    ],
)
def test_the_host_never_waits_and_its_work_does_not_grow_with_the_rows(run, family, budget):
    assert_within_budget(run, family, budget)


def test_a_head_in_chunks_never_waits():
    whole = train("llama", 2)
    with mock.patch.object(stage_module, "chunk_rows", lambda *_: 64):
        assert train("llama", 2) > whole


@pytest.mark.parametrize("fault", [torch.Tensor.cpu, torch.Tensor.nonzero, lambda it: it.sum().item()])
def test_a_planted_wait_is_caught(monkeypatch, fault):
    monkeypatch.setattr(Score, "results", lambda _, outputs, batch: fault(outputs))
    with pytest.raises(Waited):
        infer("llama", 2)


def test_a_planted_loop_over_documents_is_caught(monkeypatch):
    monkeypatch.setattr(varlen, "applies", lambda *_: False)
    with pytest.raises(AssertionError, match="grow with the rows"):
        assert_within_budget(train, "llama", 10**6)
