"""Trains a tiny copy of every causal-LM and image-text type in transformers, against the plain model.

It rewrites docs/reference/architectures.md, and fails if any type is silently wrong.
"""

import argparse
import collections
import contextlib
import inspect
import json
import shutil
import sys
import tempfile
import textwrap
import warnings
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT / "tests/support"))

import ranks  # noqa: E402
import steps  # noqa: E402
import tiny  # noqa: E402
import torch  # noqa: E402
import transformers  # noqa: E402
from reference import Reference  # noqa: E402
from safetensors.torch import load_file  # noqa: E402
from transformers.models.auto.modeling_auto import (  # noqa: E402
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
)

from stagerun.common.errors import JobError  # noqa: E402
from stagerun.models import wrappers  # noqa: E402
from stagerun.models.cut import shrink  # noqa: E402
from stagerun.models.cut.refused import check_architecture  # noqa: E402
from stagerun.models.cut.selfcheck import noisy_model  # noqa: E402
from stagerun.models.cut.skeleton import meta_model  # noqa: E402
from stagerun.spec.job import unflatten  # noqa: E402

TYPES = list({**MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, **MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES})
DEPTH = 6
DEPTH_KEYS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers", "decoder_layers", "num_blocks")
ROWS = tiny.rows(5)
# What some default configs leave unset, or set against their own rules.
EXPERTS = {"n_routed_experts": 4, "num_experts_per_tok": 2, "n_shared_experts": 1}
GLM_VISION = {
    "rope_type": "default",
    "rope_theta": 1e4,
    "mrope_section": [8, 12, 12],
    "partial_rotary_factor": 0.5,
}
MISSING = {
    "glm46v": {"text_config": {"rope_parameters": GLM_VISION}},
    "glm4v": {"text_config": {"rope_parameters": GLM_VISION}},
    "glm4v_moe": {"text_config": {"rope_parameters": GLM_VISION, "head_dim": 128}},
    "deepseek_v2": EXPERTS,
    "dots1": EXPERTS,
    "dbrx": {
        "attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0},
        "d_model": 32,
        "ffn_config": {"hidden_size": 32},
    },
    "hunyuan_v1_dense": {"head_dim": 128},
    "hunyuan_v1_moe": {"head_dim": 128},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 16},
    "ministral": {"head_dim": 128},
    "nemotron": {"num_key_value_heads": 48},
}
OUTCOMES = (
    "Packed",
    "A document at a time",
    "Only with `parallel.pp=1`",
    "Refused",
    "SILENTLY WRONG",
    "No tiny copy ran in plain transformers",
)
TESTED_WITH_IMAGES = ("gemma3", "gemma4", "idefics3", "mistral3", "qwen2_5_vl", "qwen3_5", "qwen3_vl")
IMAGE_OUTCOMES = ("Tested", "Runs if it passes the self-check", "Lacks one of those, so expect a refusal")


def shallow(settings):
    depth = next((settings[key] for key in DEPTH_KEYS if type(settings.get(key)) is int), 0)
    for name, value in settings.items():
        if isinstance(value, dict):
            yield name, dict(shallow(value))
        elif depth > DEPTH and isinstance(value, list) and len(value) == depth:
            yield name, value[:DEPTH]
        elif name == "is_decoder":
            yield name, True
        else:
            yield name, DEPTH if name in DEPTH_KEYS and value == depth > DEPTH else value


def whole_noisy_model(config):
    """With the wrapper, where a job would run only the text model inside it."""
    if not (wrapper := wrappers.class_around(config)):
        return noisy_model(config)
    torch.manual_seed(0)
    model = wrapper._from_config(config, dtype=torch.float32)
    for parameter in model.parameters():
        parameter.data += 0.05 * torch.randn_like(parameter)
    return model


def stored_shapes(folder):
    files = folder.glob("model*.safetensors")
    return {key: tensor.shape for file in files for key, tensor in load_file(file).items()}


def save_tiny(kind, folder):
    """Returns whether some copy runs in plain transformers."""
    full = transformers.AutoConfig.for_model(kind, **MISSING.get(kind, {}))
    # The test tokenizer needs more room than the self-check's shrunken copies have.
    shrink._CEILINGS[next(iter(shrink._CEILINGS))] = 260
    for make in (lambda: type(full).from_dict(dict(shallow(full.to_dict()))), lambda: full):
        with contextlib.suppress(Exception):
            for config in shrink.shrunken(make()):
                with contextlib.suppress(Exception):
                    assert meta_model(config, torch.float32).num_parameters() < 150e6
                    whole_noisy_model(config).save_pretrained(folder)
                    tiny.tokenizer().save_pretrained(folder)
                    assert torch.tensor(Reference(folder).gradients(ROWS)[0]).isfinite()
                    return True
    return False


def outcome(kind, folder):
    try:
        runs = save_tiny(kind, folder / "model")
    except Exception:
        runs = False
    if not runs:
        return OUTCOMES[5], ""
    data = tiny.save_rows(folder / "rows.jsonl", ROWS)
    keys = steps.ONE_STEP | {"train__microbatches": 2, "data__micro_tokens": 64}
    # Plain transformers has no loss for an indexer.
    keys["train__indexer_loss"] = 0
    done = ranks.train(2, folder / "model", data, folder / "run", **keys)
    refusal = any(done.statuses) and done.output.strip().splitlines()[-1].replace(str(folder), "")
    if refusal:
        if not is_refused_before_the_queue(folder / "model"):
            refusal = f"NOT IN refused.py: {refusal}"
        shutil.rmtree(folder / "run", ignore_errors=True)
        if any(ranks.train(1, folder / "model", data, folder / "run", **keys).statuses):
            return OUTCOMES[3], refusal
    try:
        steps.assert_reference_step(folder / "model", ROWS, folder / "run", tolerance=1e-3)
        if not is_text_only(kind):
            assert stored_shapes(folder / "run/model") == stored_shapes(folder / "model"), "other tensors"
    except Exception as error:
        return OUTCOMES[4], repr(error)[:200]
    if refusal:
        return OUTCOMES[2], refusal
    assert not is_refused_before_the_queue(folder / "model"), f"{kind} runs, so take it out of refused.py."
    return OUTCOMES["a document at a time" in done.output], ""


def is_refused_before_the_queue(model):
    try:
        check_architecture("it", json.loads((model / "config.json").read_text()), unflatten({}), "train", 2)
    except JobError:
        return True
    return False


def is_text_only(kind):
    parts = transformers.CONFIG_MAPPING[kind].sub_configs
    takes_images = kind in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES and "text_config" in parts
    return not (takes_images or any(word in name for name in parts for word in ("vision", "audio", "vq")))


def page(found):
    text = {
        kind: result for kind, (result, _) in found.items() if is_text_only(kind) and result != OUTCOMES[5]
    }
    right = sum(result in OUTCOMES[:2] for result in text.values())
    groups = collections.defaultdict(list)
    for kind, (result, _) in sorted(found.items()):
        groups[result].append(kind + "*" * (not is_text_only(kind)))
    wrong = len(groups[OUTCOMES[4]]) or "No"
    method = (
        f"`python benchmarks/architectures.py` writes this page. For each of the {len(found)} causal-LM "
        f"and image-text types in transformers {transformers.__version__} it trains a tiny random copy, "
        f"mostly of {DEPTH} layers, "
        "for one step on two stages. It compares the loss and every gradient with the plain "
        "model's, to a relative error of 1e-3."
    )
    summary = (
        f"Of the {len(text)} text-only types whose copy runs in plain transformers, {right} are right "
        f"({right / len(text):.0%}). {wrong} types are silently wrong. A star marks a type that also takes "
        "images or sound, of which only text was tried. [Models](../models.md) explains the rest."
    )
    lines = ["# Architectures", "", textwrap.fill(method, 115), "", textwrap.fill(summary, 115), ""]
    lines += ["| Outcome | Count | Types |", "|---|---|---|"]
    rows = [
        f"| {name} | {len(groups[name])} | {', '.join(f'`{k}`' for k in groups[name])} |"
        for name in OUTCOMES
        if groups[name]
    ]
    return "\n".join(lines + rows) + "\n" + images_section({kind: it for kind, (it, _) in found.items()})


def with_images(kind, outcome):
    """By the interfaces that a job needs of a model and of its processor."""
    if kind in TESTED_WITH_IMAGES:
        return IMAGE_OUTCOMES[0]
    try:
        config = transformers.AutoConfig.for_model(kind, **MISSING.get(kind, {}))
        model = transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[type(config)]
        processor = transformers.PROCESSOR_MAPPING[type(config)]
        expands = processor.replace_image_token is not transformers.ProcessorMixin.replace_image_token
    except Exception:
        return IMAGE_OUTCOMES[2]
    takes_features = "mm_encoder_outputs" in inspect.signature(model.forward).parameters
    fits = expands and takes_features and wrappers.has_vision_tower(config) and not config.is_encoder_decoder
    return IMAGE_OUTCOMES[1 if fits and outcome in (OUTCOMES[0], OUTCOMES[5]) else 2]


def images_section(outcomes):
    groups = collections.defaultdict(list)
    for kind in sorted(MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES):
        if not is_text_only(kind):
            groups[with_images(kind, outcomes[kind])].append(f"`{kind}`")
    method = (
        "For [images](../images.md), a model must run packed, take a tower's features in place of pixels, "
        "and have a processor that expands a token for each image. The first row's types are tested against "
        "plain transformers. The others are sorted by their code, and were not run with images. At the start "
        "of each job the self-check tries a small copy on two images, and refuses the job if it differs."
    )
    lines = [
        "",
        "## Images",
        "",
        textwrap.fill(method, 115),
        "",
        "| With images | Count | Types |",
        "|---|---|---|",
    ]
    lines += [f"| {name} | {len(groups[name])} | {', '.join(groups[name])} |" for name in IMAGE_OUTCOMES]
    return "\n".join(lines) + "\n"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("types", nargs="*", help="try only these, and leave the page alone")
    chosen = parser.parse_args().types
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    found = {}
    for kind in chosen or TYPES:
        with tempfile.TemporaryDirectory() as scratch:
            found[kind] = outcome(kind, Path(scratch))
        print(kind, *found[kind], sep="\t", flush=True)
    if not chosen:
        (ROOT / "docs/reference/architectures.md").write_text(page(found))
    sys.exit(any(result == OUTCOMES[4] for result, _ in found.values()))


if __name__ == "__main__":
    main()
