"""Rows that are longer than a pack, or than the model's positions."""

import feeding
import pytest
import tiny
import torch
from ranks import infer, metrics, read_lines, train
from tokenizers import processors
from transformers import AutoModel, AutoModelForCausalLM

from stagerun.cli.main import main as stagerun

ROWS = [{"text": "abcdefg"[: 1 + n % 7] * times} for n, times in enumerate([2, 40, 1, 3, 9, 1, 2, 70, 3, 1])]
SHORT_PACKS = {"data__micro_tokens": 32, "model__precision": "fp32"}


def logprobs(model, ids):
    logits = model(torch.tensor([ids])).logits[0, :-1]
    return -torch.nn.functional.cross_entropy(logits, torch.tensor(ids[1:]), reduction="sum")


@pytest.mark.parametrize("keys", [{}, {"data__streaming": True, "train__steps": 1}])
def test_a_long_row_is_whole_and_alone_in_its_pack(llama, tmp_path, keys):
    feed = feeding.feed(llama, tiny.save_rows(tmp_path / "rows.jsonl", ROWS), **SHORT_PACKS, **keys)
    packs = [pack for batch in feed.batches(2) for pack in batch.packs]
    assert sorted(n for pack in packs for n in pack.lengths) == sorted(len(it["text"]) + 2 for it in ROWS)
    assert all(len(pack) <= 32 or len(pack.lengths) == 1 for pack in packs)
    assert feed.long_packs() == [82, 72, 47]


@pytest.mark.parametrize(
    "positions", [{"family": "gpt2", "n_positions": 40}, {"max_position_embeddings": 40}]
)
def test_past_the_positions_a_text_is_split_and_a_reply_is_left_out(tmp_path, capsys, positions):
    model = tiny.save_model(tmp_path / "model", **positions)
    rows = [
        {"text": "t" * 60},
        {"prompt": "p", "completion": "c" * 60},
        {"prompt": "p", "completion": "c" * 36},
    ]
    found = []
    for number, own in enumerate([rows[:1], rows[1:]]):
        found += feeding.texts(model, tiny.save_rows(tmp_path / f"{number}.jsonl", own), **SHORT_PACKS)
    assert [labels for _, labels in found] == ["t" * 39, "t" * 21 + "</s>", "c" * 36 + "</s>"]
    output = capsys.readouterr().out
    assert "1 split at 40 tokens" in output and "1 dropped for having over 40 tokens" in output


@pytest.mark.parametrize(("task", "side"), [("embed", "right"), ("generate", "left")])
def test_truncation_keeps_the_special_tokens_as_the_tokenizer_does(tmp_path, task, side):
    model, tokenizer = tiny.save_model(tmp_path / "model"), tiny.tokenizer()
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        single="<s> $A </s>" if task == "embed" else "<s> $A", special_tokens=[("<s>", 0), ("</s>", 1)]
    )
    tokenizer.save_pretrained(model)
    text, tokenizer.truncation_side = "abcdefghijklmnopqrstuvwxyz", side
    data = tiny.save_rows(tmp_path / "rows.jsonl", [{"text": text}])
    keys = {"infer__task": task, "data__overlong": "truncate", "data__micro_tokens": 12}
    feed = feeding.feed(model, data, "infer", **keys)
    [sample] = feeding.samples(feed)
    assert sample.tokens.tolist() == tokenizer(text, truncation=True, max_length=12)["input_ids"]
    epoch = feed.rows.epoch(0, None)
    [again] = epoch.refit(epoch.replay(sample.row, sample.start, len(sample)))
    assert again.tokens.tolist() == sample.tokens.tolist()


def test_the_planner_counts_a_long_row(llama, tmp_path, capsys):
    def activations(length):
        data = tiny.save_rows(tmp_path / f"{length}.jsonl", [{"text": "a" * length}])
        stagerun(["plan", f"--model={model}", f"--data={data}", "-j", "1x1", "data.micro_tokens=2000"])
        return float(next(it for it in capsys.readouterr().out.splitlines() if "M " in it).split()[3])

    model = tmp_path / "model"
    tiny.config(
        "llama", hidden_size=1024, intermediate_size=4096, max_position_embeddings=2**15
    ).save_pretrained(model)
    tiny.tokenizer().save_pretrained(model)
    assert activations(20_000) == pytest.approx(10 * activations(100), rel=0.1)


@pytest.mark.parametrize(
    "schedule",
    ["1f1b", *(pytest.param(it, marks=pytest.mark.slow) for it in ("zero_bubble_v", "interleaved_1f1b"))],
)
def test_a_step_with_long_rows_is_that_of_plain_transformers(tmp_path, out, schedule):
    folder = tiny.save_model(tmp_path / "model", num_hidden_layers=4)
    data = tiny.save_rows(tmp_path / "rows.jsonl", ROWS)
    keys = {"train__steps": 2, "train__microbatches": 8, "train__lr": 1e-12, "parallel__schedule": schedule}
    train(2, folder, data, out, data__eval_path=data, **keys, **SHORT_PACKS).succeeded()
    model, ids = (
        AutoModelForCausalLM.from_pretrained(folder),
        [[*tiny.tokenizer()(it["text"]).input_ids, 1] for it in ROWS],
    )
    loss = -sum(logprobs(model, it) for it in ids) / sum(len(it) - 1 for it in ids)
    loss.backward()
    norm = torch.cat([it.grad.flatten() for it in model.parameters()]).norm()
    for line in (it for it in metrics(out) if "loss" in it):
        assert (line["loss"], line["grad_norm"]) == pytest.approx((loss.item(), norm.item()), rel=1e-4)
    assert metrics(out)[-1]["eval_loss"] == pytest.approx(loss.item(), rel=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("task", ["score", "embed", "generate"])
def test_inference_on_long_rows_is_that_of_plain_transformers(llama, tmp_path, out, task):
    keys = {"infer__max_new_tokens": 3, "infer__token_logprobs": True} if task == "generate" else {}
    data = tiny.save_rows(tmp_path / "rows.jsonl", ROWS)
    infer(2, llama, data, out, infer__task=task, parallel__pp=2, **keys, **SHORT_PACKS).succeeded()
    model = (AutoModel if task == "embed" else AutoModelForCausalLM).from_pretrained(llama)
    for row, result in zip(ROWS, read_lines(out / "results.jsonl"), strict=True):
        ids = tiny.tokenizer()(row["text"]).input_ids
        if task == "score":
            assert result["logprob"] == pytest.approx(logprobs(model, ids).item(), rel=1e-4)
        elif task == "embed":
            assert result["embedding"] == pytest.approx(
                model(torch.tensor([ids]))[0][0].mean(0).tolist(), abs=1e-4
            )
        else:
            whole = model.generate(torch.tensor([ids]), max_new_tokens=3, do_sample=False)
            assert result["token_ids"] == whole[0, len(ids) :].tolist()


@pytest.mark.slow
@pytest.mark.parametrize("task", ["dpo", "reward", "grpo"])
def test_pairs_and_prompts_give_the_same_step_in_any_size_of_pack(llama, tmp_path, task):
    rows = [{"prompt": it["text"], "chosen": " yes", "rejected": " no"} for it in ROWS[:4]]
    keys = {"train__task": task, "train__steps": 1, "train__microbatches": 4, "model__precision": "fp32"}
    if task == "grpo":
        keys |= {"rl__rewards": "regex", "rl__regex": "^.?[a-zA-Z]", "rl__prompts": 4, "rl__samples": 4}
        keys |= {"infer__max_new_tokens": 4}
    data, found = tiny.save_rows(tmp_path / "rows.jsonl", rows), []
    for ranks, budget in ((2, 32), (1, 1024)):
        train(ranks, llama, data, tmp_path / str(budget), data__micro_tokens=budget, **keys).succeeded()
        found.append([metrics(tmp_path / str(budget))[0][name] for name in ("loss", "grad_norm", "tokens")])
    assert found[0] == pytest.approx(found[1], rel=1e-3) and found[0][1] > 0
