"""What the host does for one pack, or one step of decoding, stays within a budget for any number of rows.

The stage is on the meta device, which has no values and takes the paths of a GPU.
"""

import math
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import tiny
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from stagerun.data.samples import Sample, join
from stagerun.generation import engine as engine_module
from stagerun.generation import sampling
from stagerun.generation.engine import Engine, EngineConfig
from stagerun.generation.request import Request
from stagerun.models.cut import outputs
from stagerun.models.cut.rank_model import Work
from stagerun.models.cut.skeleton import Route, Skeleton
from stagerun.models.cut.transformers_model import TransformersRankModel
from stagerun.models.embedding.embedder import Embedder
from stagerun.models.embedding.folder import Folder
from stagerun.models.experts.routers import Routers
from stagerun.models.kernels import trial, varlen
from stagerun.models.kv_cache import BatchLayout, DecodeBatch, KVCache, PromptChunk
from stagerun.parallel.pipeline.schedules import SCHEDULES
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
        if moves and not kwargs.get("non_blocking"):
            raise Waited("a blocking copy")
        if operator.overloadpacket is aten.index_put_ and on_device and args[2].is_cpu:
            raise Waited("a blocking copy of a number")
        if moves and on_device:
            return torch.full_like(given[0], 7, device="cpu")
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


def engine_of(stage, **config):
    """On one rank."""
    mesh = SimpleNamespace(
        rank=0, pipeline_ranks=[0], pipeline_size=1, comm_device=META, gather=lambda it: [it]
    )
    config = {"batch_tokens": TOKENS, "free_bytes": math.inf} | config
    return Engine(stage, mesh, SCHEDULES["gpipe"], EngineConfig(tiny.tokenizer(), frozenset([1]), **config))


def engine_step(family, rows):
    """The device has the next batch's layers before the host waits, and that is only for the batch before."""
    stage, log = stage_of(family), []
    stage.gives_losses = False
    stage.register_forward_hook(lambda *_: log.append("layers"))
    event = SimpleNamespace(record=lambda: log.append("sampled"), synchronize=lambda: log.append("wait"))
    keys = sampling.Sampling(0.7, 20, min_p=0.1, repetition_penalty=1.1, logprobs=True, entropy=True)
    engine = engine_of(stage)
    with (
        mock.patch.object(torch, "get_device_module", lambda _: SimpleNamespace(Event=lambda: event)),
        engine.running(64, rows),
        Counting() as counting,
    ):
        for row in range(rows):
            engine.add_request(row, Request([row], keys, row))
        engine.step()
        log.clear()
        counting.operations = 0
        engine.step()
    if log != ["layers", "wait", "sampled"]:
        raise Waited(log)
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
        (engine_step, "llama", 340),
    ],
)
def test_the_host_never_waits_and_its_work_does_not_grow_with_the_rows(run, family, budget):
    assert_within_budget(run, family, budget)


def test_a_head_in_chunks_never_waits():
    whole = train("llama", 2)
    with mock.patch.object(outputs, "chunk_rows", lambda *_: 64):
        assert train("llama", 2) > whole


@pytest.mark.parametrize("fault", [torch.Tensor.cpu, torch.Tensor.nonzero, lambda it: it.sum().item()])
def test_a_planted_wait_is_caught(monkeypatch, fault):
    monkeypatch.setattr(Score, "results", lambda _, outputs, batch: fault(outputs))
    with pytest.raises(Waited):
        infer("llama", 2)


def test_an_engine_that_does_not_plan_ahead_is_caught(monkeypatch):
    monkeypatch.setattr(engine_module, "plans_ahead_on", lambda _: False)
    with pytest.raises(Waited):
        engine_step("llama", 2)


@pytest.mark.parametrize(("rows_of_cache", "slots"), [(10, 64), (200, 200), (10_000, 512)])
@pytest.mark.parametrize("bound", ["cache_gb", "free_bytes"])
def test_the_rows_in_flight_follow_the_cache(rows_of_cache, slots, bound):
    stage, config = stage_of("llama"), tiny.config("llama")
    stage.gives_losses = False
    row = 64 * LAYERS * 2 * config.num_key_value_heads * config.head_dim * 2
    room = {
        "cache_gb": (rows_of_cache + 0.5) * row / 2**30,
        "free_bytes": (rows_of_cache + 0.5) * (row + 40 * config.vocab_size) / 0.8,
    }
    with engine_of(stage, follows_cache=True, **{bound: room[bound]}).running(64, 512) as size:
        assert size.slots == slots and size.is_bound == (rows_of_cache < slots)


def test_a_planted_loop_over_documents_is_caught(monkeypatch):
    monkeypatch.setattr(varlen, "applies", lambda *_: False)
    with pytest.raises(AssertionError, match="grow with the rows"):
        assert_within_budget(train, "llama", 10**6)
