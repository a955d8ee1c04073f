"""An export that takes a few experts at a time writes what one of whole layers does."""

import families
import published
import pytest
import quantized_files
import torch
from bitsandbytes.functional import quantize_4bit
from largest import Largest
from ranks import train
from reference import assert_close, weights
from safetensors.torch import load_file, save_file
from steps import ONE_STEP

from stagerun.cli.main import main as stagerun
from stagerun.models.quantization import bnb
from stagerun.models.weights.export import merging
from stagerun.models.weights.files import StoredTensor, tensors_in
from stagerun.storage.hub import Repo

slow = pytest.mark.slow
LORA = {"model__lora__rank": 2, "model__lora__targets": "all"}
# Its stacks are square, so their shapes do not tell which way round they are stored.
SQUARE = {"moe_intermediate_size": 16}


def stored(folder):
    return {key: it for file in folder.glob("*.safetensors") for key, it in load_file(file).items()}


def assert_same_files(folder, other):
    torch.testing.assert_close(stored(folder), stored(other), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("family", "pack"),
    [
        ("qwen3_moe", None),
        pytest.param("gpt_oss", quantized_files.mxfp4, marks=slow),
        pytest.param("qwen3_vl_moe", None, marks=slow),
        pytest.param("llama4", quantized_files.llama4_fp8, marks=slow),
    ],
)
def test_a_merge_holds_one_expert_at_a_time(data, tmp_path, out, monkeypatch, family, pack):
    model = plain = families.save(tmp_path / "model", family)
    if pack:
        model, plain = pack(model, tmp_path)
    train(1, model, data, out, **ONE_STEP | LORA).succeeded()
    stagerun(["export", "--merge", str(out), str(tmp_path / "whole")])
    monkeypatch.setattr(merging, "VALUES_IN_A_RUN", 1)
    with Largest(torch.float32, axes=3) as largest:
        stagerun(["export", "--merge", str(out / "model"), str(tmp_path / "runs")])
    assert_same_files(tmp_path / "runs", tmp_path / "whole")
    merged = weights(tmp_path / "runs")
    assert largest.values == max(it[0].numel() for name, it in merged.items() if ".experts." in name)
    expected = published.with_adapter(plain, out / "model").model.merge_and_unload()
    assert_close(merged, {name: it.detach() for name, it in expected.named_parameters()}, 1e-5)


@slow
def test_ranks_merge_their_shares_in_runs(data, tmp_path, out):
    model = families.save(tmp_path / "model", "gpt_oss", torch.bfloat16)
    keys = {"model__lora__merge": True, "model__precision": "fp32", "parallel__ep": 2}
    train(2, model, data, out, **ONE_STEP | LORA | keys, before=_in_runs_of_one).succeeded()
    stagerun(["export", "--merge", str(out), str(tmp_path / "whole")])
    assert_same_files(out / "merged", tmp_path / "whole")


def _in_runs_of_one():
    merging.VALUES_IN_A_RUN = 1


@slow
@pytest.mark.parametrize(("family", "changes"), [("qwen3_moe", {}), ("qwen3_vl_moe", SQUARE)])
def test_a_checkpoint_of_shares_is_exported_share_by_share(data, tmp_path, out, family, changes):
    model = families.save(tmp_path / "model", family, **changes)
    train(1, model, data, tmp_path / "plain", **ONE_STEP).succeeded()
    train(2, model, data, out, **ONE_STEP, parallel__ep=2).succeeded()
    with Largest(torch.float32, axes=3) as largest:
        stagerun(["export", str(out), str(tmp_path / "exported")])
    assert_same_files(tmp_path / "exported", out / "model")
    assert_close(stored(out / "model"), stored(tmp_path / "plain/model"))
    assert largest.values <= max(it.numel() for it in weights(model).values() if it.ndim == 3) // 2


@pytest.mark.parametrize(("nested", "rows"), [(False, 6), (True, 6), (True, 5)])
def test_some_experts_of_a_bitsandbytes_stack_are_read_alone(tmp_path, monkeypatch, nested, rows):
    stack = torch.randn(4, rows, 32, generator=torch.Generator().manual_seed(0))
    values, state = quantize_4bit(stack, blocksize=64, quant_type="nf4", compress_statistics=nested)
    parts = {f"stack.{name}": it for name, it in state.as_dict(packed=True).items()}
    save_file({"stack": values} | parts, tmp_path / "model.safetensors")
    weight = bnb.take_weights("m", tensors_in(Repo(str(tmp_path)), "model.safetensors"), None)["stack"]
    whole, read, index = weight[...], [], StoredTensor.__getitem__
    monkeypatch.setattr(StoredTensor, "__getitem__", lambda *args: read.append(index(*args)) or read[-1])
    assert torch.equal(weight.read_some(slice(2, 4), 4).unpack_in_blocks(torch.float32), whole[2:])
    with pytest.raises(ValueError, match="4 experts, not 2"):
        weight.read_some(slice(0, 1), 2)
    # With an odd number of rows, a block spans two experts.
    assert max(len(it) for it in read if it.ndim == 2) == len(values) // (1 if rows % 2 else 2)
