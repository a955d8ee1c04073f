"""A tuned model stops where its replies end, and its folder holds all that the source's did."""

import json

import pytest
import styles
import tiny
from ranks import infer, read_lines, train
from styles import reply, user
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

from stagerun.models.weights.export.side_files import save_side_files
from stagerun.models.weights.source import ModelSource

STOPS = {
    "chatml": {"<|end|>"},
    "ends_no_turn": {"<|user|>", "<|tool|>"},
    "answers_inside_the_turn": {"<|end|>", "<|tool|>"},
    "channels": {"<|done|>", "<|call|>"},
    "no_control_tokens": set(),
}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return styles.save_model(tmp_path_factory.mktemp("base"))


@pytest.mark.parametrize("style", STOPS)
def test_an_export_stops_on_what_ends_a_reply_and_on_nothing_inside_one(base, tmp_path, style):
    save_side_files(ModelSource(str(base), styles.STYLES[style]), tmp_path, generates=True)
    stops = GenerationConfig.from_pretrained(tmp_path).eos_token_id
    names = styles.tokenizer().convert_ids_to_tokens(stops if isinstance(stops, list) else [stops])
    assert set(names) == {"</s>"} | STOPS[style]


@pytest.mark.parametrize(
    ("style", "keys"),
    [("ends_no_turn", {}), ("chatml", {"model__lora__rank": 16, "model__lora__merge": True})],
)
def test_a_tuned_base_model_stops_here_and_in_plain_generate(tmp_path, out, style, keys):
    model = styles.save_model(tmp_path / "base", num_hidden_layers=1, initializer_range=0.2)
    question = user("Capital?")
    data = tiny.save_rows(tmp_path / "rows.jsonl", [{"messages": [question, reply("Paris.")]}])
    (tmp_path / "chat.jinja").write_text(styles.STYLES[style])
    keys = keys | {"data__chat_template": tmp_path / "chat.jinja", "data__micro_tokens": 64}
    train(1, model, data, out, train__steps=60, train__lr=1e-2, train__microbatches=1, **keys).succeeded()
    infer(1, out / "model", data, tmp_path / "replies", infer__task="generate").succeeded()
    [result] = read_lines(tmp_path / "replies/results.jsonl")
    assert (result["generated"], result["finish"]) == ("Paris.", "eos")

    whole = out / ("merged" if "model__lora__merge" in keys else "model")
    tokenizer = AutoTokenizer.from_pretrained(whole)
    prompt = tokenizer.apply_chat_template([question], add_generation_prompt=True, return_tensors="pt")
    tokens = AutoModelForCausalLM.from_pretrained(whole).generate(**prompt, max_new_tokens=20)[0]
    assert tokenizer.decode(tokens[prompt["input_ids"].shape[1] : -1]) == "Paris."


def test_an_export_carries_the_sources_other_files_and_none_about_its_weights(tmp_path, data, out):
    model = tiny.save_model(tmp_path / "model", shard="20KB")
    carried = ["tokenizer.model", "preprocessor_config.json", "processor_config.json", "LICENSE", "NOTICE.md"]
    left = ["pytorch_model.bin", "trainer_state.json", "rows.jsonl"]
    for name in [*carried, *left, "README.md"]:
        (model / name).write_text(json.dumps({"name": name}))
    train(1, model, data, out, train__steps=1).succeeded()
    for name in carried:
        assert (out / "model" / name).read_bytes() == (model / name).read_bytes()
    assert not any((out / "model" / name).exists() for name in [*left, "model.safetensors.index.json"])
    assert "README.md" not in (out / "model/README.md").read_text()
