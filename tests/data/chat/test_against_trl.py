"""For each shape of data, the tokens, the labels and the losses are those of TRL's trainers."""

import feeding
import preferences
import pytest
import styles
import tiny
import torch
from plain_training import assert_lines
from ranks import train
from styles import CHATML, call, reply, user

from stagerun.tasks.preference.packing import sides

pytestmark = pytest.mark.slow
KEYS = preferences.KEYS | {"data__micro_tokens": 64, "train__microbatches": 4}
TOOLS = [{"type": "function", "function": {"name": "tide"}}]
CALLING = [user("Tide?"), reply("", tool_calls=[call({"at": "noon"})]), {"role": "tool", "content": "low"}]
WORDS = [
    ("Sky?", " blue", " green"),
    ("What is 2 + 2?", " 4", " It is 5"),
    ("Name a sea:", " Baltic", " Nile"),
]
# Its turns end in their last token, since TRL gives a completion's labels to whatever follows that.
TEMPLATE = CHATML.replace("{{ '\n' }}", "")
FINE_TUNING = {
    "text": [{"text": asked + good} for asked, good, _ in WORDS],
    "prompt and completion": [{"prompt": asked, "completion": good} for asked, good, _ in WORDS],
    "chat": [{"messages": [user(asked), reply(bad), user("No."), reply(good)]} for asked, good, bad in WORDS],
    "chat's completion": [{"prompt": [user(asked)], "completion": [reply(good)]} for asked, good, _ in WORDS],
    "tools": [{"messages": [*CALLING, reply(good)], "tools": TOOLS} for _, good, _ in WORDS],
}
PAIRS = {
    "explicit": [{"prompt": asked, "chosen": good, "rejected": bad} for asked, good, bad in WORDS],
    "implicit": [{"chosen": asked + good, "rejected": asked + bad} for asked, good, bad in WORDS],
    "no spaces": [{"chosen": "首都は。東京", "rejected": "首都は。大阪"}],
    "chats": [
        {"prompt": [user(q)], "chosen": [reply(good)], "rejected": [reply(bad)]} for q, good, bad in WORDS
    ],
    "whole chats": [
        {"chosen": [user(q), reply(good)], "rejected": [user(q), reply(bad)]} for q, good, bad in WORDS
    ],
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return styles.save_model(tmp_path_factory.mktemp("peer") / "model", TEMPLATE)


def trained_by_trl(kind, model, rows, folder, **settings):
    """The rows as it tokenized them, and the losses of two steps."""
    import trl
    from datasets import Dataset

    settings |= {"use_cpu": True, "bf16": False, "model_init_kwargs": {"dtype": torch.float32}}
    settings |= {"optim": "sgd", "learning_rate": KEYS["train__lr"], "lr_scheduler_type": "constant"}
    settings |= {"per_device_train_batch_size": len(rows), "max_steps": 2, "max_grad_norm": 0}
    settings |= {"logging_steps": 1, "save_strategy": "no", "report_to": "none"}
    config = getattr(trl, f"{kind}Config")(output_dir=str(folder), **settings)
    trainer = getattr(trl, f"{kind}Trainer")(str(model), args=config, train_dataset=Dataset.from_list(rows))
    trainer.train()
    return trainer, [{"loss": line["loss"]} for line in trainer.state.log_history[:2]]


@pytest.mark.parametrize("shape", FINE_TUNING)
def test_fine_tuning(model, tmp_path, out, shape):
    rows = FINE_TUNING[shape]
    trainer, losses = trained_by_trl(
        "SFT", model, rows, tmp_path / "trl", assistant_only_loss="messages" in rows[0]
    )
    data = tiny.save_rows(tmp_path / "rows.jsonl", rows)
    for ours, row in zip(feeding.samples(feeding.feed(model, data)), trainer.train_dataset, strict=True):
        theirs = trainer.data_collator([row])
        assert ours.tokens.tolist() == theirs["input_ids"][0].tolist()
        assert ours.labelled[1:].tolist() == (theirs["labels"][0, 1:] != -100).tolist()
    train(1, model, data, out, **KEYS).succeeded()
    assert_lines(out, losses)


@pytest.mark.parametrize("shape", PAIRS)
def test_dpo(model, tmp_path, out, shape):
    trainer, losses = trained_by_trl("DPO", model, PAIRS[shape], tmp_path / "trl")
    data = tiny.save_rows(tmp_path / "rows.jsonl", PAIRS[shape])
    pairs = feeding.samples(feeding.feed(model, data, train__task="dpo"))
    for pair, row in zip(pairs, trainer.train_dataset, strict=True):
        for ours, name in zip(sides(pair), ("chosen_ids", "rejected_ids"), strict=True):
            assert ours.tokens.tolist() == row["prompt_ids"] + row[name]
            assert ours.tokens[ours.labelled].tolist() == row[name]
    train(1, model, data, out, train__task="dpo", **KEYS).succeeded()
    assert_lines(out, losses)


@pytest.mark.parametrize("streaming", [False, True])
def test_a_reward_model_with_margins(model, tmp_path, out, streaming):
    rows = [row | {"margin": margin} for row, margin in zip(PAIRS["explicit"], (0.0, 3.0, 0.5), strict=True)]
    # TRL needs a margin in every row, and here the first has none.
    data = tiny.save_rows(tmp_path / "rows.jsonl", [PAIRS["explicit"][0], *rows[1:]])
    keys = KEYS | {"train__task": "reward", "data__streaming": streaming, "data__micro_tokens": 128}
    train(1, model, data, tmp_path / "drawn", **keys | {"train__lr": 0}).succeeded()
    trainer, losses = trained_by_trl("Reward", tmp_path / "drawn/model", rows, tmp_path / "trl")
    pairs = feeding.samples(feeding.feed(model, data, train__task="reward"))
    for pair, row in zip(pairs, trainer.train_dataset, strict=True):
        assert [it.tokens.tolist() for it in sides(pair)] == [row["chosen_ids"], row["rejected_ids"]]
    train(1, model, data, out, **keys).succeeded()
    assert_lines(out, losses)
