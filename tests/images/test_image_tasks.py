"""Preferences, GRPO, classifiers, scores and embeddings on rows with images, against the plain model."""

import itertools
import shutil

import policy_gradient
import preferences
import pytest
import torch
import torch.nn.functional as F
from plain_training import assert_lines
from plain_vision import PlainVision, assert_replies, gradients_of, one_step
from ranks import infer, metrics, read_lines, train
from reference import assert_close, weights
from rewards import named
from safetensors.torch import load_file
from transformers import AutoModel, AutoModelForSequenceClassification
from vision_models import chats, message, save_chats

STAGES = {"parallel__pp": 2}
GRPO = policy_gradient.KEYS | STAGES | {"rl__prompts": 8, "rl__samples": 3, "rl__rewards": named("low_ids")}
GRPO |= {"data__micro_tokens": 160, "infer__max_new_tokens": 4, "train__lr": 0.05}


def assert_trained(out, plain):
    assert_close(weights(out / "model"), dict(plain.model.named_parameters()), 1e-4)


class _Sides(PlainVision):
    def logprobs(self, row, end):
        """As `preferences` asks for one side of a pair."""
        prompt = row["prompt"]
        return super().logprobs(prompt | {"messages": prompt["messages"] + row["completion"]}, last_only=True)


@pytest.mark.parametrize(("family", "unfrozen"), [("qwen3_vl", []), ("gemma3", ["projector"])])
def test_dpo_takes_the_plain_steps(vision_model, tmp_path, out, family, unfrozen):
    prompts = chats(replies=False)[:6]
    sides = [{"chosen": it["messages"][-1:], "rejected": [message("assistant", "A cat.")]} for it in chats()]
    pairs = list(zip(prompts, sides, strict=False))
    rows = [{"prompt": prompt["messages"], "images": prompt["images"]} | both for prompt, both in pairs]
    model, data = vision_model(family), save_chats(tmp_path / "pairs.jsonl", rows)
    keys = preferences.KEYS | STAGES | {"train__task": "dpo", "data__micro_tokens": 256}
    keys |= {"model__unfreeze": ",".join(unfrozen)} if unfrozen else {}
    train(2, model, data, out, data__eval_path=data, **keys).succeeded()
    plain = _Sides(model, data).train_only("text", *unfrozen)
    assert_lines(
        out, preferences.two_steps(plain, [{"prompt": it} | both for it, both in pairs], preferences.dpo)
    )
    assert_trained(out, plain)


def _policy_loss(plain, lines):
    prompts, total = chats(replies=False), 0
    for row, group in itertools.groupby(lines, lambda it: it["row"]):
        group = list(group)
        rewards = torch.tensor([it["reward"] for it in group], dtype=torch.float32)
        for line, advantage in zip(group, (rewards - rewards.mean()) / (rewards.std() + 1e-4), strict=True):
            assert line["prompt_ids"] == plain.inputs(prompts[row], prompt=True)["input_ids"][0].tolist()
            total -= advantage * plain.reply_logprobs(prompts[row], line["token_ids"]).sum()
    return total / sum(len(it["token_ids"]) for it in lines)


def assert_follows_its_rollouts(model, prompts, out):
    train(2, model, prompts, out, **GRPO).succeeded()
    plain = PlainVision(model, prompts).train_only("text")
    optimizer, expected = torch.optim.SGD(plain.model.parameters(), lr=GRPO["train__lr"]), []
    for step in (1, 2):
        lines = policy_gradient.rollouts(out, step)
        assert len(lines) == 24
        optimizer.zero_grad()
        gradients = gradients_of(plain, loss := _policy_loss(plain, lines))
        norm = torch.nn.utils.get_total_norm(gradients.values())
        expected.append({"loss": loss.item(), "grad_norm": norm.item()})
        optimizer.step()
    assert_lines(out, expected)
    assert_trained(out, plain)


@pytest.mark.parametrize("family", ["smolvlm", "gemma3"])
def test_grpo_follows_the_plain_gradient_of_its_rollouts(vision_model, image_prompts, out, family):
    assert_follows_its_rollouts(vision_model(family), image_prompts, out)


def test_a_reply_may_hold_an_images_placeholder(vision_model, image_prompts, tmp_path, out):
    """There it is a token like any other, and stands for no image."""
    model = shutil.copytree(vision_model("qwen2_5_vl"), tmp_path / "model")
    plain = PlainVision(model, image_prompts)
    [usual], _ = plain.generate(chats(replies=False)[0], 1)
    head, placeholder = plain.model.lm_head.weight.data, plain.model.config.image_token_id
    head[placeholder] = 4 * head[usual]
    plain.model.save_pretrained(model)
    assert placeholder in plain.generate(chats(replies=False)[0], 3)[0]
    assert_replies(plain, model, image_prompts, tmp_path / "replies", 1, most=3)
    assert_follows_its_rollouts(model, image_prompts, out)
    assert any(placeholder in it["token_ids"][:-1] for it in policy_gradient.rollouts(out, 1))


@pytest.mark.parametrize("family", ["gemma3", "qwen3_5"])
def test_a_classifier_steps_and_predicts_as_transformers_does(vision_model, tmp_path, out, family):
    torch.manual_seed(0)
    start = AutoModelForSequenceClassification.from_pretrained(
        vision_model(family), id2label={0: "no", 1: "yes"}, attn_implementation="eager"
    )
    start.score.weight.data *= 10
    model = shutil.copytree(vision_model(family), tmp_path / "model")
    start.save_pretrained(model)
    classes = torch.tensor([0, 1, 1, 0, 1, 0, 0, 1])
    rows = [row | {"label": ["no", "yes"][it]} for row, it in zip(chats(), classes, strict=True)]
    data = save_chats(tmp_path / "labelled.jsonl", rows)
    train(
        2, model, data, out, **one_step() | STAGES | {"train__task": "classify", "train__lr": 0.1}
    ).succeeded()

    def logits(plain):
        return torch.cat([plain.model(**plain.inputs(row), use_cache=False).logits for row in rows])

    plain = PlainVision(model, data, start).train_only("text")
    gradients = gradients_of(plain, loss := F.cross_entropy(logits(plain), classes))
    assert metrics(out)[0]["loss"] == pytest.approx(loss.item(), rel=1e-5)
    tuned, report = AutoModelForSequenceClassification.from_pretrained(
        out / "model", output_loading_info=True
    )
    assert not any(report.values())
    before, after = start.state_dict(), tuned.state_dict()
    assert_close({name: (before[name] - after[name]) / 0.1 for name in gradients}, gradients, 1e-3)
    infer(2, out / "model", data, tmp_path / "classes", infer__task="classify").succeeded()
    wanted = logits(PlainVision(out / "model", data, tuned)).softmax(1).tolist()
    for line, (no, yes) in zip(read_lines(tmp_path / "classes/results.jsonl"), wanted, strict=True):
        assert line["probs"] == pytest.approx({"no": no, "yes": yes}, abs=1e-4)


def test_a_new_head_classifies_images_where_transformers_has_no_classifier(vision_model, tmp_path, out):
    rows = [row | {"label": ["no", "yes"][number % 2]} for number, row in enumerate(chats())]
    model, data = vision_model("smolvlm"), save_chats(tmp_path / "labelled.jsonl", rows)
    train(
        2, model, data, out, **one_step() | STAGES | {"train__task": "classify", "train__lr": 0.1}
    ).succeeded()
    infer(1, out / "model", data, tmp_path / "classes", infer__task="classify").succeeded()
    plain = PlainVision(out / "model", data, AutoModel.from_pretrained(out / "model"))
    stored = {key: it for file in out.glob("model/*.safetensors") for key, it in load_file(file).items()}
    for row, line in zip(rows, read_lines(tmp_path / "classes/results.jsonl"), strict=True):
        no, yes = (stored["score.weight"] @ plain.hidden(row)[-1]).softmax(0).tolist()
        assert line["probs"] == pytest.approx({"no": no, "yes": yes}, abs=1e-4)


def _with_paths_in_parts(row):
    paths = iter(row.pop("images"))
    for part in (part for it in row["messages"] for part in it["content"] if part["type"] == "image"):
        part["path"] = next(paths)
    return row


@pytest.mark.parametrize("family", ["gemma4", "qwen3_vl"])
def test_scores_are_the_plain_ones_with_paths_in_the_parts(vision_model, tmp_path, out, family):
    data = save_chats(tmp_path / "parts.jsonl", list(map(_with_paths_in_parts, chats())))
    infer(2, vision_model(family), data, out, data__micro_tokens=256).succeeded()
    plain = PlainVision(vision_model(family), data)
    for row, line in zip(chats(), read_lines(out / "results.jsonl"), strict=True):
        expected = plain.logprobs(row)
        assert line["tokens"] == len(expected)
        assert line["logprob"] == pytest.approx(expected.sum().item(), rel=1e-5)


@pytest.mark.parametrize(("family", "pooling"), [("qwen2_5_vl", "last"), ("mistral3", "mean")])
def test_embeddings_are_the_plain_ones(vision_model, image_chats, out, family, pooling):
    keys = {"infer__task": "embed", "infer__pooling": pooling, "data__micro_tokens": 128}
    infer(2, vision_model(family), image_chats, out, **keys).succeeded()
    plain = PlainVision(vision_model(family), image_chats)
    for row, line in zip(chats(), read_lines(out / "results.jsonl"), strict=True):
        hidden = plain.hidden(row).detach()
        wanted = hidden[-1] if pooling == "last" else hidden.mean(0)
        torch.testing.assert_close(torch.tensor(line["embedding"]), wanted, rtol=1e-4, atol=2e-5)
