"""A reply's text is what its tokens spell, and a stop string is found in any spelling."""

import pytest
import tiny
from hypothesis import given, settings
from hypothesis import strategies as st
from ranks import infer, read_lines
from transformers import LlamaTokenizer

from stagerun.generation.detokenizer import Detokenizer

TAG = "<|tag|>"


def sentencepiece():
    """It drops a text's first space, and spells what it has no piece for in bytes."""
    pieces = ["<s>", "</s>", "<unk>", *(f"<0x{byte:02X}>" for byte in range(256)), *"▁abyesno.:[]", "▁a"]
    return LlamaTokenizer(vocab={it: number for number, it in enumerate(pieces)}, merges=[("▁", "a")])


def with_tag(tokenizer):
    # Special only for the backend, as Llama 3's headers are.
    tokenizer.backend_tokenizer.add_special_tokens([TAG])
    return tokenizer


TOKENIZERS = [with_tag(sentencepiece()), with_tag(tiny.tokenizer())]


def spelt(tokenizer, part):
    if part in (TAG, "</s>"):
        return [tokenizer.backend_tokenizer.token_to_id(part)]
    lead = tokenizer.encode("b", add_special_tokens=False)
    return tokenizer.encode("b" + part, add_special_tokens=False)[len(lead) :]


def by_hand(parts, stop, keeps):
    """The text, and how many parts it takes to stop."""
    for count in range(1, len(parts) + 1):
        letters = [(letter, keeps or part != TAG) for part in parts[:count] for letter in part]
        whole, shown = "".join(it for it, _ in letters), "".join(it for it, is_shown in letters if is_shown)
        if stop in whole or stop in shown:
            before = "".join(it for it, is_shown in letters[: len(whole.partition(stop)[0])] if is_shown)
            return min(before, shown.partition(stop)[0], key=len), count
    return shown, None


_PARTS = st.sampled_from([" ", "a", "b", " .", "語", "語" * 9, "é", "😀", TAG])


@settings(max_examples=300)
@given(
    st.sampled_from(TOKENIZERS),
    st.lists(_PARTS, min_size=1, max_size=12),
    st.sampled_from(["ab", " a", TAG, f"a{TAG}", f"{TAG}é", "|>b", "語😀", "é", "never"]),
    st.booleans(),
)
def test_a_reply_ends_at_its_first_stop_string(tokenizer, parts, stop, keeps):
    detokenizer, prompt = Detokenizer(tokenizer, [stop], keeps), spelt(tokenizer, "ab a")
    text, count = by_hand(parts, stop, keeps)
    tokens = [token for part in parts[:count] for token in spelt(tokenizer, part)]
    stops = [
        detokenizer.has_just_stopped(prompt + tokens[: end + 1], len(prompt)) for end in range(len(tokens))
    ]
    assert stops == [False] * (len(tokens) - 1) + [bool(count)]
    assert detokenizer.text(tokens) == text
    assert detokenizer.text(tokens + spelt(tokenizer, "</s>"), has_end_token=True) == text


def test_a_chats_reply_is_a_new_text_and_one_after_a_prefill_goes_on():
    tokenizer = sentencepiece()
    tokenizer.chat_template = "{% for it in messages %}[a] {{ it.content }} [b]{% endfor %}"
    detokenizer, reply = Detokenizer(tokenizer), spelt(tokenizer, " yes")
    for prompt, text in (("[a] no [b]", "yes"), ("[a] no [b] a", " yes"), ("no:", " yes")):
        assert detokenizer.text(reply, detokenizer.opens_message(tokenizer(prompt).input_ids)) == text


@pytest.mark.slow
def test_with_sentencepiece_a_reply_is_exactly_one_of_the_choices(tmp_path, out):
    model, choices = tiny.save_model(tmp_path / "model", vocab_size=280), [" yes", "no", "  a ."]
    sentencepiece().save_pretrained(model)
    keys = {"infer__task": "generate", "infer__temperature": 9, "infer__samples": 48}
    data = tiny.save_rows(tmp_path / "rows.jsonl", [{"prompt": "a:"}])
    infer(1, model, data, out, **keys, infer__schema=str(choices).replace("'", '"')).succeeded()
    assert {it["generated"] for it in read_lines(out / "results.jsonl")[0]["samples"]} == set(choices)
