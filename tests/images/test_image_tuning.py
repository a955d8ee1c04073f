"""Adapters, resumes and exports of runs on rows with images."""

import functools
import shutil

import pytest
import torch
from faults import at_step, send
from plain_vision import PlainVision, assert_replies, assert_step, gradients_of, one_step, part_of
from published import _noise, start_from_noise
from ranks import metrics, train
from reference import assert_close, load, weights
from runs import figures
from safetensors.torch import load_file
from steps import LR
from transformers import AutoModelForImageTextToText
from vision_models import chats, picture, save_chats

from stagerun.cli.main import main as stagerun

STAGES = {"parallel__pp": 2}
# Three steps an epoch or so, with AdamW.
EPOCHS = {"data__micro_tokens": 128, "train__microbatches": 2, "train__epochs": 2, "train__lr": 1e-2}


def opened(folder):
    model, report = AutoModelForImageTextToText.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    return model


@pytest.mark.parametrize(
    ("family", "keys", "adapted"),
    [
        ("smolvlm", STAGES, {"text"}),
        ("gemma3", {"parallel__pp": 1, "parallel__shard": True}, {"text"}),
        ("smolvlm", STAGES | {"model__lora__targets": "all-linear,vision,projector"}, None),
        ("qwen3_vl", {"parallel__cut": "1,3", "model__lora__targets": "all-linear,vision,projector"}, None),
    ],
    ids=["smolvlm", "gemma3", "smolvlm-tower", "qwen3_vl-tower"],
)
def test_an_adapter_has_pefts_gradients_and_replies(
    vision_model, image_chats, image_prompts, tmp_path, out, family, keys, adapted
):
    model, keys = vision_model(family), one_step() | STAGES | keys | {"model__lora__rank": 3, "train__lr": 1}
    train(2, model, image_chats, out, start_from_noise, **keys, model__lora__merge=True).succeeded()
    plain = PlainVision(out / "model", image_chats, load(model)).with_adapter(out / "model")
    assert_replies(plain, out / "model", image_prompts, tmp_path / "replies", most=3)
    merged = PlainVision(out / "merged", image_chats, opened(out / "merged"))
    assert merged.loss(chats()).item() == pytest.approx(plain.loss(chats()).item(), rel=1e-4)

    matrices = {name: it for name, it in plain.model.named_parameters() if ".lora_" in name}
    assert set(map(part_of, matrices)) == (adapted or {"text", "vision", "projector"})
    stored = load_file(out / "model/adapter_model.safetensors")
    assert stored.keys() == {name.replace(".default.", ".") for name in matrices}
    steps = {name: _noise(it.shape) - it.detach() for name, it in matrices.items()}
    for matrix in matrices.values():
        matrix.data = _noise(matrix.shape)
    assert_close(steps, gradients_of(plain, loss := plain.loss(chats())), 3e-4)
    assert metrics(out)[0]["loss"] == pytest.approx(loss.item(), rel=1e-5)


def test_a_projector_trains_in_full_beside_an_adapter(vision_model, image_chats, out):
    model, keys = vision_model("mistral3"), {"model__lora__rank": 3, "model__unfreeze": "projector"}
    train(2, model, image_chats, out, **one_step() | STAGES | keys, model__lora__merge=True).succeeded()
    # An adapter starts as no change, so the projector's first gradient is the base model's.
    plain = PlainVision(model, image_chats).train_only("projector")
    gradients = gradients_of(plain, plain.loss(chats()))
    before, after = weights(model), weights(out / "merged")
    assert_close({name: (before[name] - after[name]) / LR for name in gradients}, gradients)
    in_peft = PlainVision(model, image_chats).with_adapter(out / "model").model.merge_and_unload()
    assert_close({name: it.detach() for name, it in in_peft.named_parameters()}, after)


@pytest.mark.parametrize("family", ["smolvlm", "qwen2_5_vl"])
def test_a_bound_on_pixels_holds_in_training_and_in_the_export(
    vision_model, image_chats, image_prompts, tmp_path, out, family
):
    model = vision_model(family)
    train(1, model, image_chats, out, **one_step(), data__image_pixels=400).succeeded()
    usual, bounded = PlainVision(model, image_chats), PlainVision(out / "model", image_chats, load(model))
    sizes = [it.inputs(chats()[0])["pixel_values"].numel() for it in (usual, bounded)]
    # Qwen repeats an image as two frames, and SmolVLM adds a thumbnail to the tiles.
    assert sizes[1] <= 2 * 3 * 400 < sizes[0]
    assert_step(model, image_chats, out, plain=bounded)
    assert_replies(bounded, model, image_prompts, tmp_path / "replies", 1, most=3, data__image_pixels=400)


@pytest.mark.parametrize(
    ("family", "keys"), [("smolvlm", {}), ("qwen3_vl", {"model__unfreeze": "vision,projector"})]
)
def test_a_resume_is_exact_and_the_export_gives_the_same_replies(
    vision_model, image_chats, image_prompts, tmp_path, out, family, keys
):
    run = functools.partial(train, 2, vision_model(family), image_chats, **EPOCHS | STAGES | keys)
    run(whole := tmp_path / "whole").succeeded()
    run(out, at_step(1, send())).stopped()
    assert "Resuming after step 1" in run(out).succeeded().output
    assert len(metrics(out)) > 3 and figures(out) == figures(whole)
    torch.testing.assert_close(weights(out / "model"), weights(whole / "model"), rtol=0, atol=0)
    plain = PlainVision(out / "model", image_chats, opened(out / "model"))
    assert_replies(plain, out / "model", image_prompts, tmp_path / "replies", most=3)


def test_a_second_epoch_with_a_frozen_tower_follows_the_plain_steps(vision_model, image_chats, out):
    model, keys = vision_model("qwen3_vl"), one_step() | {"train__steps": 3, "train__lr": 0.05}
    train(2, model, image_chats, out, **keys | STAGES, data__eval_path=image_chats).succeeded()
    plain = PlainVision(model, image_chats).train_only("text")
    optimizer, losses = torch.optim.SGD(plain.model.parameters(), lr=0.05), []
    for _ in range(3):
        optimizer.zero_grad()
        (loss := plain.loss(chats())).backward()
        optimizer.step()
        losses.append(loss.item())
    assert [line["loss"] for line in metrics(out)] == pytest.approx(losses, rel=1e-4)
    assert metrics(out)[-1]["eval_loss"] == pytest.approx(plain.loss(chats()).item(), rel=1e-4)


def test_a_changed_image_refuses_a_resume_and_moved_data_does_not(vision_model, tmp_path, out):
    model, data = vision_model("smolvlm"), save_chats(tmp_path / "data/chats.jsonl")
    train(1, model, data, out, at_step(1, send()), **EPOCHS).stopped()
    moved = shutil.copytree(data.parent, tmp_path / "moved") / data.name
    # Of the same size, so that no token changes.
    picture(6, picture(0).size).save(data.parent / "pictures/0.png")
    train(1, model, data, out, **EPOCHS).refused("holds another run")
    assert "Resuming after step 1" in train(1, model, moved, out, **EPOCHS).succeeded().output


@pytest.mark.parametrize("parts", [["text"], ["text", "vision", "projector"]], ids=["frozen", "unfrozen"])
def test_a_checkpoint_exports_as_the_whole_model_with_its_processor(
    vision_model, image_chats, tmp_path, out, parts
):
    model, later = vision_model("qwen3_5"), tmp_path / "later"
    keys = one_step() | STAGES | {"train__lr": 0.05, "data__image_pixels": 600}
    keys |= {"model__unfreeze": "vision,projector"} if "vision" in parts else {}
    train(2, model, image_chats, out, **keys).succeeded()
    stagerun(["export", str(out), str(later)])
    before, after = weights(model), weights(later)
    torch.testing.assert_close(after, weights(out / "model"), rtol=0, atol=0)
    assert {part_of(name) for name in before if not torch.equal(before[name], after[name])} == set(parts)
    first, second = (PlainVision(it, image_chats, opened(it)) for it in (out / "model", later))
    row = chats(replies=False)[5]
    torch.testing.assert_close(dict(first.inputs(row)), dict(second.inputs(row)), rtol=0, atol=0)
    assert first.generate(row, 3)[0] == second.generate(row, 3)[0]
