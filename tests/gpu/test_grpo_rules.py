"""GRPO with a model whose generation config has rules, on the stand-in device."""

import itertools

import pytest
import tiny
from plain_training import assert_lines
from policy_gradient import KEYS, ROWS, follow, rollouts
from reference import Reference
from stand_in_jobs import checked
from transformers import GenerationConfig


@pytest.mark.slow
def test_replies_keep_the_models_rules_on_a_device_and_the_loss_is_the_models_own(tmp_path, out):
    model, data = tiny.save_model(tmp_path / "model"), tiny.save_rows(tmp_path / "rows.jsonl", ROWS)
    rules = {"suppress_tokens": [*range(2, 127), *range(134, 260)], "bad_words_ids": [[127, 128]]}
    rules |= {"no_repeat_ngram_size": 2, "min_new_tokens": 6, "forced_eos_token_id": 1}
    GenerationConfig(eos_token_id=1, **rules).save_pretrained(model)
    checked("train", 2, model, data, out, **KEYS)
    for line in rollouts(out, 1) + rollouts(out, 2):
        *tokens, end = line["token_ids"]
        pairs = list(itertools.pairwise(tokens))
        assert {*tokens} <= {0, *range(127, 134)} and (127, 128) not in pairs and len({*pairs}) == 4
        assert (end, line["finish"]) == (1, "length")
    assert_lines(out, follow(Reference(model), out))
