"""`make test-kernels` runs these with Triton on the path, and without the conftest above this folder."""

import os

import pytest

os.environ |= {"OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1"}
pytest.register_assert_rewrite("inference_kernels")

import torch  # noqa: E402

from stagerun.models.kernels.inference import paged_attention  # noqa: E402
from stagerun.models.quantization import on_gpu  # noqa: E402


@pytest.fixture(autouse=True)
def _as_on_a_gpu(monkeypatch):
    """Tensors say that they are on a GPU, where no kernel has been tried yet."""
    monkeypatch.setattr(torch.Tensor, "is_cuda", True)
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    monkeypatch.setattr(on_gpu, "_passed", {})
    paged_attention._triton_works.cache_clear()
