"""An export's README.md: its front matter, what it leaves out, and its snippet."""

import re

import families
import pytest
import tiny
import torch
from huggingface_hub import ModelCard
from peft import AutoPeftModelForCausalLM
from ranks import infer, metrics, read_lines, train
from transformers import AutoTokenizer

from stagerun.cli.main import main as stagerun
from stagerun.models.classifier import Classifier
from stagerun.models.weights.export.model_card import save_card
from stagerun.models.weights.source import ModelSource
from stagerun.spec.model_format import ModelFormat

TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}</s>{% endfor %}"
TEMPLATE += "{% if add_generation_prompt %}assistant: {% endif %}"
QUESTION, ANSWER = {"role": "user", "content": "What is 2 + 2?"}, {"role": "assistant", "content": "It is 4."}
LORA = {"model__lora__rank": 2, "model__lora__merge": True, "train__steps": 2, "train__lr": 0.01}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = tiny.save_model(tmp_path_factory.mktemp("private-base"), num_hidden_layers=1)
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    (folder / "README.md").write_text(
        "---\nlicense: other\nlicense_name: 'a: b'\nbase_model: not/this\n---\n"
    )
    return folder


def run_snippet(folder, monkeypatch):
    monkeypatch.chdir(folder)
    [code] = re.findall(r"^```python\n(.*?)^```", (folder / "README.md").read_text(), re.M | re.S)
    exec(code, names := {})
    return names


def test_a_card_has_the_runs_results_and_prompts_as_training_did(base, tmp_path, out, monkeypatch):
    rows = [{"messages": [{"role": "user", "content": f"secret {it}"}, ANSWER]} for it in range(4)]
    data = tiny.save_rows(tmp_path / "private.jsonl", rows)
    keys = {"data__system": "Be brief.", "data__eval_path": data, "model__new_tokens": "<a>,<b>,<c>"}
    train(1, base, data, out, **LORA, **keys).succeeded()
    replies = []
    for name, library in (("model", "peft"), ("merged", "transformers")):
        card = ModelCard.load(out / name / "README.md")
        assert (card.data.license, card.data.license_name, card.data.base_model) == ("other", "a: b", None)
        assert (card.data.library_name, card.data.tags) == (library, ["stagerun", "causal_lm", "lora"])
        results = {it.metric_type: it.metric_value for it in card.data.eval_results}
        assert results["loss"] == pytest.approx(metrics(out)[-1]["eval_loss"], rel=1e-3)
        assert not re.search(f"secret|private|second|{tmp_path.parent}", str(card))
        names = run_snippet(out / name, monkeypatch)
        prompt = names["tokenizer"].decode(names["inputs"].input_ids[0])
        assert prompt == "system: Be brief.</s>user: What is 2 + 2?</s>assistant: "
        replies.append(names["output"])
    assert replies[0] == replies[1]
    for number, given in enumerate((out, out / "model")):
        stagerun(["export", str(given), str(tmp_path / str(number)), "--merge"])
        assert (tmp_path / f"{number}/README.md").read_bytes() == (out / "merged/README.md").read_bytes()


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["chats", "texts", "classes"])
def test_a_snippet_reads_a_head_where_inference_does(base, tmp_path, out, monkeypatch, kind):
    other = {"role": "assistant", "content": "No."}
    rows, asked = {
        "chats": (
            [{"chosen": [QUESTION, ANSWER], "rejected": [QUESTION, other]}],
            {"messages": [QUESTION, ANSWER]},
        ),
        "texts": (
            [{"prompt": "Well?", "chosen": " Yes.", "rejected": " No."}],
            {"prompt": "What is 2 + 2?", "completion": " It is 4."},
        ),
        "classes": ([{"text": it, "label": it} for it in "abc"], {"text": "What is 2 + 2?"}),
    }[kind]
    task = "classify" if kind == "classes" else "reward"
    train(1, base, tiny.save_rows(tmp_path / "rows.jsonl", rows), out, train__task=task, **LORA).succeeded()
    asked = tiny.save_rows(tmp_path / "asked.jsonl", [asked])
    infer(1, out / "model", asked, tmp_path / "scored", infer__task="classify").succeeded()
    [result] = read_lines(tmp_path / "scored/results.jsonl")
    for name in ("model", "merged"):
        output = torch.tensor(run_snippet(out / name, monkeypatch)["output"])
        if kind == "classes":
            assert output.softmax(0).tolist() == pytest.approx(list(result["probs"].values()), abs=1e-4)
        else:
            assert output.item() == pytest.approx(result["predicted"], abs=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(("family", "keys"), [("qwen3_5", {}), ("llama", {"model__quantize": "nf4"})])
def test_an_adapters_snippet_opens_the_base_that_it_was_trained_on(
    tmp_path, data, out, monkeypatch, family, keys
):
    if keys:
        model = tiny.save_model(tmp_path / "model", hidden_size=64, intermediate_size=64, head_dim=16)
    else:
        model = families.save(tmp_path / "model", family)
    train(1, model, data, out, **LORA, **keys).succeeded()
    adapted, merged = (run_snippet(out / name, monkeypatch) for name in ("model", "merged"))
    logits = [it["model"](**it["inputs"]).logits for it in (adapted, merged)]
    tolerance = 1e-4
    if keys:
        # bitsandbytes may compute in bf16. It must still be far nearer than the base that was never rounded.
        plain = AutoPeftModelForCausalLM.from_pretrained(out / "model")(**merged["inputs"]).logits
        tolerance = (plain - logits[1]).abs().max().item() / 4
    torch.testing.assert_close(*logits, atol=tolerance, rtol=0)


def test_a_classifier_that_transformers_would_misread_gets_no_snippet(base, tmp_path):
    source = ModelSource(str(base))
    source.become(Classifier(("a", "b"), pooling="mean"))
    save_card(source, tmp_path)
    card = (tmp_path / "README.md").read_text()
    assert "```" not in card and "pipeline_infer" in card


def test_a_system_message_stays_text_in_the_snippet(base, tmp_path, monkeypatch):
    system = "'\"\\\n```\n---\nraise SystemExit\u2028{{ 1 }}"
    folder = tiny.save_model(tmp_path / "export", num_hidden_layers=1)
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    source = ModelSource(str(base))
    source.exported_format = ModelFormat(version=1, chat="prompts", system=system)
    # As for a template that cannot hold it.
    source.exported_template = TEMPLATE
    save_card(source, folder)
    prompt = run_snippet(folder, monkeypatch)["inputs"].input_ids[0]
    assert AutoTokenizer.from_pretrained(base).decode(prompt).startswith(f"system: {system}</s>user")


@pytest.mark.parametrize("text", ["---\n[1, 2]\n---\n", "---\na: [\n---\n", "No front matter."])
def test_a_malformed_card_of_the_source_stops_no_export(tmp_path, text):
    model = tiny.save_model(tmp_path, num_hidden_layers=1)
    (model / "README.md").write_text(text)
    save_card(ModelSource(str(model)), model)
    assert ModelCard.load(model / "README.md").data.license is None
