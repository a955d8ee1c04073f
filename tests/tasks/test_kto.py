"""KTO, against its definition on the plain model, and against TRL."""

import faults
import feeding
import preferences
import pytest
import tiny
import torch
from plain_training import assert_lines, assert_trained
from preferences import KTO, started_as_the_job, two_kto_steps
from ranks import metrics, train
from reference import Reference, weights

from stagerun.cli.main import main as stagerun

slow = pytest.mark.slow
LORA = {"model__lora__rank": 4}


def unpaired(pairs):
    return [
        {"prompt": it["prompt"], "completion": it[side], "label": side == "chosen"}
        for it in pairs
        for side in ("chosen", "rejected")
    ]


@pytest.fixture(scope="module")
def rows():
    return preferences.labelled(14)


@pytest.fixture(scope="module")
def data(tmp_path_factory, rows):
    return tiny.save_rows(tmp_path_factory.mktemp("kto") / "rows.jsonl", rows)


@pytest.mark.parametrize(
    ("ranks", "keys"),
    [
        (2, {}),
        pytest.param(1, LORA, marks=slow),
        pytest.param(4, {"parallel__pp": 2, "parallel__shard": True}, marks=slow),
        pytest.param(3, {"data__streaming": True}, marks=slow),
    ],
)
def test_two_steps_equal_the_plain_ones(llama, rows, data, tmp_path, out, ranks, keys):
    reference = started_as_the_job(llama, tmp_path, keys)
    expected = two_kto_steps(reference, rows)
    assert "model__lora__rank" in keys or expected[1]["kl"] > 0.01
    outcome = train(ranks, llama, data, out, faults.in_small_pieces, **KTO | keys, data__eval_path=data)
    assert ("train.undesirable_weight=2.5 would" in outcome.succeeded().output) != ("data__streaming" in keys)
    assert_lines(out, expected)
    assert_trained(llama, out, reference)


@slow
def test_a_pair_counts_as_two_rows(llama, tmp_path, out):
    pairs = preferences.pairs(9)
    data = tiny.save_rows(tmp_path / "pairs.jsonl", pairs)
    train(2, llama, data, out, **KTO, data__eval_path=data).succeeded()
    assert_lines(out, two_kto_steps(Reference(llama), unpaired(pairs), together=2))


@slow
def test_the_losses_are_those_of_trl(llama, rows, tmp_path, out):
    from datasets import Dataset
    from trl import KTOConfig, KTOTrainer

    config = KTOConfig(
        **preferences.trl_settings(tmp_path / "trl", len(rows)), beta=0.3, undesirable_weight=1.5
    )
    trainer = KTOTrainer(str(llama), args=config, train_dataset=Dataset.from_list(rows))
    trainer.train()
    names = {
        "loss": "loss",
        "kl": "kl",
        "reward_chosen": "rewards/chosen",
        "reward_margin": "rewards/margins",
    }
    expected = [{ours: it[theirs] for ours, theirs in names.items()} for it in trainer.state.log_history[:2]]
    assert expected[1]["kl"] > 0.01
    # TRL shuffles the rows, and then gives each prompt the completion before it.
    data = tiny.save_rows(tmp_path / "rows.jsonl", list(Dataset.from_list(rows).shuffle(seed=config.seed)))
    train(2, llama, data, out, **KTO).succeeded()
    assert_lines(out, expected)


@slow
def test_a_run_resumes_on_another_layout_and_scores_the_epochs_that_it_gains(llama, tmp_path, out):
    data = tiny.save_rows(tmp_path / "rows.jsonl", unpaired(preferences.pairs(20)))
    keys = KTO | {"data__micro_tokens": 48, "train__microbatches": 4, "data__eval_fraction": 0.2}
    train(1, llama, data, tmp_path / "whole", **keys | {"train__steps": 9}).succeeded()
    train(2, llama, data, out, **keys | {"train__steps": 3}).succeeded()
    assert "reference's" in train(3, llama, data, out, **keys | {"train__steps": 9}).succeeded().output
    torch.testing.assert_close(weights(out / "model"), weights(tmp_path / "whole/model"), rtol=0, atol=1e-5)
    for name in ("loss", "kl", "eval_loss", "eval_kl"):
        assert metrics(out)[-1][name] == pytest.approx(metrics(tmp_path / "whole")[-1][name], abs=1e-4)


@slow
def test_each_mean_reward_of_a_mix_is_over_the_completions_of_its_label(llama, rows, tmp_path, out):
    keys = {"train__best": "eval_reward_margin"}
    for name, label in (("good", True), ("bad", False)):
        file = tiny.save_rows(tmp_path / f"{name}.jsonl", [it for it in rows if it["label"] == label])
        keys |= {f"data__mix__{name}__path": file, f"data__mix__{name}__eval_path": file}
    train(1, llama, "", out, **KTO | keys).succeeded()
    last = metrics(out)[-1]
    good, bad = last["eval_reward_chosen_good"], last["eval_reward_rejected_bad"]
    assert [last[f"eval_reward_{it}"] for it in ("chosen", "rejected", "margin")] == pytest.approx(
        [good, bad, good - bad]
    )


def test_steps_mix_the_labels_even_if_each_label_has_a_length_of_its_own(llama, tmp_path):
    rows = [
        {"prompt": f"{n:03}", "completion": "a" * (11 if n % 2 else 12), "label": n % 2} for n in range(80)
    ]
    keys = {"train__task": "kto", "data__micro_tokens": 128, "data__shuffle": False}
    batches = feeding.feed(llama, tiny.save_rows(tmp_path / "rows.jsonl", rows), **keys).batches(1)
    assert all(0 < it.packs[0].fields["desirable"].mean() < 1 for it in batches)


def test_a_row_that_is_both_a_pair_and_rated_needs_a_key(llama, tmp_path, capsys):
    row = {"prompt": "a", "completion": "b", "label": False, "chosen": "c", "rejected": "d"}
    words = [
        "data",
        f"model.name={llama}",
        "train.task=kto",
        f"data.path={tiny.save_rows(tmp_path / 'a.jsonl', [row])}",
    ]
    with pytest.raises(SystemExit, match="has a pair"):
        stagerun(words)
    for key, desirable in (("data.completion=completion", 0), ("data.ignore=label", 1)):
        stagerun([*words, key])
        shown = capsys.readouterr().out
        assert (shown.count("Desirable:"), shown.count("Undesirable:")) == (desirable, 1)


def test_labels_are_read_as_people_type_them_or_refused(llama, tmp_path, capsys):
    file, words = tmp_path / "rows.csv", ["data", f"model.name={llama}", "train.task=kto", "data.label=liked"]
    file.write_text("Prompt;Completion;Liked\na;b;TRUE\nc;d;0\n")
    assert not stagerun([*words, f"data.path={file}"])
    shown = capsys.readouterr().out
    assert shown.count("Desirable:") == shown.count("Undesirable:") == 1
    file.write_text("prompt,completion,liked\na,b,1\nc,d,-1\n")
    with pytest.raises(SystemExit, match="line 3: the label must be true or false"):
        stagerun([*words, f"data.path={file}"])
    file.write_text("prompt,completion,stars\na,b,1\n")
    with pytest.raises(SystemExit, match=r"no column 'liked', which data\.label needs"):
        stagerun([*words, f"data.path={file}"])
    file.write_text("text,liked\nab,1\n")
    with pytest.raises(SystemExit, match="needs a prompt"):
        stagerun([*words, f"data.path={file}"])


def test_a_chats_label_judges_only_its_last_answer(small_chat_model, tmp_path, capsys):
    turns = [("user", "one"), ("assistant", "two"), ("user", "three"), ("assistant", "four")]
    row = {"messages": [{"role": role, "content": text} for role, text in turns], "kto_tag": False}
    data = tiny.save_rows(tmp_path / "rows.jsonl", [row])
    stagerun(["data", f"model.name={small_chat_model}", "train.task=kto", f"data.path={data}"])
    shown = capsys.readouterr().out
    assert "Undesirable:" in shown and "⟦four" in shown and "⟦two" not in shown
