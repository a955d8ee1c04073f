"""Stand-ins for torch's flash kernel, which has no CPU version, so that the code around it can run there."""

import contextlib
from unittest import mock

import torch

from stagerun.models.kernels import trial, varlen


def _weights(q, k, ends, scale, left):
    places = torch.arange(len(q))
    documents, back = torch.bucketize(places, ends, right=True), places[:, None] - places
    seen = (documents[:, None] == documents) & (back >= 0) & (back <= (left if left >= 0 else len(q)))
    return (scale * q.transpose(0, 1) @ k.permute(1, 2, 0)).masked_fill(~seen, -torch.inf).softmax(-1)


def _ungrouped(q, *tensors):
    return [it.float().repeat_interleave(q.shape[1] // it.shape[1], 1) for it in (q, *tensors)]


def _check(q, v, ends, longest, causal, right):
    assert q.shape[2] == v.shape[2] and q.shape[2] % 8 == 0 and q.dtype == torch.bfloat16
    assert ends.dtype == torch.int32 and longest == ends.diff().max() and ends[-1] == len(q)
    assert causal and right == 0


def _dropout(weights, rate, state, unused):
    """NVIDIA's kernel has its seed and offset in one tensor, and AMD's in two."""
    if not rate:
        return 1
    seed, offset = (state.item(), unused.item()) if torch.version.hip else state.tolist()
    generator = torch.Generator().manual_seed(seed + offset)
    return (torch.rand(weights.shape, generator=generator) >= rate) / (1 - rate)


def _forward(q, k, v, ends, _, longest, __, dropout, causal, debug, **options):
    _check(q, v, ends, longest, causal, options.get("window_size_right", 0))
    numbers = torch.randint(2**20, [2]) if dropout else torch.zeros(2, dtype=int)
    if torch.version.hip:
        states, logsumexp = [it.clone() for it in numbers], torch.zeros(len(ends) - 1, q.shape[1], longest)
    else:
        states = numbers.to(torch.uint64), torch.zeros((), dtype=torch.uint64)
        logsumexp = torch.zeros(q.shape[1], len(q))
    wide_q, k, v = _ungrouped(q, k, v)
    weights = _weights(wide_q, k, ends, options["scale"], options.get("window_size_left", -1))
    output = torch.einsum("hqk,khd->qhd", weights * _dropout(weights, dropout, *states), v)
    return output.to(q.dtype).contiguous(), logsumexp, *states, torch.zeros(0)


def _backward(
    gradient, q, k, v, output, logsumexp, ends, _, longest, __, dropout, causal, *states, **options
):
    _check(q, v, ends, longest, causal, options.get("window_size_right", 0))
    wide_q, wide_k, wide_v, gradient = _ungrouped(q, k, v, gradient)
    weights = _weights(wide_q, wide_k, ends, options["scale"], options.get("window_size_left", -1))
    kept = _dropout(weights, dropout, *states)
    to_weights = torch.einsum("qhd,khd->hqk", gradient, wide_v) * kept
    to_scores = options["scale"] * weights * (to_weights - (weights * to_weights).sum(-1, keepdim=True))
    to_q = torch.einsum("hqk,khd->qhd", to_scores, wide_k)
    to_k, to_v = (
        torch.einsum("hqk,qhd->khd", *pair).unflatten(1, (k.shape[1], -1)).sum(2)
        for pair in ((to_scores, wide_q), (weights * kept, gradient))
    )
    return tuple(it.to(q.dtype).contiguous() for it in (to_q, to_k, to_v))


@contextlib.contextmanager
def flash_on_cpu(forward=_forward, backward=_backward):
    library = torch.library.Library("aten", "IMPL")
    library.impl("_flash_attention_forward", forward, "CPU")
    library.impl("_flash_attention_backward", backward, "CPU")
    trial.first_to_pass.cache_clear()
    try:
        with mock.patch.object(varlen, "runs_on", lambda device: True):
            yield
    finally:
        library._destroy()
        trial.first_to_pass.cache_clear()
