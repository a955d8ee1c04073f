import os

import hypothesis
import pytest

os.environ["TOKENIZERS_PARALLELISM"] = "false"
pytest.register_assert_rewrite("ranks", "reference", "shell")
hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")

import tiny  # noqa: E402


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    """Tied, seven layers deep, and saved in several files."""
    folder = tmp_path_factory.mktemp("llama")
    return tiny.save_model(folder, num_hidden_layers=7, tie_word_embeddings=True, shard="60KB")


@pytest.fixture(scope="session")
def rows():
    """Few enough to fit into one step of four packs of 96 tokens."""
    return tiny.rows(13)


@pytest.fixture(scope="session")
def data(tmp_path_factory, rows):
    return tiny.save_rows(tmp_path_factory.mktemp("data") / "rows.jsonl", rows)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "run"
