"""A key that the job would not use is refused on the command line, and allowed in a job file."""

import pytest

from stagerun.common.errors import JobError
from stagerun.spec.load import load_job

GRPO = "train.task=grpo rl.rewards=length_penalty"


@pytest.mark.parametrize(
    ("kind", "others", "word", "advice"),
    [
        ("infer", "", "train.eval_metric=m.py:f", "for training"),
        ("infer", "", "train.lr=2e-5", "for training"),
        ("infer", "", "model.lora.rank=4", "for training"),
        ("infer", "", "data.eval_fraction=0.1", "for training"),
        ("infer", "", "rl.rewards=regex", "for training"),
        ("infer", "", "checkpoint.every=5", "for training"),
        ("infer", "", "data.mix.a.path=rows.jsonl", "for training"),
        ("infer", "", "infer.temperature=1", "infer.task=generate"),
        ("infer", "", "data.micro_rows=4", "data.micro_tokens"),
        ("infer", "infer.task=generate", "infer.normalize=true", "infer.task=embed"),
        ("infer", "infer.task=generate", "infer.top_p=0.9", "needs infer.temperature"),
        ("infer", "infer.task=generate", "infer.samples=4", "needs infer.temperature"),
        ("train", "", "infer.task=generate", "pipeline_infer"),
        ("train", "", "infer.max_new_tokens=8", "train.eval_samples"),
        ("train", "", "train.beta=0.2", "train.task=dpo, kto or orpo"),
        ("train", "", "data.label=class", "train.task=classify"),
        ("train", "", "data.shuffle_rows=5", "data.streaming"),
        ("train", "train.optimizer=sgd", "train.epsilon=0.1", "than sgd"),
        ("train", "train.task=dpo model.lora.rank=2", "model.lora.dropout=0.1", "Dropout is off"),
        ("train", GRPO, "infer.samples=4", "rl.samples"),
        ("train", GRPO, "train.beta=0.2", "rl.kl"),
        ("train", GRPO, "rl.answer=number", "final_number"),
    ],
)
def test_it_is_refused_by_name_unless_a_job_file_sets_it(kind, others, word, advice, tmp_path):
    key, _, value = word.partition("=")
    with pytest.raises(JobError, match=f"{key.partition('.a.')[0]} is set, but this job would not.*{advice}"):
        load_job(kind, [*others.split(), word], model="m", data="d")
    (tmp_path / "job.yaml").write_text(f"{key}: {value}")
    assert load_job(kind, others.split(), str(tmp_path / "job.yaml"), model="m", data="d").model.name == "m"


@pytest.mark.parametrize(
    ("kind", "words"),
    [
        ("infer", "infer.task=generate infer.temperature=1 train.seed=3 infer.top_p=0.9 train.lr="),
        ("infer", "infer.task=generate infer.generation_config=true infer.top_k=5"),
        ("train", "train.task=classify infer.pooling=mean data.label=class"),
        ("train", "data.eval_fraction=0.1 train.eval_samples=1 infer.max_new_tokens=8"),
        ("train", f"{GRPO} infer.top_p=0.9 infer.seed=1"),
    ],
)
def test_keys_of_the_other_kind_that_the_job_does_use_pass_in_silence(kind, words, capsys):
    load_job(kind, words.split(), model="m", data="d")
    assert not capsys.readouterr().err


def test_a_job_file_warns_only_of_what_neither_kind_of_job_would_use(tmp_path, capsys):
    (tmp_path / "job.yaml").write_text("train: {lr: 1, beta: 0.5}\ninfer: {task: generate, temperature: 1}")
    load_job("infer", config=str(tmp_path / "job.yaml"), model="m", data="d")
    assert not capsys.readouterr().err
    load_job("train", config=str(tmp_path / "job.yaml"), model="m", data="d")
    [warning] = capsys.readouterr().err.splitlines()
    assert "does not use train.beta" in warning
