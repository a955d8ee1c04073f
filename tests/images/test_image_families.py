"""Each family gives plain transformers' gradients and greedy replies. The layouts are spread over them."""

import pytest
import torch
from plain_vision import PlainVision, assert_replies, assert_step, one_step
from ranks import train
from vision_models import FAMILIES, chats, message, save_chats

LAYOUTS = {
    "one rank": (1, {}),
    "stages": (2, {"parallel__pp": 2}),
    "recompute": (2, {"parallel__pp": 2, "parallel__cut": "1,3", "parallel__recompute": True}),
    "replicas": (2, {"parallel__pp": 1}),
    "sharded": (2, {"parallel__pp": 1, "parallel__shard": True}),
    "v": (2, {"parallel__pp": 2, "parallel__schedule": "zero_bubble_v", "parallel__cut": "1,1,1,1"}),
    "interleaved": (
        2,
        {"parallel__pp": 2, "parallel__schedule": "interleaved_1f1b", "parallel__cut": "1,1,1,1"},
    ),
    "three stages": (3, {"parallel__pp": 3, "parallel__cut": "1,1,2"}),
}


@pytest.mark.parametrize("family", FAMILIES)
def test_a_plain_model_tells_two_pictures_apart_that_have_the_same_tokens(vision_model, image_chats, family):
    plain, rows = PlainVision(vision_model(family), image_chats), chats()[:2]
    assert torch.equal(*(plain.inputs(row)["input_ids"] for row in rows))
    first, second = map(plain.logprobs, rows)
    assert (first - second).abs().max() > 0.02


@pytest.mark.parametrize(
    ("family", "layout", "unfrozen"),
    [
        ("smolvlm", "one rank", ""),
        ("smolvlm", "sharded", "vision,projector"),
        ("smolvlm", "stages", "projector"),
        ("qwen2_5_vl", "sharded", ""),
        ("qwen2_5_vl", "v", "vision,projector"),
        ("qwen3_vl", "v", ""),
        ("qwen3_vl", "interleaved", "vision,projector"),
        ("qwen3_vl", "recompute", "projector"),
        ("qwen3_5", "stages", ""),
        ("qwen3_5", "one rank", "vision,projector"),
        ("gemma3", "interleaved", ""),
        ("gemma3", "replicas", "vision,projector"),
        ("gemma4", "v", ""),
        ("gemma4", "recompute", "vision,projector"),
        ("mistral3", "stages", ""),
        ("mistral3", "sharded", "vision,projector"),
    ],
)
def test_a_packed_step_follows_the_plain_gradient(vision_model, image_chats, out, family, layout, unfrozen):
    ranks, keys = LAYOUTS[layout]
    keys = one_step(family) | keys | ({"model__unfreeze": unfrozen} if unfrozen else {})
    output = train(ranks, vision_model(family), image_chats, out, **keys).succeeded().output
    assert "a document at a time" not in output
    assert_step(vision_model(family), image_chats, out, ["text", *filter(None, unfrozen.split(","))])


# A batch of 12 tokens is shorter than most images, and one of 24 ends inside them.
@pytest.mark.parametrize(
    ("family", "layout", "tokens"),
    [
        ("smolvlm", "one rank", 512),
        ("smolvlm", "stages", 12),
        ("qwen2_5_vl", "sharded", 512),
        ("qwen2_5_vl", "stages", 12),
        ("qwen3_vl", "one rank", 512),
        ("qwen3_vl", "three stages", 12),
        ("qwen3_5", "one rank", 512),
        ("qwen3_5", "stages", 12),
        ("gemma3", "one rank", 512),
        ("gemma3", "stages", 24),
        ("gemma4", "stages", 512),
        ("gemma4", "one rank", 24),
        ("mistral3", "replicas", 512),
        ("mistral3", "stages", 12),
    ],
)
def test_greedy_replies_are_the_plain_ones(vision_model, image_prompts, out, family, layout, tokens):
    model, (ranks, keys) = vision_model(family), LAYOUTS[layout]
    keys = keys | {"data__micro_tokens": tokens, "infer__rows_in_flight": 5}
    assert_replies(PlainVision(model, image_prompts), model, image_prompts, out, ranks, **keys)


@pytest.mark.parametrize("family", ["qwen3_vl", "gemma3"])
def test_prompts_share_the_cache_only_as_far_as_their_pictures_are_the_same(
    vision_model, tmp_path, out, family
):
    """The tokens are the same up to the question. A block of the cache ends inside each image."""
    rows = [
        {
            "messages": [
                message("user", "Here: ", first, " and then, ", second, f" Compare them. {question}")
            ],
            "images": [f"pictures/{first}.png", f"pictures/{second}.png"],
        }
        for question in ("Why?", "Which is larger?")
        for first, second in ((0, 0), (0, 3), (3, 0))
    ]
    model, prompts = vision_model(family), save_chats(tmp_path / "prompts.jsonl", rows)
    output = assert_replies(PlainVision(model, prompts), model, prompts, out, infer__rows_in_flight=2)
    assert "Shared prefixes spared" in output


def test_rows_that_outgrow_the_cache_keep_their_pictures(vision_model, image_prompts, out):
    model = vision_model("qwen3_vl")
    plain = PlainVision(model, image_prompts)
    output = assert_replies(plain, model, image_prompts, out, 1, most=30, infer__cache_gb=1e-4)
    assert "all that infer.cache_gb allows" in output
