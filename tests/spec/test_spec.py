import pytest
import shell
import yaml
from hypothesis import given
from hypothesis import strategies as st

from stagerun.common.errors import JobError
from stagerun.spec.key_docs import key_page
from stagerun.spec.key_rules import Section
from stagerun.spec.load import load_job


def load(tmp_path, text, *words, **flags):
    (tmp_path / "job.yaml").write_bytes(text.encode())
    return load_job("train", words, str(tmp_path / "job.yaml"), **{"model": "m", "data": "d"} | flags)


def test_overrides_beat_flags_which_beat_the_yaml(tmp_path):
    job = load(tmp_path, "out: /yaml\nmodel: {name: yaml}\ntrain: {seed: 3}", "out=/override", out="/flag")
    assert (job.out, job.model.name, job.train.seed) == ("/override", "m", 3)


def test_the_keys_type_decides_how_a_value_is_read(tmp_path):
    text = "\ufefftrain:\r\n  lr: 1e-5\r\ndata.text: 007\r\n"
    text += "data:\r\n  prompt: no\r\n  shuffle: no\r\nparallel:\r\n"
    job = load(tmp_path, text, "data.completion={answer}", "train.steps=3", "model.precision=BF16")
    assert (job.train.lr, job.train.steps, job.model.precision) == (1e-5, 3, "bf16")
    assert (job.data.text, job.data.prompt, job.data.completion, job.data.shuffle) == (
        "007",
        "no",
        "{answer}",
        False,
    )


@given(st.text(min_size=1).filter(lambda text: text != "null"))
def test_any_text_survives_an_override_and_the_saved_config(tmp_path_factory, text):
    job = load_job("train", [f"data.prompt={text}"], model="m", data="d")
    assert job.data.prompt == text
    assert load(tmp_path_factory.mktemp("job"), yaml.safe_dump(job.model_dump())) == job


@pytest.mark.parametrize(
    ("text", "words", "message"),
    [
        ("", ["train.stpes=3"], "Unknown key 'train.stpes'. Did you mean 'train.steps'"),
        ("", ["train.learning_rate=3"], "Did you mean 'train.lr'"),
        ("", ["data.chat_template=/dev/null"], "is empty"),
        ("", ["lr=3"], "Did you mean 'train.lr'"),
        ("", ["train.steps=many"], "train.steps cannot be 'many'.*integer"),
        ("", ["train.lr=nan"], "train.lr cannot be 'nan'"),
        ("", ["train.optimizer=adam"], "'sgd' or 'muon'"),
        ("", ["train.steps"], "not key=value"),
        ("", ["train.eval_every=2"], "Set data.eval_path"),
        ("train:\n  lr: 1\n  epohcs: 2\n", [], "line 3: Unknown key 'train.epohcs'"),
        ("train:\n  lr: [1]\n", [], "line 2: train.lr cannot be"),
        ("train:\n  lr: 1\n steps: 2\n", [], "line 3: malformed YAML"),
        ("train:\n  lr: 1\n  lr: 2\n", [], "line 3: train.lr is set twice"),
        ("data:\n  prompt: {question}\n", [], "line 2: .*Put quotes"),
        ("model: gpt2\n", [], "model is a section.*model.name"),
        ("- a\n", [], "a mapping"),
        ("a: &a {b: *a}\n", [], "line 1: the aliases"),
        ("version: 2\nnew_key: 1\n", [], "Upgrade stagerun"),
    ],
)
def test_a_bad_job_is_refused_with_its_cause(tmp_path, text, words, message):
    with pytest.raises(JobError, match=message):
        load(tmp_path, text, *words)


def test_the_demo_announces_itself_and_never_leaks(capsys):
    demo = load_job("train", ["train.steps=2"])
    assert "demo" in capsys.readouterr().err
    assert (demo.model.name, demo.train.steps) == ("HuggingFaceTB/SmolLM2-135M", 2)
    other = load_job("train", ["model.name=m"], data="d")
    assert (other.data.prompt, other.data.eval_path, other.train.steps) == (None, None, None)
    with pytest.raises(JobError, match="No data"):
        load_job("train", model="m")


def test_the_key_page_is_current():
    assert (shell.ROOT / "docs/reference/keys.md").read_text() == key_page() + "\n"


def test_a_key_must_say_whether_a_resume_may_change_it():
    with pytest.raises(TypeError, match=r"Keys\.rate needs one resume rule"):

        class Keys(Section):
            rate: float = 1.0
