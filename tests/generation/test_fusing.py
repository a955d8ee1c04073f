"""Sampling's compiled chains give the tokens of the plain ones. Here they are compiled for a CPU."""

import functools
import math

import pytest
import torch
from ranks import on_ranks

from stagerun.generation import fusing, sampling
from stagerun.models.seeds import seed_for
from stagerun.spec.sampling import Sampling


@pytest.mark.parametrize("fault", [None, lambda it: it.flip(1), lambda it: 1 / 0])
def test_a_compiled_chain_is_used_only_if_it_passes_its_trial(monkeypatch, capsys, fault):
    calls = []

    def compiled(function, *args):
        calls.append(args)
        return (fault or torch.clone)(function(*args))

    monkeypatch.setattr(fusing, "runs_on", lambda _: True)
    monkeypatch.setattr(torch, "compile", lambda function, **_: functools.partial(compiled, function))
    doubled, logits = fusing.fused(torch.mul), torch.randn(2, fusing.LEAST_VOCABULARY)
    logits[0, :2] = torch.tensor([torch.nan, -torch.inf])
    for _ in range(3):
        torch.testing.assert_close(doubled(logits, 2), logits * 2, equal_nan=True)
    assert len(calls) == (1 if fault else 4)
    assert capsys.readouterr().err.count("fused sampling failed its trial") == bool(fault)


def _noisy_as_on_a_gpu(scores, keys, min_p):
    seeds = torch.tensor([seed_for(*key) >> 1 for key in keys])
    return sampling._with_hashed_noise(scores, seeds, torch.arange(scores.shape[1])[None], math.log(min_p))


def _compare():
    torch._dynamo.config.error_on_recompile = True
    sampling._noisy = _noisy_as_on_a_gpu
    keys = Sampling(0.7, top_p=0.9, min_p=1e-4)
    for rows in (5, 2, 9):
        logits = 3 * torch.randn(rows, fusing.LEAST_VOCABULARY + 3).bfloat16()
        logits[0, 7], logits[1, :100], found = torch.nan, -torch.inf, []
        for fuses in (False, True):
            fusing.runs_on = lambda _, fuses=fuses: fuses
            tokens = sampling.choose(logits, [(0, row, 3) for row in range(rows)], keys)
            found.append((tokens, sampling._entropies(logits, 0.7)))
        assert found[0][0].tolist() == found[1][0].tolist()
        torch.testing.assert_close(found[0][1], found[1][1], equal_nan=True, rtol=1e-4, atol=0)
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == 4


@pytest.mark.slow
def test_real_kernels_give_the_same_tokens_and_are_compiled_once_for_any_rows():
    assert "failed its trial" not in on_ranks(1, _compare, timeout=400).succeeded().output
