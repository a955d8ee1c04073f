"""The teacher's pass: kills, damage, passes from elsewhere, memory, and what is refused."""

import json
import re
import shutil
from functools import partial

import faults
import numpy as np
import pytest
import tiny
import torch
from distillation import KEYS, save_teacher
from hypothesis import given, settings
from hypothesis import strategies as st
from ranks import infer, metrics, overrides, train
from reference import weights
from runs import figures

from stagerun.cli.main import main
from stagerun.common.errors import JobError
from stagerun.preflight.checks import check_job
from stagerun.spec.load import load_job
from stagerun.store.teacher_pass import About, TeacherPass, read_shard, write_shard

slow = pytest.mark.slow
SMALL = KEYS | {"data__micro_tokens": 36, "train__microbatches": 12, "train__epochs": 2, "train__lr": 1e-2}
WRITE = "stagerun.tasks.distill.records.write_shard"


@pytest.fixture(scope="module")
def taught(tmp_path_factory, llama):
    """Its teacher's pass takes several rounds, and some rows come twice."""
    folder = tmp_path_factory.mktemp("taught")
    data = tiny.save_rows(folder / "rows.jsonl", tiny.rows(60) + tiny.rows(5))
    teacher = save_teacher(folder / "teacher")
    run = partial(train, 2, llama, data, **SMALL, distill__teacher=teacher, distill__pp=2)
    run(folder / "unbroken").succeeded()
    return run, folder


def assert_identical(out, other):
    assert figures(out) == figures(other)
    torch.testing.assert_close(weights(out / "model"), weights(other / "model"), rtol=0, atol=0)


def _at_second_write(action):
    faults.on_call(WRITE, faults.on_call(WRITE, action), after=True)()


@slow
def test_a_kill_and_damage_in_the_pass_change_no_bit(taught, out):
    run, folder = taught
    run(out, partial(_at_second_write, faults.KILL)).killed()
    [file] = (out / "teacher-pass").iterdir()
    kept = len(read_shard(file).digests)
    file.write_bytes(file.read_bytes()[:-1] + bytes([file.read_bytes()[-1] ^ 1]))
    output = run(out).succeeded().output
    assert f"The teacher scores {60 - kept + 1} rows" in output and "are damaged" in output
    assert_identical(out, folder / "unbroken")


@slow
def test_a_pass_from_elsewhere_teaches_without_its_teacher(llama, taught, tmp_path):
    folder, keys = taught[1], {"infer__task": "distill", "distill__top_k": 20}
    # This teacher ends its texts in another token than the student does.
    teacher, data = shutil.copytree(folder / "teacher", tmp_path / "teacher"), folder / "rows.jsonl"
    config = json.loads((teacher / "tokenizer_config.json").read_text())
    (teacher / "tokenizer_config.json").write_text(json.dumps(config | {"eos_token": "<s>"}))
    infer(1, teacher, data, tmp_path / "other-tokens", **keys).succeeded()
    keys |= {"distill__student": llama, "data__micro_tokens": 36}
    infer(2, teacher, data, tmp_path / "pass", partial(faults.after_rows, 1, faults.KILL), **keys).killed()
    infer(2, teacher, data, tmp_path / "pass", **keys).succeeded()
    shutil.rmtree(teacher)
    run = partial(train, 2, llama, data, **SMALL)
    run(tmp_path / "refused", distill__teacher_pass=tmp_path / "other-tokens").refused(
        "lacks 60 of this job's rows"
    )
    run(tmp_path / "a", distill__teacher_pass=tmp_path / "pass").succeeded()
    torch.testing.assert_close(figures(tmp_path / "a"), figures(folder / "unbroken"), rtol=1e-3, atol=0)
    run(tmp_path / "b", distill__teacher_pass=folder / "unbroken").succeeded()
    assert_identical(tmp_path / "b", folder / "unbroken")


@slow
def test_a_teacher_that_fits_no_rank_teaches_within_the_bound(llama, data, tmp_path, out):
    sizes = {"hidden_size": 512, "intermediate_size": 8192, "num_hidden_layers": 12}
    teacher = tiny.save_model(tmp_path / "teacher", **sizes)
    keys = KEYS | {"distill__teacher": teacher, "parallel__memory_gb": 0.85, "parallel__pp": 1}
    keys |= {"data__micro_tokens": 64, "train__steps": 1}
    train(1, llama, data, tmp_path / "refused", **keys).refused(
        "distill.teacher: By estimate this job does not fit"
    )
    output = train(3, llama, data, out, **keys).succeeded().output
    assert "a pipeline of 3 ranks" in output and "no pipeline, 3 replicas" in output
    assert metrics(out)[0]["peak_mb"] < 0.85 * 1024


def test_the_plan_counts_a_teacher_that_stays(llama, taught, capsys):
    words = ["plan", "--model", str(llama), "-j", "1x2", "train.task=distill", "parallel.memory_gb=1"]
    rooms = []
    for stays in (False, True):
        main([*words, f"distill.teacher={taught[1] / 'teacher'}", f"distill.on_policy={stays}"])
        rooms.append(list(map(float, re.findall(r"This fits in ([\d.]+) GB", capsys.readouterr().out))))
    assert rooms[0] == [1, 1] and rooms[1][-1] < 1


@pytest.mark.parametrize(
    ("keys", "phrase"),
    [
        ({}, "distill needs a teacher"),
        ({"distill__teacher": "RENAMED"}, "has other tokens than .* train on a teacher's text"),
        ({"distill__teacher": "./nowhere"}, "distill.teacher: There is no"),
        ({"distill__teacher": "TEACHER", "distill__pp": 4}, "distill.pp=4 does not divide"),
        (
            {"distill__teacher": "TEACHER", "distill__on_policy": True, "distill__top_k": 4},
            "is for fixed rows",
        ),
        ({"distill__teacher": "TEACHER", "train__task": "causal_lm"}, "Set train.task=distill"),
        ({"distill__teacher": "TEACHER", "distill__student": "x"}, "It is for pipeline_infer"),
        ({"distill__teacher": "TEACHER", "rl__samples": 2}, "Set train.task=grpo"),
        ({"distill__teacher_pass": "TEACHER"}, "holds no teacher's pass"),
        ({"distill__teacher_pass": "PASS"}, "Set distill.top_k=8"),
        ({"distill__teacher_pass": "PASS", "distill__temperature": 2}, "Set distill.temperature=1"),
    ],
)
def test_refusals_come_before_the_queue(llama, data, taught, tmp_path, keys, phrase):
    places = {"TEACHER": taught[1] / "teacher", "PASS": taught[1] / "unbroken", "RENAMED": tmp_path / "other"}
    file = shutil.copytree(places["TEACHER"], places["RENAMED"]) / "tokenizer.json"
    file.write_text(file.read_text().replace('"</s>"', '"<end>"'))
    words = overrides({"train__task": "distill"} | {key: places.get(it, it) for key, it in keys.items()})
    with pytest.raises(JobError, match=phrase):
        check_job(load_job("train", words, model=str(llama), data=str(data)), "train", range(2, 3))


@slow
def test_another_chat_template_is_named(tmp_path, out):
    for name, mark in (("student", "<"), ("teacher", "[")):
        template = "{% for m in messages %}" + mark + "{{ m.role }}:{{ m.content }}</s>{% endfor %}"
        (tiny.save_model(tmp_path / name) / "chat_template.jinja").write_text(template)
    chat = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
    data = tiny.save_rows(tmp_path / "chats.jsonl", [{"messages": chat}])
    job = train(1, tmp_path / "student", data, out, **KEYS, distill__teacher=tmp_path / "teacher").succeeded()
    assert "it would write '[user:QUESTION" in job.output


@settings(max_examples=25)
@given(
    st.lists(st.integers(0, 4), min_size=1, max_size=5), st.sampled_from([200, 2**16, 2**18]), st.integers(0)
)
def test_records_read_back_exactly_and_no_flipped_bit_gives_a_wrong_one(
    tmp_path_factory, counts, vocabulary, bit
):
    folder, draw = tmp_path_factory.mktemp("pass"), np.random.default_rng(bit)
    labels = {
        bytes([number]) + bytes(15): np.hstack(
            [draw.integers(vocabulary, size=(it, 3)), -draw.random((it, 4))], dtype="f4"
        )
        for number, it in enumerate(counts)
    }
    file = folder / write_shard(folder, About("name", "a", "b", 3, 1.0), labels).name
    for is_damaged in (False, True):
        (opened := TeacherPass()).add(folder, filter(None, [read_shard(file)]))
        whole = [it for it in labels if it in opened]
        assert (len(whole) < len(labels)) == is_damaged
        assert all(
            np.array_equal(labels[digest], it)
            for digest, it in zip(whole, opened.read(whole, 3), strict=True)
        )
        content = bytearray(file.read_bytes())
        # The version comes first, and a later one is refused.
        content[15 + bit // 8 % (len(content) - 15)] ^= 1 << bit % 8
        file.write_bytes(content)
