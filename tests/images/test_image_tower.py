"""Where the tower runs, and how often."""

import functools
import sys

import pytest
import shell
from plain_vision import PlainVision, assert_step, one_step
from ranks import read_lines, train
from vision_models import SIZES

from stagerun.data.images.files import digest_of
from stagerun.data.images.processor import Processor

sys.path.append(str(shell.ROOT / "tests/gpu"))
from stand_in_jobs import checked


def _noting_decodes(file):
    decode = Processor.pixels

    def noted(self, image):
        with file.open("a") as log:
            print(image.digest, file=log)
        return decode(self, image)

    Processor.pixels = noted


@pytest.mark.parametrize("pp", [1, 2])
def test_a_frozen_tower_sees_each_image_in_one_epoch_only(vision_model, image_chats, tmp_path, pp):
    """The later epochs run in another job, which has only what is on the disk."""
    keys = one_step() | {"parallel__pp": pp, "train__lr": 0.01, "data__cache": tmp_path / "cache"}
    digests = [
        digest_of((image_chats.parent / f"pictures/{it}.png").read_bytes()) for it in range(len(SIZES))
    ]
    counts = []
    for steps in (1, 3):
        before = functools.partial(_noting_decodes, log := tmp_path / f"{steps}.log")
        train(
            2,
            vision_model("smolvlm"),
            image_chats,
            tmp_path / "run",
            before,
            **keys | {"train__steps": steps},
        ).succeeded()
        counts.append([log.read_text().count(it) for it in digests])
    # Two replicas may meet one image at the same time.
    assert all(1 <= it <= 2 // pp for it in counts[0]) and not any(counts[1])


@pytest.mark.parametrize("family", ["qwen3_vl", "gemma3"])
def test_no_tensor_is_on_the_wrong_device(vision_model, image_chats, image_prompts, tmp_path, out, family):
    model, keys = vision_model(family), {"parallel__pp": 2, "parallel__cut": "1,3"}
    checked("train", 2, model, image_chats, out, **one_step() | keys)
    assert_step(model, image_chats, out)
    keys |= {"infer__task": "generate", "infer__max_new_tokens": 3, "infer__token_logprobs": True}
    checked("infer", 2, model, image_prompts, tmp_path / "replies", **keys)
    plain = PlainVision(model, image_prompts)
    expected = [plain.generate(row, 3)[0] for row in read_lines(image_prompts)]
    assert [it["token_ids"] for it in read_lines(tmp_path / "replies/results.jsonl")] == expected
