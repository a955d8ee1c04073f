"""Attention in a pack whose prefixes are computed once, against its definition on whole documents."""

import numpy as np
import pytest
import torch
from plain_attention import by_definition
from reference import relative_error
from transformers import masking_utils

from stagerun.data.samples import Sample, join
from stagerun.models import attention
from stagerun.models.shared_prefixes import SharedPrefixes, without_repeats

# The tokens that a document has in common with the first, and its own. They take each path of the kernels.
DOCUMENTS = [(330, 0), (300, 40), (20, 300), (310, 290), (100, 1), (0, 7)]


@pytest.mark.parametrize(
    ("dtype", "window", "softcap"),
    [
        (torch.float32, None, None),
        (torch.bfloat16, None, None),
        (torch.float32, 50, None),
        (torch.float32, None, 2.0),
    ],
)
def test_the_output_and_every_gradient(dtype, window, softcap):
    torch.manual_seed(0)
    documents = [np.array([0] * common + [1 + row] * own) for row, (common, own) in enumerate(DOCUMENTS)]
    pack = join([Sample(it, it > 0, 0) for it in documents])
    computed, places, own = without_repeats(pack.sources, pack.lengths)
    shared = SharedPrefixes.of(places, pack.lengths, 3, 32, torch.device("cpu"))
    inputs = [torch.randn(1, heads, len(computed) + 3, 16).to(dtype).requires_grad_() for heads in (4, 2, 2)]
    rule = (
        masking_utils.sliding_window_causal_mask_function(window)
        if window
        else masking_utils.causal_mask_function
    )
    with attention.documents((*own, 3), shared=shared):
        mask = attention._pack_mask(rule, window)
        ours = attention._attend(None, *inputs, mask, scaling=0.2, softcap=softcap, sliding_window=window)[0]
    whole = by_definition(*(it[:, :, places] for it in inputs), None, pack.lengths, window, softcap=softcap)
    outputs, weights = (ours[:, :-3], whole[:, computed]), torch.randn(ours[:, :-3].shape)
    found, wanted = ((it, *torch.autograd.grad((it * weights).sum(), inputs)) for it in outputs)
    for actual, expected in zip(found, wanted, strict=True):
        assert relative_error(actual.double(), expected.double()) < (1e-4 if dtype.itemsize > 2 else 0.02)
