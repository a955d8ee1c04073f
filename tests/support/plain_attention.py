"""Attention as it is defined: one whole matrix of scores for a pack, in fp64."""

import torch
from reference import relative_error
from transformers import masking_utils

from stagerun.models import attention


def through_stagerun(q, k, v, sinks, lengths, window=None, chunk=None, softcap=None, dropout=0.0):
    """Called as a model's forward would call it."""
    rule = masking_utils.causal_mask_function
    if window:
        rule = masking_utils.sliding_window_causal_mask_function(window)
    if chunk:
        rule = masking_utils.chunked_causal_mask_function(chunk, torch.zeros(1, dtype=int, device=q.device))
    with attention.documents(lengths):
        mask = attention._pack_mask(rule, window or chunk, device=q.device)
        options = {"softcap": softcap, "s_aux": sinks, "sliding_window": window, "dropout": dropout}
        return attention._attend(None, q, k, v, mask, scaling=0.2, **options)[0]


def by_definition(q, k, v, sinks, lengths, window=None, chunk=None, softcap=None):
    documents = torch.cat([torch.full([length], number) for number, length in enumerate(lengths)])
    positions = torch.cat([torch.arange(length) for length in lengths])
    back = positions[:, None] - positions
    seen = (documents[:, None] == documents) & (back >= 0)
    if window:
        seen &= back < window
    if chunk:
        seen &= positions[:, None] // chunk == positions // chunk
    k, v = (it.double().repeat_interleave(q.shape[1] // k.shape[1], 1) for it in (k, v))
    scores = 0.2 * q.double() @ k.mT
    if softcap:
        scores = softcap * (scores / softcap).tanh()
    weights = scores.exp() * seen.to(q.device)
    totals = weights.sum(-1, keepdim=True)
    if sinks is not None:
        totals = totals + sinks.double().exp()[:, None, None]
    return (weights / totals @ v).transpose(1, 2)


def assert_right(lengths, device, dtype, heads=(4, 2), widths=(16, 16), sinks=False, **options):
    """The output and every gradient."""
    torch.manual_seed(0)
    shapes = [(heads[0], widths[0]), (heads[1], widths[0]), (heads[1], widths[1])]
    inputs = [torch.randn(1, count, sum(lengths), width) for count, width in shapes]
    inputs += [torch.randn(heads[0])] if sinks else []
    inputs = [it.to(device, dtype).requires_grad_() for it in inputs]
    arguments = (*inputs[:3], inputs[3] if sinks else None, tuple(lengths))
    outputs = through_stagerun(*arguments, **options), by_definition(*arguments, **options)
    weights = torch.randn(outputs[0].shape, device=device)
    ours, theirs = ((it, *torch.autograd.grad((it * weights).sum(), inputs)) for it in outputs)
    for actual, expected in zip(ours, theirs, strict=True):
        # A document of one token has no gradient for its query or key.
        if expected.norm() > 1e-6:
            assert relative_error(actual.double(), expected.double()) < (1e-4 if dtype.itemsize > 2 else 0.02)


def assert_one_dropout(device, dtype):
    """The output is linear in the values, so this holds only if both passes drop the same weights."""
    torch.manual_seed(0)
    q, k, v = (torch.randn(1, heads, 90, 64).to(device, dtype).requires_grad_() for heads in (4, 2, 2))
    output = through_stagerun(q, k, v, None, (70, 20), dropout=0.3)
    square = output.float().square().sum()
    (gradient,) = torch.autograd.grad(square, v)
    assert abs((v.float() * gradient).sum() / (2 * square) - 1) < 0.01
    assert relative_error(output.double(), by_definition(q, k, v, None, (70, 20))) > 0.2
