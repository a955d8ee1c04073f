"""An export has its source's config and tokenizer files, with only what training changed."""

import json

import pytest
import tiny
import torch
from ranks import train
from transformers import AutoConfig, AutoTokenizer

from stagerun.models.classifier import Classifier
from stagerun.models.weights.export.exporter import Exporter
from stagerun.models.weights.opening import open_source
from stagerun.runtime.backends.heads import make_classifier
from stagerun.spec.job import unflatten

TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}</s>{% endfor %}"
TEMPLATE += "{% if add_generation_prompt %}assistant: {% endif %}"


def read(file):
    return json.loads(file.read_bytes())


def update(file, **changes):
    file.write_text(json.dumps((read(file) if file.exists() else {}) | changes, indent=3))


@pytest.fixture
def model(tmp_path):
    """In transformers 4's terms."""
    folder = tiny.save_model(tmp_path / "model", num_hidden_layers=1)
    config = read(folder / "config.json")
    del config["rope_parameters"], config["dtype"]
    (folder / "config.json").write_text(json.dumps(config | {"rope_theta": 1e5, "torch_dtype": "float32"}))
    update(folder / "tokenizer_config.json", tokenizer_class="PreTrainedTokenizerFast", pad_token=None)
    update(folder / "tokenizer_config.json", chat_template=TEMPLATE)
    update(folder / "special_tokens_map.json", unk_token={"content": "<s>"})
    for name in ("tekken.json", "added_tokens.json"):
        update(folder / name)
    update(folder / "chat_template.json", chat_template=TEMPLATE)
    return folder


def export(model, change=lambda source: None, **keys):
    """All but the weights."""
    keys = {"model.name": str(model), "model.export_dtype": "source"} | {
        key.replace("__", "."): it for key, it in keys.items()
    }
    job = unflatten(keys)
    change(source := open_source(job))
    (folder := model.with_name(f"{model.name}-export")).mkdir()
    Exporter(source, job.model).finish({}, folder)
    return folder


def changed(model, folder):
    files = [it for it in model.iterdir() if it.suffix != ".safetensors"]
    copies = {it.name: it.read_bytes() for it in folder.iterdir()}
    return {it.name for it in files if copies.get(it.name) != it.read_bytes()}


def test_files_that_training_did_not_change_keep_their_bytes(model):
    assert changed(model, export(model)) == set()


def test_another_dtype_changes_that_key_alone(model):
    folder = export(model, model__export_dtype="bf16")
    assert changed(model, folder) == {"config.json"}
    assert read(folder / "config.json") == read(model / "config.json") | {"torch_dtype": "bfloat16"}
    assert AutoConfig.from_pretrained(folder).dtype == torch.bfloat16


def test_new_tokens_are_in_every_file_that_lists_tokens(model):
    folder = export(model, model__new_tokens="<a>,<b>", model__new_special_tokens="<c>")
    assert read(folder / "config.json") == read(model / "config.json") | {"vocab_size": 261}
    assert read(folder / "added_tokens.json") == {"<a>": 258, "<b>": 259, "<c>": 260}
    listed = read(folder / "tokenizer_config.json")["added_tokens_decoder"]
    assert [(listed[it]["content"], listed[it]["special"]) for it in ("258", "260")] == [
        ("<a>", False),
        ("<c>", True),
    ]
    tokenizer = AutoTokenizer.from_pretrained(folder)
    assert tokenizer("<a><c>").input_ids == [0, 258, 260] and tokenizer.unk_token == "<s>"
    assert not (folder / "tekken.json").exists()


def test_no_copied_file_hides_a_changed_template(model):
    template = TEMPLATE.replace(": ", "> ")
    folder = export(model, lambda source: setattr(source, "chat_template", template))
    assert changed(model, folder) == {"tokenizer_config.json", "tekken.json", "chat_template.json"}
    assert not (folder / "tekken.json").exists() and not (folder / "chat_template.json").exists()
    assert read(folder / "tokenizer_config.json")["chat_template"] == template
    assert AutoTokenizer.from_pretrained(folder).chat_template == template


def test_named_templates_are_kept(model):
    tokenizer = AutoTokenizer.from_pretrained(model)
    tokenizer.chat_template = named = {"default": TEMPLATE, "tool_use": f"Tools. {TEMPLATE}"}
    tokenizer.save_pretrained(model)
    assert AutoTokenizer.from_pretrained(export(model)).chat_template == named


def test_a_classifier_has_its_labels_and_its_pad_token(model):
    wanted = Classifier(("no", "yes", "maybe"), pad_token=1)
    folder = export(model, lambda source: make_classifier(source, wanted))
    assert Classifier.in_config(AutoConfig.from_pretrained(folder)) == wanted
    assert AutoTokenizer.from_pretrained(folder).pad_token == "</s>"
    assert read(folder / "config.json")["rope_theta"] == 1e5


@pytest.mark.parametrize("is_stated", [True, False])
def test_the_config_counts_no_layer_for_multi_token_prediction(tmp_path, is_stated):
    sizes = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
    model = tiny.save_model(
        tmp_path / "model", "glm4_moe", num_key_value_heads=2, intermediate_size=8, **sizes
    )
    config = {
        key: it for key, it in read(model / "config.json").items() if "mtp" not in key and "nextn" not in key
    }
    (model / "config.json").write_text(
        json.dumps(config | {"num_nextn_predict_layers": 1} if is_stated else config)
    )
    folder = export(model)
    for config in (read(folder / "config.json"), AutoConfig.from_pretrained(folder).to_dict()):
        assert not config.get("num_nextn_predict_layers") and not config.get("num_mtp_layers")


@pytest.mark.slow
def test_sentence_transformers_opens_an_export_with_its_modules(tmp_path, data, out):
    from ranks import train
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules as models

    body = models.Transformer(str(tiny.save_model(tmp_path / "body")))
    dense = models.Dense(32, 8)
    modules = [body, models.Pooling(32, "lasttoken"), dense, models.Normalize()]
    SentenceTransformer(modules=modules, device="cpu").save(str(tmp_path / "model"))
    tiny.save_model(tmp_path / "model")
    train(1, tmp_path / "model", data, out, train__steps=1).succeeded()
    opened = SentenceTransformer(str(out / "model"), device="cpu")
    assert list(map(type, opened)) == list(map(type, modules))
    assert torch.equal(opened[2].linear.weight, dense.linear.weight)


def test_the_token_that_ends_a_reply_in_the_jobs_template_becomes_the_end_token(tmp_path, data, out):
    template = "{% for m in messages %}{{ m.role }}:{{ m.content }}<|end|>{% endfor %}"
    template += "{% if add_generation_prompt %}assistant:{% endif %}"
    keys = {"data__chat": True, "data__chat_template": template, "model__new_special_tokens": "<|end|>"}
    train(1, tiny.save_model(tmp_path / "base"), data, out, train__steps=1, **keys).succeeded()
    tokenizer = AutoTokenizer.from_pretrained(out / "model")
    assert tokenizer.eos_token == "<|end|>" and tokenizer.pad_token == "</s>"
    assert read(out / "model/generation_config.json")["eos_token_id"] == [1, tokenizer.eos_token_id]


@pytest.mark.parametrize("name", ["preprocessor_config.json", "modules.json"])
def test_a_malformed_file_that_training_never_read_costs_no_export(model, name):
    (model / name).write_text("[,")
    assert (export(model) / "config.json").exists()
