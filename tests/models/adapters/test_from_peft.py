"""What peft saves opens here, and gives what peft gave."""

import json
import shutil
import warnings

import peft
import pytest
import tiny
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from ranks import infer, metrics, read_lines, train
from safetensors.torch import load_file, save_file
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForSequenceClassification

from stagerun.cli.main import main as stagerun
from stagerun.common.errors import JobError
from stagerun.models.weights.opening import open_source
from stagerun.preflight.checks import check_job
from stagerun.spec.job import unflatten

TEXTS = ["abc de", "a longer row of text", "h"]
STILL = {"train__steps": 1, "train__optimizer": "sgd", "train__lr": 1e-9, "train__microbatches": 2}
BOTH = ["embed_tokens", "lm_head"]
slow = pytest.mark.slow


def tokens():
    return [torch.tensor([tiny.tokenizer()(text).input_ids]) for text in TEXTS]


@pytest.fixture
def texts(tmp_path):
    rows = [{"text": text, "label": number % 2} for number, text in enumerate(TEXTS)]
    return tiny.save_rows(tmp_path / "texts.jsonl", rows)


def saved(base, folder, saving=None, **keys):
    torch.manual_seed(1)
    with warnings.catch_warnings(action="ignore"):
        model = peft.get_peft_model(base, peft.LoraConfig(**{"r": 2, "target_modules": ["q_proj"]} | keys))
        for parameter in filter(lambda it: it.requires_grad, model.parameters()):
            parameter.data += 0.1 * torch.randn_like(parameter)
        model.save_pretrained(folder, **saving or {})
    return model.eval()


@torch.no_grad()
def logprobs(model):
    return [-model(input_ids=it, labels=it).loss.item() * (it.shape[1] - 1) for it in tokens()]


def field(out, name):
    return [result[name] for result in read_lines(out / "results.jsonl")]


@pytest.mark.parametrize(
    ("tied", "size", "keys"),
    [
        (True, 258, {"modules_to_save": BOTH}),
        pytest.param(True, 270, {"modules_to_save": BOTH}, marks=slow),
        pytest.param(False, 270, {"modules_to_save": ["lm_head"]}, marks=slow),
        pytest.param(True, 258, {"modules_to_save": BOTH[:1], "ensure_weight_tying": True}, marks=slow),
        pytest.param(
            True, 258, {"modules_to_save": BOTH[1:], "saving": {"save_embedding_layers": False}}, marks=slow
        ),
        pytest.param(
            False, 260, {"rank_pattern": {r".*\.1\..*q_proj": 5}, "alpha_pattern": {"q_proj": 3}}, marks=slow
        ),
    ],
)
def test_resized_tables_and_patterns_score_merge_and_train_on(tmp_path, texts, tied, size, keys):
    base = AutoModelForCausalLM.from_pretrained(tiny.save_model(tmp_path / "base", tie_word_embeddings=tied))
    base.resize_token_embeddings(size, mean_resizing=False)
    wanted = logprobs(saved(base, adapter := tmp_path / "adapter", task_type="CAUSAL_LM", **keys))
    infer(2, adapter, texts, tmp_path / "scores").succeeded()
    assert field(tmp_path / "scores", "logprob") == pytest.approx(wanted, rel=1e-5)
    stagerun(["export", "--merge", str(adapter), str(tmp_path / "merged")])
    train(2, adapter, texts, run := tmp_path / "run", model__lora__merge=True, **STILL).succeeded()
    for merged in (tmp_path / "merged", run / "merged"):
        assert logprobs(AutoModelForCausalLM.from_pretrained(merged)) == pytest.approx(wanted, rel=1e-5)
    base = AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    base.resize_token_embeddings(size, mean_resizing=False)
    with warnings.catch_warnings(action="ignore"):
        assert logprobs(peft.PeftModel.from_pretrained(base, run / "model")) == pytest.approx(
            wanted, rel=1e-5
        )


@pytest.mark.parametrize("count", [pytest.param(1, marks=slow), 2])
def test_a_classifiers_adapter_predicts_merges_and_trains_on(llama, tmp_path, texts, count):
    base = AutoModelForSequenceClassification.from_pretrained(llama, num_labels=count)
    model = saved(base, adapter := tmp_path / "adapter", task_type="SEQ_CLS")
    logits = torch.cat([model(input_ids=it).logits for it in tokens()]).detach()
    infer(2, adapter, texts, out := tmp_path / "out", infer__task="classify").succeeded()
    if count == 1:
        assert field(out, "predicted") == pytest.approx(logits[:, 0].tolist(), abs=1e-5)
    else:
        found = torch.tensor([list(it.values()) for it in field(out, "probs")])
        torch.testing.assert_close(found, logits.softmax(1))
        train(2, adapter, texts, tmp_path / "run", train__task="classify", **STILL).succeeded()
        loss = torch.nn.functional.cross_entropy(logits, torch.tensor([0, 1, 0]))
        assert metrics(tmp_path / "run")[0]["loss"] == pytest.approx(loss.item(), rel=1e-5)
    stagerun(["export", "--merge", str(adapter), str(tmp_path / "merged")])
    merged = AutoModelForSequenceClassification.from_pretrained(tmp_path / "merged")
    torch.testing.assert_close(torch.cat([merged(it).logits for it in tokens()]), logits)


@slow
def test_a_config_beside_an_adapter_names_its_labels(llama, tmp_path, texts, out):
    base = AutoModelForSequenceClassification.from_pretrained(llama, id2label={0: "bad", 1: "good"})
    model = saved(base, adapter := tmp_path / "adapter", task_type="SEQ_CLS")
    base.config.save_pretrained(adapter)
    infer(1, adapter, texts, out, infer__task="classify").succeeded()
    wanted = model(input_ids=tokens()[0]).logits.softmax(1)[0].tolist()
    assert field(out, "probs")[0] == pytest.approx({"bad": wanted[0], "good": wanted[1]}, abs=1e-5)
    shutil.copytree(llama, adapter, dirs_exist_ok=True)
    infer(1, adapter, texts, tmp_path / "both").refused("both a whole model and")


@slow
def test_an_adapter_of_the_model_without_its_head_embeds(llama, tmp_path, texts, out):
    model = saved(AutoModel.from_pretrained(llama), tmp_path / "adapter", task_type="FEATURE_EXTRACTION")
    infer(2, tmp_path / "adapter", texts, out, infer__task="embed").succeeded()
    wanted = torch.cat([model(input_ids=it).last_hidden_state.mean(1) for it in tokens()])
    torch.testing.assert_close(torch.tensor(field(out, "embedding")), wanted)


@pytest.fixture(scope="module")
def adapter(llama, tmp_path_factory):
    saved(AutoModelForCausalLM.from_pretrained(llama), folder := tmp_path_factory.mktemp("adapter"))
    return folder


@settings(max_examples=15, deadline=None, derandomize=True)
@given(
    st.from_regex("x[a-z_]{1,9}", fullmatch=True)
    | st.sampled_from(["use_bdlora", "kasa_config", "lora_bias"]),
    st.sampled_from([True, 0, 0.5, "on", [1], {"a": 1}]),
)
def test_a_random_field_is_refused_before_the_queue_and_by_the_workers(
    adapter, data, tmp_path_factory, name, value
):
    folder = shutil.copytree(adapter, tmp_path_factory.mktemp("field"), dirs_exist_ok=True)
    config = json.loads((adapter / "adapter_config.json").read_text())
    (folder / "adapter_config.json").write_text(json.dumps(config | {name: value}))
    job = unflatten({"model.name": str(folder), "data.path": str(data), "out": str(folder / "run")})
    for check in (lambda: check_job(job, "infer", range(1, 2)), lambda: open_source(job)):
        with pytest.raises(JobError, match=f"it uses {name}"):
            check()


@pytest.mark.parametrize("name", ["model.layers.0.self_attn.q_proj.lora_E", "lm_head.original_module.weight"])
def test_an_extra_tensor_is_refused(adapter, tmp_path, name):
    file = shutil.copytree(adapter, tmp_path / "adapter") / "adapter_model.safetensors"
    save_file(load_file(adapter / file.name) | {f"base_model.model.{name}": torch.ones(2)}, file)
    with pytest.raises(SystemExit, match=name):
        stagerun(["export", "--merge", str(file.parent), str(tmp_path / "merged")])
