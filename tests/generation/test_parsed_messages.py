"""A message that a real chat template has written out is parsed back. The templates come with TRL."""

import re
from importlib.resources import files

import pytest
import tiny

from stagerun.generation.detokenizer import Detokenizer
from stagerun.generation.messages import MessageParser
from stagerun.generation.request import Completion, Request

PROPERTIES = {
    "port": {"type": "string", "description": "Where"},
    "days": {"type": "integer", "description": "How long"},
}
FUNCTION = {
    "name": "tide",
    "description": "Tides",
    "parameters": {"type": "object", "properties": PROPERTIES},
}
TOOLS = [{"type": "function", "function": FUNCTION}]
CALLS = [
    {"type": "function", "function": {"name": "tide", "arguments": arguments}}
    for arguments in ({"port": "Den Helder", "days": 2}, {"port": "7", "days": 7})
]
ASKED = [{"role": "user", "content": "When is high tide?"}]
# With the token that ends a turn, how many calls a turn may have, and whether it has reasoning.
FAMILIES = {
    "qwen2_5": ("<|im_end|>", 2, False),
    "qwen3": ("<|im_end|>", 2, True),
    "qwen3_5_think": ("<|im_end|>", 2, True),
    "qwen3_coder": ("<|im_end|>", 2, False),
    "glm4moe": ("<|user|>", 2, True),
    "llama3_1": ("<|eot_id|>", 1, False),
    "gptoss": ("<|call|>|<|return|>", 1, True),
    "gemma4": ("<turn|>|<|tool_response>", 2, False),
    "mistral_medium_3_5": ("</s>", 2, False),
}


def tokenizer_with(template):
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens(sorted(set(re.findall(r"<\|\w+\|>|\[[A-Z_/]{4,}\]", template))), special_tokens=True)
    tokenizer.chat_template = template
    return tokenizer


def parsed(tokenizer, prompt, text, tools=TOOLS):
    prompt, tokens = (tokenizer.encode(it, add_special_tokens=False) for it in (prompt, text))
    completion = Completion([*tokens, tokenizer.eos_token_id], [], Detokenizer(tokenizer).text(tokens), "eos")
    return MessageParser(tokenizer).message(Request(prompt), completion, tools)


@pytest.mark.parametrize("calls", [False, True])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_message_comes_back(family, calls):
    ends, most_calls, reasons = FAMILIES[family]
    tokenizer = tokenizer_with((files("trl") / "chat_templates" / f"{family}.jinja").read_text())
    message = {"role": "assistant", "content": "" if calls else "At noon."}
    message |= {"reasoning_content": "Let me see."} if reasons else {}
    message |= {"tool_calls": CALLS[:most_calls]} if calls else {}
    with_ids = {"tool_calls": [it | {"id": "a23456789"} for it in CALLS[:most_calls]]} if calls else {}
    prompt = tokenizer.apply_chat_template(ASKED, TOOLS, tokenize=False, add_generation_prompt=True)
    whole = tokenizer.apply_chat_template([*ASKED, message | with_ids], TOOLS, tokenize=False)
    assert whole.startswith(prompt)
    text = re.split("|".join(map(re.escape, re.findall(r"<[^<>]+>", ends))), whole[len(prompt) :])[0]
    found = parsed(tokenizer, prompt, text)
    assert found | {"content": found["content"].strip()} == message


@pytest.mark.parametrize(
    "text", ['<tool_call>{"name": "tide", "argu', "<tool_call>7</tool_call>", " plain ", " <think> b."]
)
def test_what_cannot_be_parsed_is_all_content(text):
    assert parsed(tokenizer_with("<tool_call>"), "Q", text) == {"role": "assistant", "content": text}


def test_a_published_template_wins_and_an_unknown_form_of_call_is_not_guessed():
    tokenizer = tokenizer_with("{{ tools }}")
    assert parsed(tokenizer, "Q", "((why))because") is None
    fields = {"thinking": {"open": "((", "close": "))"}, "content": {"close": "</s>"}}
    tokenizer.response_template = {"start_anchor": "A:", "fields": fields}
    expected = {"role": "assistant", "content": "because", "reasoning_content": "why"}
    assert parsed(tokenizer, "Q A:((", "why))because") == expected
