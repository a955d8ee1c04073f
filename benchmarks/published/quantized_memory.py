"""The memory that a quantized model takes on two ranks, against its size on disk.

Each has a published model's shape, and random bytes for its weights. The mixtures of experts have 4 layers.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer
from transformers.core_model_loading import revert_weight_conversion

PEAK = "import os, resource; os.write(1, f'<peak {resource.getrusage(0).ru_maxrss / 1024}>'.encode())"
WORKER = f"from stagerun.apps.infer import main; main(); {PEAK}"
LLAMA_8B = {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
}
LLAMA_8B |= {"vocab_size": 128256, "num_hidden_layers": 32}
QWEN_30B = {"hidden_size": 2048, "num_experts": 128, "moe_intermediate_size": 768, "head_dim": 128}
QWEN_30B |= {"num_hidden_layers": 4}


def octets(*shape, below=256):
    return torch.randint(below, shape, dtype=torch.uint8)


def words(rows, columns):
    return octets(rows, 4 * columns).view(torch.int32)


def scales(*shape, dtype):
    return torch.full(shape, 1e-3, dtype=dtype)


def fp8(name, outputs, inputs):
    values = octets(outputs, inputs, below=100).view(torch.float8_e4m3fn)
    return {name: values, f"{name}_scale_inv": scales(outputs // 128, inputs // 128, dtype=torch.float32)}


def mxfp4(name, *shape):
    if len(shape) < 3:
        return None
    experts, inputs, outputs = shape
    powers = torch.full((experts, outputs, inputs // 32), 118, dtype=torch.uint8)
    return {f"{name}_blocks": octets(*powers.shape, 16), f"{name}_scales": powers}


def gptq(name, outputs, inputs):
    parts = {"qweight": words(inputs // 8, outputs), "qzeros": words(inputs // 128, outputs // 8)}
    parts["scales"] = scales(inputs // 128, outputs, dtype=torch.float16)
    return {name.replace("weight", part): tensor for part, tensor in parts.items()}


def compressed(name, outputs, inputs):
    if ".experts." not in name:
        return None
    parts = {"packed": words(outputs, inputs // 8), "shape": torch.tensor([outputs, inputs])}
    parts["scale"] = scales(outputs, inputs // 32, dtype=torch.bfloat16)
    return {f"{name}_{part}": tensor for part, tensor in parts.items()}


def bitsandbytes(name, outputs, inputs):
    from bitsandbytes.functional import quantize_4bit

    state = quantize_4bit(torch.randn(256, 64).bfloat16() / 50, compress_statistics=True, quant_type="nf4")[1]
    blocks, state.shape = outputs * inputs // 64, torch.Size((outputs, inputs))
    state.absmax, state.state2.absmax = octets(blocks), state.state2.absmax.repeat(blocks // 256)
    parts = {f"{name}.{part}": tensor.clone() for part, tensor in state.as_dict(packed=True).items()}
    return parts | {name: octets(outputs * inputs // 2, 1)}


INT4 = {"group_0": {"targets": ["Linear"], "weights": {"num_bits": 4, "group_size": 32}}}
MODELS = {
    "FP8 blocks": ("qwen3_moe", QWEN_30B, fp8, {"quant_method": "fp8", "weight_block_size": [128, 128]}),
    "MXFP4": ("gpt_oss", {"num_hidden_layers": 4, "num_local_experts": 32}, mxfp4, {"quant_method": "mxfp4"}),
    "GPTQ": ("llama", LLAMA_8B, gptq, {"quant_method": "gptq", "bits": 4, "group_size": 128}),
    "compressed-tensors": (
        "qwen3_moe",
        QWEN_30B,
        compressed,
        {"quant_method": "compressed-tensors", "format": "pack-quantized", "config_groups": INT4}
        | {"ignore": ["re:.*self_attn.*"]},
    ),
    "bitsandbytes": ("llama", LLAMA_8B, bitsandbytes, {"quant_method": "bitsandbytes", "load_in_4bit": True}),
}


def save(folder, family, sizes, pack, settings):
    config = AutoConfig.for_model(family, **sizes, dtype="bfloat16", quantization_config=settings)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    tensors = {}
    for name, like in revert_weight_conversion(model, model.state_dict()).items():
        packs = re.search(r"layers.*_proj(\.weight)?$", name)
        packed = packs and pack(name, *like.shape)
        tensors |= packed or {
            name: torch.randn(like.shape[-1]).div(50).bfloat16().expand(like.shape).contiguous()
        }
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config.save_pretrained(folder)
    AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M").save_pretrained(folder)


def run(*command):
    done = subprocess.run(command, env=os.environ | {"OMP_NUM_THREADS": "1"}, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stdout + done.stderr)
    return done.stdout


def summed_peaks(*arguments):
    return sum(map(float, re.findall(r"<peak ([\d.]+)>", run(sys.executable, *arguments))))


def measure(folder, precision, bare):
    keys = [f"model.name={folder}", f"model.precision={precision}", "device=cpu", "parallel.pp=2"]
    table = run(Path(sys.executable).with_name("stagerun"), "plan", "--infer", "-j", "2", *keys)
    planned = 1024 * sum(map(float, re.findall(r"M +([\d.]+)", table)))
    launcher = ["-m", "stagerun.apps.launcher", "--standalone", "--nproc-per-node=2", folder / "worker.py"]
    peaks = summed_peaks(*launcher, *keys, f"data.path={folder / 'rows.jsonl'}", f"out={folder / precision}")
    return peaks - 2 * bare, planned


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=MODELS)
    parser.add_argument("--precisions", nargs="+", default=["bf16", "fp32"])
    parser.add_argument("--save", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.save:
        return save(options.save, *MODELS[options.only])
    bare = summed_peaks("-c", f"import stagerun.apps.worker; {PEAK}")
    print(f"A bare import takes {bare:,.0f} MB.")
    for name in [options.only] if options.only else MODELS:
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch)
            # In a process of its own, since the ranks would inherit this one's peak.
            run(sys.executable, __file__, "--only", name, "--save", folder)
            (folder / "worker.py").write_text(WORKER)
            (folder / "rows.jsonl").write_text(
                json.dumps({"text": "One short row is enough to run it."}) + "\n"
            )
            disk = (folder / "model.safetensors").stat().st_size / 2**20
            for precision in options.precisions:
                held, planned = measure(folder, precision, bare)
                print(
                    f"{name:19} {precision}: {disk:6,.0f} MB on disk, {held:6,.0f} in memory "
                    f"({held / disk:.2f} times), {planned:6,.0f} planned",
                    flush=True,
                )


if __name__ == "__main__":
    main()
