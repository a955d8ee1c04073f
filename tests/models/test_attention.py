"""Every kind of attention equals its definition. tests/gpu does the same with the GPU's kernels."""

from unittest import mock

import gpu_kernels
import pytest
import tiny
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from plain_attention import assert_one_dropout, assert_right, by_definition, through_stagerun
from torch.nn.attention.flex_attention import create_mask, flex_attention
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import masking_utils

from stagerun.models import attention, compiling
from stagerun.models.cut.skeleton import plain_model
from stagerun.models.kernels import flex, tiled, trial, varlen
from stagerun.models.kernels.masks import PackMask, Scoring

CPU = torch.device("cpu")
LENGTHS = st.lists(st.integers(1, 70), min_size=1, max_size=4)
RULES = st.one_of(
    st.just({}), *(st.fixed_dictionaries({it: st.integers(1, 40)}) for it in ("window", "chunk"))
)
SMALL_TILES = mock.patch.object(tiled, "MOST_ROWS", 16)


@settings(max_examples=60)
@given(
    LENGTHS,
    RULES,
    st.sampled_from([None, 1.5]),
    st.booleans(),
    st.sampled_from([(4, 2), (3, 3)]),
    st.sampled_from([(8, 8), (12, 8)]),
)
def test_tiles_equal_the_definition(lengths, rule, softcap, sinks, heads, widths):
    with SMALL_TILES:
        assert_right(lengths, CPU, torch.float32, heads, widths, sinks, softcap=softcap, **rule)


def test_the_backward_pass_of_tiles_draws_the_dropout_of_their_forward_pass():
    q, k, v = (torch.randn(1, 2, 50, 8, requires_grad=True) for _ in range(3))
    with SMALL_TILES:
        output = through_stagerun(q, k, v, None, (50,), dropout=0.5)
        weights = torch.randn_like(output)
        state = torch.get_rng_state()
        (output * weights).sum().backward()
    # The output is linear in the values, so this holds only under one and the same dropout.
    assert (v * v.grad).sum().item() == pytest.approx((output * weights).sum().item(), rel=1e-4)
    assert torch.equal(state, torch.get_rng_state())


class Largest(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        output = operator(*args, **kwargs or {})
        self.size = max([self.size, *(it.numel() for it in tree_leaves(output) if torch.is_tensor(it))])
        return output


@pytest.mark.parametrize(
    "options",
    [{}, {"window": 900}, {"chunk": 900}, {"softcap": 2.0}, {"sinks": True}, {"dropout": 0.1}, {"width": 4}],
)
def test_no_kind_of_attention_makes_or_keeps_a_square_of_a_long_document(options):
    options, length, kept = dict(options), 2048, []
    q, k, v = (torch.randn(1, 1, length, it, requires_grad=True) for it in (8, 8, options.pop("width", 8)))
    sinks = torch.zeros(1) if options.pop("sinks", False) else None
    with Largest() as largest:
        with torch.autograd.graph.saved_tensors_hooks(
            lambda it: kept.append(it.numel()) or it, lambda it: it
        ):
            output = through_stagerun(q, k, v, sinks, (length,), **options)
        output.sum().backward()
    assert largest.size <= (tiled.MOST_ROWS + 1) * length and sum(kept) < 50 * length


@settings(max_examples=20)
@given(LENGTHS, st.sampled_from([None, 1, 9]), st.sampled_from([(8, 8), (12, 20)]))
def test_flash_attention_gets_the_right_documents_and_window(lengths, window, widths):
    with (
        gpu_kernels.flash_on_cpu(),
        mock.patch.object(attention, "tiled"),
        mock.patch.object(attention, "cpu_attention"),
    ):
        assert_right(lengths, CPU, torch.bfloat16, widths=widths, window=window)


def test_a_kernel_that_fails_its_trial_is_not_used(capsys):
    def without_window(*args, **options):
        return gpu_kernels._forward(*args, **options | {"window_size_left": -1})

    with gpu_kernels.flash_on_cpu(without_window):
        assert_right((30, 9), CPU, torch.bfloat16, window=4)
    assert "varlen attention failed its trial" in capsys.readouterr().err


@pytest.mark.parametrize("hip", [None, "7.0"], ids=["nvidia", "amd"])
def test_flash_attentions_backward_pass_gets_the_dropout_of_its_forward_pass(monkeypatch, capsys, hip):
    monkeypatch.setattr(torch.version, "hip", hip)
    with gpu_kernels.flash_on_cpu(), mock.patch.object(attention, "tiled"):
        assert_one_dropout(CPU, torch.bfloat16)
    assert "failed its trial" not in capsys.readouterr().err


def test_a_backward_pass_with_another_dropout_fails_its_trial(capsys):
    def with_another_seed(*args, **options):
        return gpu_kernels._backward(*args[:-2], torch.tensor([1, 2]), args[-1], **options)

    with gpu_kernels.flash_on_cpu(backward=with_another_seed):
        assert_one_dropout(CPU, torch.bfloat16)
    assert capsys.readouterr().err.count("varlen attention failed its trial") == 1


def test_fp32_with_dropout_never_reaches_the_kernel_whose_masks_differ():
    with gpu_kernels.flash_on_cpu(), mock.patch.object(varlen, "_memory_efficient") as kernel:
        assert_one_dropout(CPU, torch.float32)
    kernel.assert_not_called()


def test_on_amd_flash_attention_stays_outside_graphs(monkeypatch):
    states = [torch.zeros(1, 1, 4, 8, dtype=torch.bfloat16)] * 3
    monkeypatch.setattr(torch.version, "hip", "7.0")
    with gpu_kernels.flash_on_cpu():
        assert varlen.applies(*states, 0, Scoring(1.0))
        with mock.patch.object(torch.compiler, "is_compiling", lambda: True):
            assert not varlen.applies(*states, 0, Scoring(1.0))


def test_one_token_starts_the_trials_for_long_documents_and_leaves_the_seed_alone():
    def attend(length):
        states = [torch.ones(1, 1, length, 64, dtype=torch.bfloat16)] * 3
        through_stagerun(*states, None, (length,), window=4, dropout=0.1)

    with gpu_kernels.flash_on_cpu(), mock.patch.object(trial, "failure", wraps=trial.failure) as trials:
        states = []
        for length in (1, 1, 30):
            torch.manual_seed(0)
            attend(length)
            states.append(torch.get_rng_state())
            assert trials.call_count == 2
    assert torch.equal(*states[:2])


@pytest.mark.slow
def test_flex_attention_retries_with_smaller_tiles_and_scores_without_a_backward_pass(monkeypatch, capsys):
    """On a CPU it has no backward pass."""
    tiles = []

    def with_little_shared_memory(*args, kernel_options, **options):
        tiles.append(kernel_options and kernel_options["fwd_BLOCK_M"])
        if not kernel_options:
            raise RuntimeError("out of resource: shared memory")
        return flex_attention(*args, kernel_options=kernel_options, **options)

    monkeypatch.setattr(flex, "runs_on", lambda _: True)
    monkeypatch.setattr(flex, "_compiled", lambda: flex._attend)
    monkeypatch.setattr(flex, "flex_attention", with_little_shared_memory)
    assert_right((40, 9), CPU, torch.float32, softcap=2.0)
    assert tiles == [None, 64, 16] and capsys.readouterr().err.count("failed its trial") == 1
    arguments = *(torch.randn(1, heads, 49, 16) for heads in (4, 2, 2)), None, (40, 9)
    outputs = (it(*arguments, softcap=2.0).float() for it in (through_stagerun, by_definition))
    torch.testing.assert_close(*outputs)
    assert tiles[3:] == [None, 64, 64] and "failed its trial" not in capsys.readouterr().err
    trial.first_to_pass.cache_clear()


@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_with_flash_attention_a_layer_is_one_graph_for_any_documents(family, monkeypatch):
    graphs = []
    monkeypatch.setattr(compiling, "BACKEND", lambda graph, _: graphs.append(graph) or graph)
    model = plain_model(tiny.config(family), torch.bfloat16, attn_implementation=attention.NAME)
    tokens = torch.arange(24)[None]

    def logits(lengths):
        positions = torch.cat([torch.arange(it) for it in lengths])[None]
        with attention.documents(lengths):
            return model(tokens, torch.ones_like(tokens), positions, use_cache=False).logits

    with gpu_kernels.flash_on_cpu(), torch._dynamo.config.patch(suppress_errors=False):
        packs = [(24,), (3, 20, 1), (12, 12)]
        expected = list(map(logits, packs))
        for layer in model.model.layers:
            layer.forward = compiling.compiled(layer.forward)
        torch._dynamo.config.suppress_errors = False
        torch.testing.assert_close(list(map(logits, packs)), expected)
    torch._dynamo.reset()
    assert len(graphs) == 1


@settings(max_examples=40)
@given(st.lists(st.integers(1, 400), min_size=1, max_size=4), st.sampled_from([None, 3, 300]), st.booleans())
def test_flex_attentions_blocks_cover_what_each_query_sees(lengths, reach, slides):
    rule = masking_utils.causal_mask_function
    if reach and slides:
        rule = masking_utils.sliding_window_causal_mask_function(reach)
    elif reach:
        rule = masking_utils.chunked_causal_mask_function(reach, torch.zeros(1, dtype=int))
    mask = PackMask(tuple(lengths), CPU, rule, reach=reach)
    length = -(-sum(lengths) // 128) * 128
    blocks = flex.block_mask(mask, mask.window(reach if slides else None), length)
    parts = [
        masking_utils.sdpa_mask(1, n, n, mask_function=rule, allow_is_causal_skip=False)[0, 0]
        for n in lengths
    ]
    expected = torch.block_diag(*parts, torch.eye(length - sum(lengths), dtype=bool))

    def dense(counts, indices):
        listed = torch.arange(indices.shape[-1]) < counts[0, 0, :, None]
        found = torch.zeros_like(listed).scatter(1, indices[0, 0].long(), listed)
        return found.repeat_interleave(128, 0).repeat_interleave(128, 1)

    inside = create_mask(blocks.mask_mod, 1, 1, length, length, CPU)[0, 0]
    partial, full = (
        dense(blocks.kv_num_blocks, blocks.kv_indices),
        dense(blocks.full_kv_num_blocks, blocks.full_kv_indices),
    )
    assert torch.equal(partial & inside | full, expected) and not (partial & full).any()
    assert torch.equal(dense(blocks.q_num_blocks, blocks.q_indices), partial.T)
    assert torch.equal(dense(blocks.full_q_num_blocks, blocks.full_q_indices), full.T)
