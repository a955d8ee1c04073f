"""Each kernel is compiled for each GPU through the product's own launches, and none is run."""

import re

import inference_kernels as kernels
import numpy as np
import pytest
import torch
import triton
from stand_in_driver import CARDS, StandInDriver

from stagerun.models.kernels import trial
from stagerun.models.kernels.inference import paged_attention
from stagerun.models.kernels.masks import Scoring
from stagerun.models.kv_cache import BatchLayout, DecodeBatch, KVCache, PromptChunk
from stagerun.models.quantization import matmul, on_gpu

DTYPES = {"bf16": torch.bfloat16, "fp32": torch.float32}
# sm_75 has no bf16. fp32 uses no matrix instructions on NVIDIA's cards, so the smallest stands for them all.
USUAL = [*((card, "bf16") for card in CARDS if card != "sm_75"), ("sm_75", "fp32"), ("gfx90a", "fp32")]
OTHERS = [(card, precision) for card in CARDS for precision in DTYPES if (card, precision) not in USUAL]
ATTENTION = {
    "llama": {},
    "gpt-oss": {"heads": (8, 1), "widths": (64, 64), "window": 128, "sinks": True},
    "gemma": {"heads": (2, 1), "widths": (256, 256), "window": 4096, "softcap": 50.0},
    "deepseek": {"heads": (2, 2), "widths": (192, 128)},
    "odd": {"heads": (71, 1), "widths": (24, 8)},
}
STACKED = ("fp8", "mxfp4")
_DRIVER = StandInDriver()


@pytest.fixture(scope="session", autouse=True)
def _stand_in(tmp_path_factory):
    triton.knobs.cache.dir = str(tmp_path_factory.mktemp("triton"))
    triton.knobs.compilation.listener = _DRIVER.note_binary
    triton.runtime.driver.set_active(_DRIVER)


@pytest.fixture
def driver(card, monkeypatch):
    """Trials launch all that they would. They pass, although the kernels write nothing."""
    monkeypatch.setattr(trial, "agrees", lambda name, compare, *_, **__: bool(compare()))
    _DRIVER.card, _DRIVER.launches = card, []
    return _DRIVER


def cases(names, everywhere):
    return [(*it, name) for name in names for it in (USUAL + OTHERS if name == everywhere else USUAL)]


def attend(dtype, chunks, heads=(8, 2), widths=(128, 128), window=0, softcap=None, sinks=False):
    """Each chunk is a start and a length."""
    chunks = [PromptChunk(slot, start, length, start + length) for slot, (start, length) in enumerate(chunks)]
    tokens, cache = sum(chunk.length for chunk in chunks), KVCache(16, 32768, 1, torch.device("cpu"))
    batch = DecodeBatch(cache, BatchLayout(chunks, np.zeros(tokens, int), np.zeros(0, int)))
    shapes = [(heads[0], widths[0]), (heads[1], widths[0]), (heads[1], widths[1])]
    states = [torch.zeros(1, tokens, count, width, dtype=dtype).transpose(1, 2) for count, width in shapes]
    scoring = Scoring(0.1, 0.0, softcap, torch.zeros(heads[0], dtype=dtype) if sinks else None)
    paged_attention.attend(batch, *states, window, scoring)


def project(weight, rows, dtype):
    input = torch.zeros(rows, weight.encoding.columns, dtype=dtype, requires_grad=True)
    if weight.values.ndim == 2:
        return matmul.linear(input, lambda: weight)
    return matmul.grouped_linear(input, lambda: weight, torch.tensor([0, rows]).int(), lambda: [0, rows])


def assert_fit(driver, precision):
    """Triton itself refuses a launch that needs more shared memory than the card has."""
    for launch in {launch.kernel: launch for launch in driver.launches}.values():
        binary = driver.binaries[launch.kernel]
        assert binary.shared_bytes <= CARDS[driver.card].shared_kb * 1024, launch.name
        # Without matrix instructions for bf16, the tiles that suit them do not fit in registers.
        if (driver.card, precision) == ("sm_75", "bf16"):
            continue
        # ptxas may spill a few registers by choice, to fit one more program on a multiprocessor.
        assert binary.spilled_bytes <= 16, launch.name
        instructions = re.findall(r"\b(?:w?g?mma[._]\S+|v_mfma\S+)", binary.assembly)
        if precision == "fp32":
            assert not [it for it in instructions if re.search("[tx]f32|f16", it)], launch.name
        elif launch.name == "_attend" or launch.arguments.get("input") is not None:
            assert any("bf16" in it for it in instructions), launch.name


@pytest.mark.parametrize(("card", "precision", "name"), cases(ATTENTION, everywhere="gpt-oss"))
def test_attention_fits_and_its_first_call_tries_every_specialisation(driver, precision, name):
    attend(DTYPES[precision], [(0, 1)], **ATTENTION[name])
    # The call's own launches come last, and there are at most three.
    tried = {launch.kernel for launch in driver.launches[:-3]}
    for chunks in ([(30000, 1)], [(5, 1)] * 16, [(900, 1), (0, 17), (64, 2030)]):
        attend(DTYPES[precision], chunks, **ATTENTION[name])
    assert {launch.kernel for launch in driver.launches} == tried and len(tried) == 3
    assert_fit(driver, precision)


@pytest.mark.parametrize(
    ("card", "precision", "name"), cases(kernels.FORMATS | kernels.UNPACKED_FORMATS, everywhere="gptq")
)
def test_a_packed_weight_fits_and_its_first_call_tries_every_specialisation(driver, precision, name):
    dtype, stack = DTYPES[precision], kernels.packed_stack(name, 2, rows=43)
    weight = stack if name in STACKED else stack.matrices(1)
    with torch.no_grad():
        project(weight, 1, dtype)
        tried = {launch.kernel for launch in driver.launches[:-1]}
        for rows in (2, 16, 17, 33, 256, 513):
            project(weight, rows, dtype)
    project(weight, 5, dtype).sum().backward()
    on_gpu.unpack(stack, dtype)
    assert {launch.kernel for launch in driver.launches} == tried and 1 <= len(tried) <= 3
    assert_fit(driver, precision)


@pytest.mark.parametrize("card", ["sm_90"])
def test_single_tokens_get_16_query_rows_and_a_long_context_is_split(driver):
    attend(torch.bfloat16, [(30000, 1)] * 8)
    _, singles, join = driver.launches[-3:]
    assert (singles.arguments["ROWS"], singles.grid, join.grid) == (16, (8, 2, 32), (8, 8, 1))


@pytest.mark.parametrize("card", ["sm_90"])
def test_what_a_graph_records_of_attention_depends_only_on_the_number_of_tokens(driver):
    def recorded(chunks):
        driver.launches.clear()
        attend(torch.bfloat16, chunks)
        return [
            (it.kernel, it.grid, [getattr(value, "shape", value) for value in it.arguments.values()])
            for it in driver.launches
        ]

    recorded([(0, 1)])
    assert recorded([(30000, 1)] * 8) == recorded([(3, 1), (0, 7)])
