"""An adapter knows the weights and the config that it was trained on."""

import json
import shutil

import huggingface_hub
import pytest
import torch
import yaml
from mock_hub import Hub
from plain_training import SGD
from ranks import infer, train
from reference import assert_close, load, weights

from stagerun.cli.main import main as stagerun
from stagerun.models.adapters.base_digest import FILE


@pytest.fixture(scope="module")
def run(tmp_path_factory, llama, data):
    out = tmp_path_factory.mktemp("adapted") / "run"
    train(2, llama, data, out, **SGD, model__lora__rank=2, model__lora__merge=True).succeeded()
    return out


def _copy(base, folder, change=None, **options):
    shutil.copytree(base, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    model = load(base)
    if change:
        with torch.no_grad():
            model.get_parameter(change).mul_(1.001)
    model.save_pretrained(folder, **options)
    return folder


def _merge(adapter, base, folder):
    stagerun(["export", "--merge", str(adapter), str(folder), "--model", str(base)])


def test_the_same_weights_in_other_shards_and_another_place_are_its_base(tmp_path, llama, run):
    _merge(run / "model", _copy(llama, tmp_path / "copy", max_shard_size="100KB"), tmp_path / "merged")
    assert_close(weights(tmp_path / "merged"), weights(run / "merged"))
    stagerun(["export", str(run), str(tmp_path / "adapter")])
    assert (tmp_path / "adapter" / FILE).read_text() == (run / "model" / FILE).read_text()


def test_a_merge_into_another_base_is_refused_unless_the_digest_is_gone(tmp_path, llama, run):
    other = _copy(llama, tmp_path / "other", "model.layers.1.mlp.up_proj.weight")
    for base in (other, run / "merged"):
        with pytest.raises(SystemExit, match=r"is not the model that .* was trained on: its model\.layers"):
            _merge(run / "model", base, tmp_path / "merged")
    with pytest.raises(SystemExit, match="is not the model that this adapter was trained on"):
        stagerun(["export", str(run), str(tmp_path / "merged"), "--model", str(other)])
    assert not (tmp_path / "merged").exists()
    adapter = shutil.copytree(run / "model", tmp_path / "adapter")
    for text, message in (('{"version": 99}', "Upgrade stagerun"), ("[", "damaged")):
        (adapter / FILE).write_text(text)
        with pytest.raises(SystemExit, match=message):
            _merge(adapter, other, tmp_path / "merged")
    (adapter / FILE).unlink()
    _merge(adapter, other, tmp_path / "merged")
    assert weights(tmp_path / "merged").keys() == weights(other).keys()


def test_a_base_with_another_config_is_refused(tmp_path, llama, run):
    def edit(file, change):
        file.write_text(json.dumps(change(json.loads(file.read_text()))))

    base, adapter = _copy(llama, tmp_path / "base"), shutil.copytree(run / "model", tmp_path / "adapter")
    theta = load(llama).config.rope_parameters["rope_theta"]
    # As transformers 4 spells it, and with changes that leave the results alone.
    same = {"rope_parameters": None, "rope_theta": int(theta), "use_cache": False, "note": "a copy"}
    edit(base / "config.json", lambda it: it | same)
    _merge(adapter, base, tmp_path / "same")
    edit(base / "config.json", lambda it: it | {"rope_theta": 2 * theta})
    with pytest.raises(SystemExit, match=rf"its config has rope_parameters\.rope_theta={2 * theta}"):
        _merge(adapter, base, tmp_path / "merged")
    # A stored adapter may have no record of the config.
    edit(adapter / FILE, lambda it: {"version": 1, "tensors": it["tensors"]})
    _merge(adapter, base, tmp_path / "merged")
    assert_close(weights(tmp_path / "merged"), weights(run / "merged"))


@pytest.mark.parametrize("job", [infer, train])
def test_no_job_runs_it_on_another_base(tmp_path, data, run, out, job):
    adapter = shutil.copytree(run / "model", tmp_path / "adapter")
    config = json.loads((adapter / "adapter_config.json").read_text())
    config["base_model_name_or_path"] = str(run / "merged")
    (adapter / "adapter_config.json").write_text(json.dumps(config))
    job(1, adapter, data, out).refused("is not the model that")


@pytest.mark.slow
def test_a_run_that_continues_it_reports_its_rank_and_resumes_with_or_without_that(data, run, out):
    train(1, run / "model", data, out, train__steps=1).succeeded()
    assert json.loads((out / "run.json").read_text())["keys"]["model.lora.rank"] == 2
    lora = yaml.safe_load((out / "config.yaml").read_text())["model"]["lora"]
    assert (lora["rank"], lora["alpha"]) == (2, 4)
    assert (out / "model" / FILE).read_text() == (run / "model" / FILE).read_text()
    for keys in ({}, {"model__lora__rank": 0}, {"model__lora__rank": 2}):
        assert "already finished" in train(1, run / "model", data, out, **keys).succeeded().output


def test_a_hub_model_is_checked_once_it_is_downloaded(tmp_path, monkeypatch, llama, run):
    hub = Hub(tmp_path / "hf")
    hub.connect(monkeypatch.setattr)
    try:
        hub.push("team/same", _copy(llama, tmp_path / "same", max_shard_size="100KB"))
        hub.push("team/other", _copy(llama, tmp_path / "other", "model.norm.weight", max_shard_size="100KB"))
        with pytest.raises(SystemExit, match=r"its model\.norm\.weight differs"):
            _merge(run / "model", "team/other", tmp_path / "merged")
        _merge(run / "model", "team/same", tmp_path / "merged")
    finally:
        hub.close()
        huggingface_hub.close_session()
    assert_close(weights(tmp_path / "merged"), weights(run / "merged"))
