"""An adapter meets only the base model that it began on, and merged/ is never of an earlier step."""

import json
import shutil
from functools import partial

import pytest
import tiny
from faults import at_step, on_call
from peft import PeftModel
from ranks import infer, train
from reference import Reference, assert_close, weights
from safetensors.torch import load_file, save_file

from stagerun.cli.export import export
from stagerun.common.errors import JobError
from stagerun.models.weights.source import ModelSource
from stagerun.storage.digests import sampled_digest

LORA = {"model__lora__rank": 2, "train__lr": 0.1, "data__micro_tokens": 48, "train__microbatches": 1}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """Large enough that samples of its file miss most of it."""
    return tiny.save_model(tmp_path_factory.mktemp("base"), num_hidden_layers=2, intermediate_size=24_000)


@pytest.fixture
def base(original, tmp_path):
    return shutil.copytree(original, tmp_path / "base")


def edit_unsampled(folder):
    """Changes one value that the samples of the file do not cover."""
    file = folder / "model.safetensors"
    before, tensors = sampled_digest(file), load_file(file)
    for name in sorted(tensors):
        edited = tensors | {name: tensors[name].clone()}
        edited[name].view(-1)[-1] += 1
        save_file(edited, folder / "draft", {"format": "pt"})
        if sampled_digest(folder / "draft") == before:
            return (folder / "draft").replace(file)
    raise AssertionError("The samples cover every tensor.")


def assert_merged(base, out, merged):
    adapted = PeftModel.from_pretrained(Reference(base).model, out / "model")
    assert_close(weights(merged), dict(adapted.merge_and_unload().named_parameters()), tolerance=1e-6)


@pytest.mark.slow
def test_one_changed_value_is_refused_at_a_resume_and_at_either_merge(original, base, data, tmp_path, out):
    keys = LORA | {"model__lora__merge": True, "train__steps": 1}
    edit = at_step(1, partial(edit_unsampled, base), rank=0)
    train(2, base, data, out, before=edit, **keys).refused("has changed since the run began to train")
    assert (out / "model").is_dir() and not (out / "merged").exists()
    train(1, base, data, out, **keys).refused("the model differs")
    checkpoint = shutil.copytree(out / "checkpoints/step-1", tmp_path / "copied")
    for path in (out, checkpoint):
        with pytest.raises(JobError, match="not the model that this adapter was trained on"):
            export(str(path), str(tmp_path / "refused"), None, None, merge=True)
    # A copy of the original will do, wherever it is.
    export(str(checkpoint), str(tmp_path / "exported"), str(original), None, merge=True)
    train(1, original, data, out, **keys).succeeded()
    assert_merged(original, out, out / "merged")
    assert_merged(original, out, tmp_path / "exported")


def test_inference_refuses_a_model_that_changed_before_it_loaded_or_resumed(base, original, data, out):
    edit = on_call("stagerun.runtime.backends.base.ModelBackend.load", partial(edit_unsampled, base))
    infer(1, base, data, out, before=edit).refused("has changed while it was loading")
    infer(1, original, data, out).succeeded()
    infer(1, base, data, out).refused("the model differs")


def test_the_digest_covers_each_tensor_of_each_file_that_the_index_names(llama, tmp_path):
    folder = shutil.copytree(llama, tmp_path / "model")
    index = folder / "model.safetensors.index.json"
    index.write_text(index.read_text().replace('"model-', '"part-'))
    files = [
        file.rename(file.with_name(file.name.replace("model-", "part-"))) for file in folder.glob("model-*")
    ]
    source = ModelSource(str(folder))

    def digest():
        return source.weights_digest(lambda paths: list(map(sampled_digest, paths)))

    seen = [digest()]
    for file in files:
        tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
        for tensor in tensors.values():
            tensor.view(-1)[0] += 1
            save_file(tensors, file)
            seen.append(digest())
    assert len(set(seen)) == len(seen) > 60


def test_merged_is_never_of_an_earlier_step(gpt2, data, tmp_path, out):
    train(1, gpt2, data, out, **LORA, train__steps=1, model__lora__merge=True).succeeded()
    stale = shutil.copytree(out / "merged", tmp_path / "stale")
    assert (
        "is removed"
        in train(1, gpt2, data, out, **LORA, train__steps=3, model__lora__merge=False).succeeded().output
    )
    assert not (out / "merged").exists()
    # As the first release left such a folder.
    stale.rename(out / "merged")
    record = json.loads((out / "run.json").read_text())
    del record["commits"], record["digests"]["weights"]
    (out / "run.json").write_text(json.dumps(record))
    train(1, gpt2, data, out, **LORA, train__steps=3, model__lora__merge=True).succeeded()
    assert_merged(gpt2, out, out / "merged")
