"""Checkpoints in each published format, each with the plain model that it stands for.

compressed-tensors, bitsandbytes and auto-round (for GPTQ) pack their own. FP8, MXFP4 and ModelOpt's formats
are packed here, and transformers dequantizes them where it can on a CPU.
"""

import json
import re
import shutil

import torch
import transformers
from families import rewrite
from reference import load, own_class

FP8 = torch.float8_e4m3fn
_STAYS_PLAIN = re.compile(
    r"vis(ion|ual)|projector|\.gate\.|router|bias|conv1d|weights_proj|compressor|_hc\.|hc_"
)


def describe(folder, settings):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))


def fp8(full, folder, block=(16, 16), ending="_scale_inv", by_hand=False, **settings):
    """`block` is None for one scale a weight. A side of -1 is all of that side."""

    def pack(name, weight):
        sizes = [
            side if size < 0 else size
            for size, side in zip(block or (-1, -1), weight.shape[-2:], strict=True)
        ]
        values, plain = torch.empty_like(weight, dtype=FP8), torch.empty_like(weight)
        starts = [range(0, side, size) for side, size in zip(weight.shape[-2:], sizes, strict=True)]
        scales = torch.empty(*weight.shape[:-2], *map(len, starts))
        for i, row in enumerate(starts[0]):
            for j, column in enumerate(starts[1]):
                own = (..., slice(row, row + sizes[0]), slice(column, column + sizes[1]))
                scale = weight[own].abs().amax((-2, -1), keepdim=True) / 448
                values[own], scales[..., i, j] = (weight[own] / scale).to(FP8), scale[..., 0, 0]
                plain[own] = values[own].float() * scale
        stored = {name: values, name + ending: scales if block else scales.squeeze()}
        if settings.get("activation_scheme") == "static":
            stored[name.replace(".weight", ".activation_scale")] = torch.ones(())
        return stored, plain

    settings = {
        "quant_method": "fp8",
        "weight_block_size": block if block and min(block) > 0 else None,
    } | settings
    return _save(full, folder, pack, settings, None if by_hand else transformers.FineGrainedFP8Config)


def deepseek_v4(full, folder):
    """Powers of two as scales, named `scale`, and FP4 experts."""

    def pack(name, weight):
        rows, columns = weight.shape
        if ".experts." in name:
            values = torch.randint(-128, 128, (rows, columns // 2), dtype=torch.int8)
            powers = torch.randint(-6, -3, (rows, columns // 32))
        else:
            values, powers = (100 * weight).to(FP8), torch.randint(-8, -5, (rows // 8, columns // 8))
        scales = (2.0**powers).to(torch.float8_e8m0fnu)
        return {name: values, name.replace(".weight", ".scale"): scales}, None

    settings = {"quant_method": "fp8", "weight_block_size": [8, 8], "scale_fmt": "ue8m0"}
    return _save(full, folder, pack, settings, transformers.FineGrainedFP8Config)


def modelopt(full, folder, algorithm, in_config=True, experts_only=False):
    """As ModelOpt stores FP8 or NVFP4. With `experts_only`, the rest stays in DeepSeek-V4's FP8."""
    numbers = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    numbers = torch.cat([numbers, -numbers])

    def pack(name, weight):
        rows, columns = weight.shape
        stored = {name.replace(".weight", ".input_scale"): torch.rand(())}
        if experts_only and ".experts." not in name:
            values, scales = (128 * weight).to(FP8), torch.full((rows // 8, columns // 8), 1 / 128)
            scales = scales.to(torch.float8_e8m0fnu)
            return {name: values, name.replace(".weight", ".scale"): scales}, values.float() / 128
        if algorithm == "FP8":
            values = (weight / (scale := weight.abs().max() / 448)).to(FP8)
            return stored | {name: values, f"{name}_scale": scale}, values.float() * scale
        blocks, second = weight.view(rows, -1, 16), weight.abs().max() / (6 * 448)
        scales = (blocks.abs().amax(-1) / 6 / second).to(FP8)
        steps = scales.float()[..., None] * second
        codes = ((blocks / steps)[..., None] - numbers).abs().argmin(-1)
        pairs = codes.view(rows, -1, 2).to(torch.uint8)
        stored |= {
            name: pairs[..., 0] | pairs[..., 1] << 4,
            f"{name}_scale": scales,
            f"{name}_scale_2": second,
        }
        return stored, (numbers[codes] * steps).view(rows, columns)

    settings = {"quant_method": "modelopt", "quant_algo": algorithm, "ignore": ["lm_head"]}
    if experts_only:
        settings |= {"quant_method": "fp8", "quant_algo": "MIXED_PRECISION", "moe_quant_algo": algorithm}
        settings |= {"weight_block_size": [8, 8], "scale_fmt": "ue8m0", "group_size": 16}
    packed, plain = _save(full, folder, pack, settings if in_config else None)
    described = {"quant_algo": algorithm, "kv_cache_quant_algo": "FP8", "exclude_modules": ["lm_head"]}
    own_file = {"producer": {"name": "modelopt"}, "quantization": described}
    (packed / "hf_quant_config.json").write_text(json.dumps(own_file))
    return packed, plain


def mxfp4(full, folder):
    def pack(name, weight):
        if weight.ndim < 3:
            return {name: weight}, None
        experts, inputs, outputs = weight.shape
        blocks = torch.randint(0, 256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        scales = torch.randint(121, 124, blocks.shape[:3], dtype=torch.uint8)
        return {f"{name}_blocks": blocks, f"{name}_scales": scales}, None

    skipped = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
    settings = {"quant_method": "mxfp4", "modules_to_not_convert": skipped}
    return _save(full, folder, pack, settings, transformers.Mxfp4Config)


def gptq(full, folder, bits=4, group=16, desc_act=False, version=1):
    from auto_round_extension.torch import qlinear_torch, qlinear_torch_zp

    def pack(name, weight):
        outputs, inputs = weight.shape
        if outputs % 32:
            return {name: weight}, weight
        kind = (qlinear_torch_zp if version == 1 else qlinear_torch).QuantLinear
        layer = kind(bits, group, inputs, outputs, bias=False)
        linear = torch.nn.Linear(inputs, outputs, bias=False)
        linear.weight.data = weight
        scales = ((0.5 + torch.rand(outputs, len(layer.scales))) / 2**bits).half().float()
        layer.device = "cpu"
        zeros = torch.randint(-1, 2, scales.shape) + 2 ** (bits - 1)
        layer.pack(linear, scales, zeros, device="cpu")
        stored = {name.replace("weight", part): it.clone() for part, it in layer.state_dict().items()}
        groups = torch.arange(inputs) // layer.group_size
        values = (weight / scales[:, groups] + zeros[:, groups]).round().clamp(0, 2**bits - 1)
        # Its own layer can unpack only whole groups, in their order.
        if not inputs % layer.group_size:
            expected = layer.float()(torch.eye(inputs)).T
            assert torch.equal((values - zeros[:, groups]) * scales[:, groups], expected)
        if desc_act:
            # As in GPTQ, layers that have the same input have the same order.
            seed = torch.Generator().manual_seed(1000 * int(re.search(r"\d+", name)[0]) + inputs)
            groups = groups[torch.randperm(inputs, generator=seed)]
        plain = (values - zeros[:, groups]) * scales[:, groups]
        return stored | {name.replace("weight", "g_idx"): groups.int()}, plain

    settings = {"quant_method": "gptq", "bits": bits, "group_size": group, "desc_act": desc_act, "sym": False}
    return _save(full, folder, pack, settings | {"checkpoint_format": ("gptq", "gptq_v2")[version - 1]})


def compressed(full, folder, form, only="", by_hand=False, **weights):
    """`weights` are the format's own settings for them. `only` is in the name of each that it applies to."""
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    args = QuantizationArgs(**weights)
    scheme = QuantizationScheme(targets=["Linear"], weights=args, format=form)
    compressor = BaseCompressor.get_value_from_registry(form)

    def pack(name, weight):
        if only not in name:
            return {name: weight}, weight
        rows, columns = args.block_structure or (1, args.group_size or weight.shape[1])
        rows = len(weight) if args.strategy == "tensor" else rows
        weight = weight.bfloat16()
        padded = torch.nn.functional.pad(weight, (0, -weight.shape[1] % columns, 0, -len(weight) % rows))
        blocks = padded.unflatten(1, (-1, columns)).unflatten(0, (-1, rows))
        state = {"weight": weight}
        if args.strategy == "tensor_group":
            state["weight_global_scale"] = generate_gparam(weight.min(), weight.max())
        ends = blocks.amin((1, 3)), blocks.amax((1, 3))
        scales, zeros = calculate_qparams(*ends, args, state.get("weight_global_scale"))
        state |= {"weight_scale": scales.flatten() if args.strategy == "tensor" else scales}
        state |= {} if args.symmetric else {"weight_zero_point": zeros}
        stored = compressor.compress(state, scheme)
        plain = compressor.decompress(stored, scheme)["weight"].float()
        if stored.get("weight", weight).dtype == FP8 and ".experts." in name:
            wide = stored | {"weight_scale": stored["weight_scale"].float()}
            plain = compressor.decompress(wide, scheme)["weight"]
        return {name.replace("weight", part): tensor for part, tensor in stored.items()}, plain

    settings = {"quant_method": "compressed-tensors", "format": form, "quantization_status": "compressed"}
    settings |= {"config_groups": {"group_0": scheme.model_dump(mode="json")}, "ignore": ["lm_head"]}
    if only:
        settings["ignore"].append(f"re:(?!.*{only}).*")
    return _save(full, folder, pack, settings, None if by_hand else transformers.CompressedTensorsConfig)


def llama4_fp8(full, folder):
    """A linear layer for each expert, which transformers has no rule for."""
    split = shutil.copytree(full, folder / "split")

    def by_expert(name, stack):
        if ".experts." not in name:
            return {name: stack}
        module, _, leaf = name.rpartition(".")
        parts = ["gate", "up"] if leaf == "gate_up_proj" else ["down"]
        return {
            f"{module}.{number}.{part}_proj.weight": matrix.T
            for number, expert in enumerate(stack)
            for part, matrix in zip(parts, expert.chunk(len(parts), 1), strict=True)
        }

    rewrite(split, by_expert)
    weights = {"num_bits": 8, "type": "float", "strategy": "channel"}
    packed, plain = compressed(split, folder, "float-quantized", ".experts.", by_hand=True, **weights)
    experts = {}
    rewrite(plain, lambda name, it: experts.update({name: it.T}) or {} if ".experts." in name else {name: it})

    def stacks(name, tensor):
        if not name.endswith(".router.weight"):
            return {name: tensor}
        module = name.replace("router.weight", "experts")
        gate, up, down = (
            torch.stack([experts[f"{module}.{number}.{part}_proj.weight"] for number in range(len(tensor))])
            for part in ("gate", "up", "down")
        )
        return {name: tensor, f"{module}.gate_up_proj": torch.cat([gate, up], 2), f"{module}.down_proj": down}

    rewrite(plain, stacks)
    return packed, plain


def bitsandbytes(full, folder, kind="nf4", nested=True):
    settings = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type=kind, bnb_4bit_use_double_quant=nested
    )
    packed = shutil.copytree(full, folder / "packed")
    model_class = own_class(transformers.AutoConfig.from_pretrained(full))
    model_class.from_pretrained(full, quantization_config=settings, device_map="cpu").save_pretrained(packed)
    dequantized = load(packed, device_map="cpu").dequantize()
    plain = load(full)
    for name, module in plain.named_modules():
        if isinstance(module, transformers.Conv1D):
            own = dequantized.get_submodule(name)
            own.weight.data = own.weight.T
    return packed, _save_plain(plain, dequantized, shutil.copytree(full, folder / "plain"))


def _save(full, folder, pack, settings, transformers_config=None):
    """`pack` gives a weight's stored tensors, and the plain weight for where transformers cannot."""
    torch.manual_seed(0)
    packed, plain = shutil.copytree(full, folder / "packed"), shutil.copytree(full, folder / "plain")
    by_hand = {}

    def change(name, tensor):
        if (
            tensor.ndim < 2
            or not tensor.is_floating_point()
            or not re.search(r"\.\d+\.", name)
            or _STAYS_PLAIN.search(name)
        ):
            return {name: tensor}
        stored, by_hand[name] = pack(name, tensor.float())
        return stored if len(stored) > 1 else {name: tensor}

    rewrite(packed, change)
    describe(packed, settings)
    if not transformers_config:
        rewrite(plain, lambda name, tensor: {name: by_hand.get(name, tensor)})
        return packed, plain
    dequantized = load(packed, quantization_config=transformers_config(dequantize=True))
    return packed, _save_plain(load(full), dequantized, plain)


def _save_plain(plain, dequantized, folder):
    tensors = dequantized.state_dict()
    plain.load_state_dict({name: tensors[name] for name in plain.state_dict()})
    plain.save_pretrained(folder)
    return folder
