"""What a run on images leaves behind."""

import re

import pytest
from plain_vision import one_step
from ranks import train
from transformers.image_utils import load_image
from vision_models import picture, save_chats


def test_the_model_cards_code_shows_the_model_a_picture(vision_model, image_chats, out, monkeypatch):
    keys = one_step() | {"train__lr": 0.01, "model__lora__rank": 2, "model__lora__merge": True}
    train(1, vision_model("qwen3_5"), image_chats, out, **keys).succeeded()
    # The tests' torchvision has no compiled decoders.
    monkeypatch.setattr("transformers.image_processing_backends.load_image_as_tensor", load_image)
    for folder in (out / "model", out / "merged"):
        card, names = (folder / "README.md").read_text(), {}
        picture(0).save(folder / "picture.png")
        monkeypatch.chdir(folder)
        exec(re.findall(r"^```python\n(.*?)^```", card, re.M | re.S)[0], names)
        assert "image-text-to-text" in card and "pixel_values" in names["inputs"] and len(names["tokens"])


@pytest.mark.parametrize("changes", [False, True])
def test_a_stream_resumes_only_with_the_same_images(vision_model, tmp_path, out, changes):
    model, data = vision_model("smolvlm"), save_chats(tmp_path / "chats.jsonl")
    keys = one_step() | {"train__lr": 0.01, "data__streaming": True, "train__microbatches": 1}
    train(1, model, data, out, **keys).succeeded()
    picture(6 * changes).save(tmp_path / "pictures/0.png")
    outcome = train(1, model, data, out, **keys | {"train__steps": 2})
    if changes:
        outcome.refused("content differs")
    else:
        assert "Resuming after step 1" in outcome.succeeded().output
