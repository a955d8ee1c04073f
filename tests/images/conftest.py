"""`make test-images` runs these with torchvision on the path. Without it, those that need a model skip."""

import functools
import importlib.util

import pytest

pytest.register_assert_rewrite("plain_vision")

import vision_models  # noqa: E402


@pytest.fixture(scope="session")
def vision_model(tmp_path_factory):
    """Gives a family's folder."""
    if not importlib.util.find_spec("torchvision"):
        pytest.skip("The processors need torchvision: run `make test-images`.")
    return functools.cache(lambda family: vision_models.build(family, tmp_path_factory.mktemp(family)))


@pytest.fixture(scope="session")
def image_chats(tmp_path_factory):
    return vision_models.save_chats(tmp_path_factory.mktemp("chats") / "chats.jsonl")


@pytest.fixture(scope="session")
def image_prompts(image_chats):
    return vision_models.save_chats(
        image_chats.with_name("prompts.jsonl"), vision_models.chats(replies=False)
    )
