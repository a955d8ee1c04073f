"""A teacher's pass in a bucket."""

from functools import partial

import s3
import tiny
import torch
from distillation import KEYS, save_teacher
from faults import KILL, on_call
from ranks import train
from reference import weights
from runs import figures

WRITE = "stagerun.tasks.distill.records.write_shard"


def _kill_at_second_write():
    on_call(WRITE, on_call(WRITE, KILL), after=True)()


def test_a_killed_pass_ends_as_an_unbroken_one_and_serves_another_student(llama, url, out, tmp_path):
    data, teacher = tiny.save_rows(tmp_path / "rows.jsonl", tiny.rows(60)), save_teacher(tmp_path / "teacher")
    run = partial(
        train, 2, llama, data, **KEYS, data__micro_tokens=36, train__microbatches=12, train__lr=1e-2
    )
    keys = {"distill__teacher": teacher, "distill__pp": 2}
    run(tmp_path / "unbroken", **keys).succeeded()
    run(url, _kill_at_second_write, **keys).killed()
    assert "The teacher scores 60 rows" not in run(url, **keys).succeeded().output
    run(tmp_path / "other", distill__teacher_pass=url).succeeded()
    for folder in (s3.download(url, out), tmp_path / "other"):
        assert figures(folder) == figures(tmp_path / "unbroken")
        torch.testing.assert_close(
            weights(folder / "model"), weights(tmp_path / "unbroken/model"), rtol=0, atol=0
        )
