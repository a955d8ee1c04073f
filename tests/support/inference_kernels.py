"""The kernels of inference against their definitions, on any device."""

import numpy as np
import torch

from stagerun.models.kernels.masks import Scoring
from stagerun.models.kv_cache import BatchLayout, DecodeBatch, KVCache, PromptChunk, blocks_for
from stagerun.models.quantization.packed import Encoding, PackedWeight

ATTENTION = {
    "grouped": {"heads": (8, 2), "widths": (128, 128)},
    "odd": {"heads": (9, 3), "widths": (24, 8)},
    "window": {"window": 21},
    "softcap": {"softcap": 2.0, "window": 40, "widths": (256, 256)},
    "sinks": {"sinks": True, "heads": (8, 1)},
    "narrower-values": {"heads": (2, 2), "widths": (192, 128)},
}
# Contexts that a GPU splits over programs, beside one so short that some of its splits are empty.
_LONG = ((1, 2, 545), (1, 1, 1), (1, 18, 1))
LONG_ATTENTION = {
    "split": {"heads": (2, 1), "pieces": _LONG},
    "split-window-sinks": {"heads": (2, 1), "window": 512, "sinks": True, "pieces": _LONG},
}
# The tokens that each of three rows adds, batch by batch.
_PIECES = ((1, 37, 150), (1, 1, 19), (1, 1, 1), (15, 0, 1), (0, 16, 3))


def assert_attention(
    attend, device, dtype, heads=(4, 2), widths=(64, 64), window=0, softcap=None, sinks=False, pieces=_PIECES
):
    """The blocks are in no order, and begin full of NaN."""
    torch.manual_seed(0)
    lengths = np.sum(pieces, 0).tolist()
    shapes = [(heads[0], widths[0]), (heads[1], widths[0]), (heads[1], widths[1])]
    rows = [[torch.randn(count, length, width).to(dtype) for count, width in shapes] for length in lengths]
    sinks = torch.randn(heads[0]).to(dtype) if sinks else None
    scoring = Scoring(widths[0] ** -0.5, 0.0, softcap, None if sinks is None else sinks.to(device))
    wanted = [_by_definition(*row, window, scoring._replace(sinks=sinks)) for row in rows]
    each = blocks_for(max(lengths))
    cache = KVCache(len(rows), max(lengths), len(rows) * each, torch.device(device))
    cache.table[:-1] = 1 + torch.randperm(cache.blocks).view(-1, each)
    cache.add_layer(*(it[None].to(device) for it in rows[0][1:]), window)
    for held in cache.layers[0]:
        held.fill_(torch.nan)
    for starts, sizes in zip(np.cumsum([[0] * 3, *pieces], 0).tolist(), pieces, strict=False):
        chunks = [PromptChunk(slot, starts[slot], size, 0) for slot, size in enumerate(sizes) if size]
        chunks.sort(key=lambda chunk: chunk.length > 1)
        spans = [(slot, slice(start, start + length)) for slot, start, length, _ in chunks]
        states = [torch.cat([rows[slot][kind][:, span] for slot, span in spans], 1) for kind in range(3)]
        batch = DecodeBatch(cache, BatchLayout(chunks, np.zeros(sum(sizes), int), np.zeros(0, int), None, 15))
        output = attend(batch, *(it[None].to(device) for it in states), window, scoring)
        expected = torch.cat([wanted[slot][span] for slot, span in spans])[None]
        tolerance = 2e-5 if dtype == torch.float32 else 0.03
        assert output.dtype == dtype and output.is_contiguous()
        torch.testing.assert_close(output.cpu().double(), expected, atol=tolerance, rtol=0)


def _by_definition(q, k, v, window, scoring):
    q, k, v = (it.double().repeat_interleave(len(q) // len(it), 0) for it in (q, k, v))
    scores, at = q @ k.mT * scoring.scale, torch.arange(q.shape[1])
    if scoring.softcap:
        scores = scoring.softcap * torch.tanh(scores / scoring.softcap)
    weights = scores.exp() * (at <= at[:, None]) * (at > at[:, None] - (window or len(at)))
    total = weights.sum(2, keepdim=True)
    if scoring.sinks is not None:
        total += scoring.sinks.double().exp()[:, None, None]
    return (weights / total @ v).transpose(0, 1)


# The encoding, the scales' dtype, and further parts.
FORMATS = {
    "gptq": (Encoding("uint4", 384, 128, rounding=torch.float16), torch.float16, ["zeros"]),
    "symmetric": (Encoding("uint4", 160, 32, 8, torch.bfloat16), torch.bfloat16, []),
    "int8": (Encoding("int8", 176, 176), torch.float32, []),
    "fp8": (Encoding("e4m3", 320, 128), torch.float32, []),
    "e5m2": (Encoding("e5m2", 64, 64), torch.float32, []),
    "mxfp4": (Encoding("e2m1", 96, 32), torch.uint8, []),
    "nvfp4": (Encoding("e2m1", 144, 16), torch.float8_e4m3fn, ["scale_divisors"]),
    "nf4": (Encoding("nf4", 192, 64), torch.float32, []),
}
# These are always unpacked before they multiply.
UNPACKED_FORMATS = {
    "desc-act": (Encoding("uint4", 640, 128), torch.float16, ["zeros", "groups"]),
    "awq-divisors": (Encoding("uint4", 256, 64), torch.float16, ["zeros", "divisors"]),
    "two-bits": (Encoding("uint2", 531, 12, 2), torch.float16, []),
}


def packed_stack(name, matrices, device="cpu", rows=42):
    torch.manual_seed(0)
    encoding, scale_dtype, others = (FORMATS | UNPACKED_FORMATS)[name]
    shape, groups = (matrices, rows), -(-encoding.columns // encoding.group)
    row_bytes = -(-encoding.columns * encoding.bits // 8)
    parts = {"values": torch.randint(256, (*shape, row_bytes), dtype=torch.uint8)}
    if encoding.code in ("e4m3", "e5m2"):
        parts["values"] &= 0xF7
    # Some are so small that fp16 rounds them coarsely.
    powers = torch.randint(-18, -2, (*shape, 1)).expand(*shape, groups)
    if scale_dtype == torch.uint8:
        parts["scales"] = (127 + powers).to(scale_dtype)
    else:
        parts["scales"] = ((1 + torch.rand(*shape, groups)) * 2.0**powers).to(scale_dtype)
    if "zeros" in others:
        parts["zeros"] = torch.randint(16, (*shape, groups), dtype=torch.uint8)
    if "scale_divisors" in others:
        parts["scale_divisors"] = 1 + torch.rand(*shape, 1)
    if "groups" in others:
        parts["groups"] = torch.randint(groups, (matrices, 1, encoding.columns), dtype=torch.int32)
    if "divisors" in others:
        parts["divisors"] = 1 + torch.rand(matrices, 1, encoding.columns)
    return PackedWeight(encoding, {name: part.to(device) for name, part in parts.items()})


def assert_unpacking(unpack, device, dtype, name):
    """To the last bit. Each format's plain unpacking has tests of its own."""
    stack, plain = packed_stack(name, 2, device), packed_stack(name, 2).unpack(dtype)
    torch.testing.assert_close(unpack(stack, dtype).cpu(), plain, rtol=0, atol=0)
    torch.testing.assert_close(
        unpack(stack.matrices(1).transposed(), dtype).cpu(), plain[1].T, rtol=0, atol=0
    )


def assert_packed_product(multiply, device, dtype, name, counts):
    """With several counts of rows, the weight is a stack."""
    stack = packed_stack(name, len(counts))
    input = torch.randn(sum(counts), stack.encoding.columns).to(dtype)
    pairs = zip(input.double().split(counts), stack.unpack(dtype).double(), strict=True)
    wanted, sizes = (
        torch.cat(it)
        for it in zip(*((x @ w.T, w.norm(dim=1).expand(len(x), -1)) for x, w in pairs), strict=True)
    )
    stack = packed_stack(name, len(counts), device)
    ends = torch.tensor(counts).cumsum(0).int().to(device)
    output = multiply(input.to(device), *((stack, ends) if len(counts) > 1 else (stack.matrices(0), None)))
    assert output.dtype == dtype
    assert ((output.cpu() - wanted).abs() <= (1e-5 if dtype == torch.float32 else 0.02) * sizes).all()
