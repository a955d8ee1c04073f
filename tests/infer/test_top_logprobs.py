"""The likeliest tokens at each position, against plain transformers."""

import pytest
import tiny
import torch
from faults import in_small_pieces
from ranks import infer, read_lines
from reference import Reference


def assert_likeliest(reference, before, result, count):
    logits = reference.model(torch.tensor([before + result["token_ids"]])).logits[0, len(before) - 1 : -1]
    values, ids = logits.log_softmax(-1).topk(count)
    assert [[it["id"] for it in own] for own in result["top_logprobs"]] == ids.tolist()
    found = torch.tensor([[it["logprob"] for it in own] for own in result["top_logprobs"]])
    assert torch.allclose(found, values, atol=1e-4)
    return ids[:, 0].tolist() == result["token_ids"]


@pytest.mark.parametrize("shared", ["", "a long start that all rows have " * 2], ids=["packs", "engine"])
def test_scoring(llama, rows, out, tmp_path, shared):
    reference, lines = Reference(llama), []
    for number, row in enumerate(rows):
        prompt = reference.tokenizer(shared + row["prompt"]).input_ids
        ids = reference.model.generate(torch.tensor([prompt]), max_new_tokens=4, do_sample=False)[0].tolist()
        ids[-1] = ids[-1] if number % 2 else 2 + (ids[-1] + 1) % 200
        lines.append({"input_ids": ids, "labels": [-100] * len(prompt) + ids[len(prompt) :]})
    data = tiny.save_rows(tmp_path / "rows.jsonl", lines)
    outcome = infer(2, llama, data, out, in_small_pieces, infer__top_logprobs=3).succeeded()
    assert ("Shared prefixes spared" in outcome.output) == bool(shared)
    for number, it in enumerate(read_lines(out / "results.jsonl")):
        is_greedy = assert_likeliest(reference, it["input"]["input_ids"][: -it["tokens"]], it, 3)
        assert it["greedy"] == is_greedy == bool(number % 2)


def test_generating_with_drafts(llama, out, tmp_path):
    data = tiny.save_rows(tmp_path / "rows.jsonl", [{"prompt": "abcabcabc"}, {"prompt": "d"}])
    keys = {"infer__task": "generate", "infer__max_new_tokens": 60, "infer__top_logprobs": 2}
    assert "Speculative decoding" in infer(2, llama, data, out, **keys).succeeded().output
    reference = Reference(llama)
    for it in read_lines(out / "results.jsonl"):
        assert assert_likeliest(reference, reference.tokenizer(it["input"]["prompt"]).input_ids, it, 2)
        first = it["top_logprobs"][0][0]
        assert first["token"] == reference.tokenizer.decode(first["id"])
