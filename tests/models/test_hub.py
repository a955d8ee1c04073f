"""Models and data sets on a hub whose branches move, which refuses, or which is out of reach."""

import json
import shutil
import sys

import huggingface_hub
import pytest
import tiny
import torch
from feeding import texts
from mock_hub import Hub
from peft import PeftModel
from ranks import infer, metrics, read_lines, train
from reference import Reference, assert_close, weights
from safetensors.torch import load, save

from stagerun.cli.main import main as stagerun
from stagerun.common.errors import JobError
from stagerun.models.cut.skeleton import meta_model
from stagerun.models.weights.export.side_files import save_side_files
from stagerun.models.weights.export.training import Training
from stagerun.models.weights.opening import open_source
from stagerun.models.weights.source import ModelSource
from stagerun.preflight.checks import check_job
from stagerun.preflight.stored_keys import as_run
from stagerun.spec.load import load_command, load_job
from stagerun.spec.model_format import pinned_by, with_model_format
from stagerun.storage.hub import Commits


@pytest.fixture
def hub(tmp_path, monkeypatch):
    hub = Hub(tmp_path / "hf")
    hub.connect(monkeypatch.setattr)
    yield hub
    hub.close()
    huggingface_hub.close_session()


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("base"), num_hidden_layers=2)


def files_of(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def negated(folder):
    tensors = load((folder / "model.safetensors").read_bytes())
    return files_of(folder) | {"model.safetensors": save({name: -it for name, it in tensors.items()})}


def lines(word):
    return "".join(json.dumps({"text": f"{word} {number}"}) + "\n" for number in range(30)).encode()


def read_all(source):
    return {key: stored[...] for key, stored in source.tensors.items()}


def test_requests_grow_with_files_and_not_with_tensors(hub, base, tmp_path):
    def requests(name, layers, shard):
        folder = tiny.save_model(tmp_path / name, num_hidden_layers=layers, shard=shard)
        hub.push(f"org/{name}", folder)
        hub.requests.clear()
        source = ModelSource(f"org/{name}")
        assert_close(read_all(source), weights(folder), tolerance=1e-9)
        assert source.end_tokens == {1}
        return len(hub.requests), len(list(folder.glob("*.safetensors")))

    # A process's first use of the hub makes a request of its own.
    requests("first", 1, "1GB")
    few, many, (sharded, files) = (
        requests("a", 1, "1GB"),
        requests("b", 12, "1GB"),
        requests("c", 12, "150KB"),
    )
    assert few == many
    # A HEAD and a GET for each further file, the index among them.
    assert files > 2 and sharded == many[0] + 2 * files


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.slow
def test_a_run_resumes_on_the_commits_that_it_began_on(hub, base, tmp_path, out, streaming):
    (tmp_path / "rows.jsonl").write_bytes(lines("old"))
    keys = {"model__lora__rank": 2, "data__streaming": streaming, "data__micro_tokens": 16}
    keys |= {"train__lr_schedule": "constant", "train__warmup_steps": 0, "train__lr": 0.1}
    train(1, base, tmp_path / "rows.jsonl", tmp_path / "local", **keys, train__steps=3).succeeded()

    def run(ranks=1, **more):
        return train(ranks, "org/model", "org/rows", out, before=hub.connect, **keys | more)

    model, rows = hub.push("org/model", base), hub.push("org/rows", {"train.jsonl": lines("old")})
    run(train__steps=1).succeeded()
    commits = json.loads((out / "run.json").read_text())["commits"]
    assert commits == {"models/org/model@main": model, "datasets/org/rows@main": rows}
    newer = hub.push("org/model", negated(base))
    hub.push("org/rows", {"train.jsonl": lines("new")})
    # As on other nodes.
    shutil.rmtree(hub.cache)
    run(2, train__steps=3).succeeded()
    ours, theirs = ([line["loss"] for line in metrics(it)] for it in (out, tmp_path / "local"))
    assert ours == pytest.approx(theirs, rel=1e-4)
    if streaming:
        return
    run(train__steps=4, model__revision=newer).refused("the model differs (model.revision was None")

    merged = PeftModel.from_pretrained(Reference(base).model, out / "model").merge_and_unload().state_dict()
    stagerun(["export", str(out), str(tmp_path / "a"), "--merge"])
    stagerun(["export", str(out), str(tmp_path / "b"), "--merge", "--model", str(base)])
    for name in "ab":
        assert_close(weights(tmp_path / name), merged, tolerance=1e-6)
    hub.push("org/other", negated(base))
    with pytest.raises(SystemExit):
        stagerun(["export", str(out), str(tmp_path / "c"), "--merge", "--model", "org/other"])
    # The adapter names its base's commit.
    assert_close(read_all(ModelSource(str(out / "model"))), weights(base), tolerance=1e-9)


def test_a_run_that_recorded_no_commit_stays_on_the_cached_one(hub, base, rows, data, out):
    first = hub.push("org/model", base)
    infer(1, "org/model", data, out, before=hub.connect).succeeded()
    record = json.loads((out / "run.json").read_text())
    del record["commits"], record["digests"]["weights"]
    (out / "run.json").write_text(json.dumps(record))
    (out / "results.jsonl").write_text((out / "results.jsonl").read_text().splitlines(True)[0])
    hub.push("org/model", negated(base))
    infer(1, "org/model", data, out, before=hub.connect).succeeded()
    expected = [Reference(base).logprobs(row).sum().item() for row in rows]
    assert [line["logprob"] for line in read_lines(out / "results.jsonl")] == pytest.approx(
        expected, rel=1e-4
    )
    assert json.loads((out / "run.json").read_text())["commits"] == {"models/org/model@main": first}


def test_the_keys_choose_a_revision(hub, base, data):
    commit = hub.push("org/model", base, branch="v1")
    hub.push("org/model", negated(base))
    for revision in ("v1", commit):
        job = load_job("train", [f"model.revision={revision}"], model="org/model", data=str(data))
        assert_close(read_all(open_source(job)), weights(base), tolerance=1e-9)
    hub.push("org/rows", {"train.jsonl": lines("old")}, branch="v1")
    hub.push("org/rows", {"train.jsonl": lines("new")})
    assert texts(base, "org/rows", data__revision="v1")[0][0] == "<s>old 0</s>"
    for model, word, message in [
        ("org/model", "model.revision=v2", "no such branch.*model.revision"),
        (base, "model.revision=v1", "Remove model.revision"),
        (base, "data.revision=v1", "Remove data.revision"),
    ]:
        with pytest.raises(JobError, match=message):
            job = load_job("train", [word], model=str(model), data=str(data))
            check_job(job, "train", range(1, 2))
            open_source(job)


def test_a_models_own_code_is_of_the_same_commit(hub, base, monkeypatch):
    config = json.loads((base / "config.json").read_text()) | {"model_type": "own"}
    config["auto_map"] = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    code = (
        "from transformers import LlamaConfig, LlamaForCausalLM\n"
        "class OwnConfig(LlamaConfig):\n    model_type = 'own'\n"
        "class OwnModel(LlamaForCausalLM):\n    config_class = OwnConfig\n    age = '{}'\n"
    )
    files = files_of(base) | {"config.json": json.dumps(config).encode()}
    commit = hub.push("org/own", files | {"own.py": code.format("old").encode()})
    hub.push("org/own", files | {"own.py": code.format("new").encode()})
    monkeypatch.setattr(sys, "path", list(sys.path))
    source = ModelSource("org/own", remote_code=True, revision=commit)
    assert meta_model(source.config, torch.float32).age == "old"
    assert source.end_tokens == {1}


def test_a_mirror_that_serves_only_files(hub, base):
    commit, hub.has_api = hub.push("org/model", base), False
    source = ModelSource("org/model")
    hub.push("org/model", negated(base))
    assert source.repo.commit == commit
    with pytest.raises(JobError, match="with the revision nope"):
        ModelSource("org/model", revision="nope")
    assert_close(read_all(source), weights(base), tolerance=1e-9)


def test_without_the_hub_the_cache_serves_and_what_it_lacks_is_blamed_on_the_hub(hub, base):
    hub.push("org/whole", base)
    hub.push("org/part", base)
    whole = ModelSource("org/whole")
    assert read_all(whole) and whole.end_tokens
    # As the check before the queue leaves it.
    huggingface_hub.hf_hub_download("org/part", "config.json")
    hub.close()
    whole = ModelSource("org/whole")
    assert_close(read_all(whole), weights(base), tolerance=1e-9)
    assert whole.end_tokens == {1}
    for read in (
        lambda: ModelSource("org/part").tensors,
        lambda: ModelSource("org/part").tokenizer,
        lambda: ModelSource("org/none"),
        lambda: Commits().open("org/rows", type="dataset"),
    ):
        with pytest.raises(JobError, match="out of reach") as caught:
            read()
        assert "Save it again" not in str(caught.value)


def test_a_card_names_its_base_on_the_hub_through_later_exports(hub, base, tmp_path):
    hub.push("org/model", files_of(base) | {"README.md": b"---\nlicense: mit\nbase_model: org/older\n---\n"})
    name = "org/model"
    for folder in (tmp_path / "first", tmp_path / "second"):
        source = ModelSource(name)
        source.training = Training("dpo", "full", 1, {})
        save_side_files(source, shutil.copytree(base, folder), generates=True)
        card, name = huggingface_hub.ModelCard.load(folder / "README.md").data, str(folder)
        assert (card.base_model, card.license) == ("org/model", "mit")


def test_a_gated_repository_is_refused_with_its_link(hub, base, data):
    hub.push("org/model", base)
    hub.push("org/rows", {"train.jsonl": lines("old")})
    hub.gated |= {"org/model", "org/rows"}
    with pytest.raises(JobError, match=r"https://huggingface\.co/org/model "):
        ModelSource("org/model")
    with pytest.raises(JobError, match=r"https://huggingface\.co/org/model "):
        check_job(load_job("train", [], model="org/model", data=str(data)), "train", range(1, 2))
    with pytest.raises(JobError, match=r"https://huggingface\.co/datasets/org/rows "):
        texts(base, "org/rows")


def test_data_in_an_unknown_format_is_refused_before_its_download(hub, base):
    hub.push("org/rows", {"train.jsonl.lz4": b"rows"})
    with pytest.raises(JobError, match="does not tell a format"):
        texts(base, "org/rows")
    assert not [request for request in hub.requests if request.endswith(".lz4")]


def test_a_model_on_the_hub_and_an_adapter_of_it_give_their_format(hub, base, data, out):
    hub.push(
        "team/tuned", files_of(base) | {"stagerun_format.json": b'{"version": 1, "system": "Be brief."}'}
    )
    hub.push("team/adapter", {"adapter_config.json": b'{"base_model_name_or_path": "team/tuned"}'})
    for name in ("team/tuned", "team/adapter"):
        job, given = command = load_command("infer", model=name, data=str(data), out=str(out))
        on_workers = with_model_format(job, "infer", given, pinned_by(Commits()))
        assert on_workers.data.system == as_run(command, "infer").data.system == "Be brief."
