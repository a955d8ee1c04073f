import contextlib
import gc
import os
import shutil

import huggingface_hub.constants
import hypothesis
import pytest

os.environ["TOKENIZERS_PARALLELISM"] = "false"
# No test may reach for a cloud.
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
os.environ.setdefault("AWS_ENDPOINT_URL", "http://127.0.0.1:1")
# Tiny models gain nothing from threads, and the ranks need the cores.
os.environ["OMP_NUM_THREADS"] = "1"
# Tests wait for lines that a command prints into a pipe.
os.environ["PYTHONUNBUFFERED"] = "1"
# Otherwise each rank that compiles imports torch again, to try each of the CPU's instruction sets.
os.environ["TORCHINDUCTOR_VEC_ISA_OK"] = "1"
# gloo's polling thread spins while a thread that it has preempted holds a lock. Under this policy, which
# every process of the tests inherits, a thread that wakes up preempts no other. Only Linux has it.
with contextlib.suppress(AttributeError, OSError):
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
# Until the tests are collected. Imports make millions of objects, and next to no garbage.
gc.disable()
pytest.register_assert_rewrite("soaking", "storage_contract")
pytest.register_assert_rewrite("plain_training", "published", "ranks", "reference", "runs", "shell", "steps")
hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")

import runs  # noqa: E402
import tiny  # noqa: E402
import transformers  # noqa: E402

from stagerun.common.environment import default_cache  # noqa: E402


def pytest_collection_finish():
    gc.freeze()
    gc.enable()


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    """Tied, seven layers deep, and saved in several files."""
    folder = tmp_path_factory.mktemp("llama")
    return tiny.save_model(folder, num_hidden_layers=7, tie_word_embeddings=True, shard="60KB")


@pytest.fixture(scope="session")
def small_chat_model(tmp_path_factory):
    """With a real tokenizer and chat template, to stand in for the models that the examples name."""
    folder = tmp_path_factory.mktemp("chat")
    sizes = {"vocab_size": 49152, "num_hidden_layers": 11, "tie_word_embeddings": True, "eos_token_id": 2}
    tiny.save_model(folder, **sizes)
    transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct").save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def rows():
    """Few enough to fit into one step of four packs of 96 tokens."""
    return tiny.rows(13)


@pytest.fixture(scope="session")
def data(tmp_path_factory, rows):
    return tiny.save_rows(tmp_path_factory.mktemp("data") / "rows.jsonl", rows)


@pytest.fixture(scope="session")
def gpt2(tmp_path_factory):
    """Tied, with dropout everywhere."""
    return tiny.save_model(tmp_path_factory.mktemp("gpt2"), "gpt2", **tiny.DROPOUT)


@pytest.fixture(scope="session")
def job(tmp_path_factory, gpt2):
    folder = tmp_path_factory.mktemp("job")
    return runs.Job(gpt2, folder)


@pytest.fixture(scope="session", autouse=True)
def _private_state(tmp_path_factory):
    os.environ["XDG_STATE_HOME"] = str(tmp_path_factory.mktemp("state"))
    os.environ.setdefault("HF_HOME", huggingface_hub.constants.HF_HOME)
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))
    # pytest-xdist's workers share their compiled code. Each has a folder inside the session's.
    own = tmp_path_factory.getbasetemp()
    compiled = (own.parent if "PYTEST_XDIST_WORKER" in os.environ else own) / "compiled"
    compiled.mkdir(exist_ok=True)
    default_cache().mkdir()
    (default_cache() / "compiled").symlink_to(compiled)


@pytest.fixture
def bare_path(tmp_path):
    """A PATH with no scheduler's commands."""
    (tmp_path / "bin").mkdir()
    for name in ("sh", "bash"):
        (tmp_path / "bin" / name).symlink_to(shutil.which(name))
    return os.environ | {"PATH": str(tmp_path / "bin"), "TORCHXCONFIG": ""}


@pytest.fixture
def out(tmp_path):
    return tmp_path / "run"
