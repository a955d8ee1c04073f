"""Calls and environments as models and users really write them."""

import random

import numpy as np
import pytest
import tiny

from stagerun.episodes.tools import UserTools
from stagerun.generation.messages import MessageParser
from stagerun.generation.request import Completion, Request
from stagerun.spec.episodes import EpisodeSpec

TYPES = {"type": "object", "properties": {"n": {"type": "integer"}, "b": {"type": "boolean"}}}
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": TYPES}}]
TEXT, MALFORMED = "text", "malformed"


@pytest.mark.parametrize(
    ("family", "text", "finish", "expected"),
    [
        ("llama3", '{"name": "f", "parameters": {"n": "3", "b": "false"}}', "eos", {"n": 3, "b": False}),
        ("llama3", '{"name": "f", "parameters": {"n": 3}', "eos", MALFORMED),
        ("llama3", '{"name": "Alice", "age": 30}', "eos", TEXT),
        ("llama3", 'Schema: {"type": "object"}', "eos", TEXT),
        ("hermes", '<tool_call>{"name": "f", "arguments": null}</tool_call>', "eos", {}),
        ("qwen3_coder", "<function=f><parameter=n>3</parameter></function>", "length", {"n": 3}),
        ("qwen3_coder", "<function=f><parameter=n>3</parameter><parameter=b>t", "length", MALFORMED),
        ("qwen3_coder", '<tool_call>{"name": "f"}</tool_call>', "eos", MALFORMED),
        ("mistral", '[TOOL_CALLS]f{"n": 3}', "eos", MALFORMED),
    ],
)
@pytest.mark.parametrize("thinks", [False, True])
def test_a_reply_is_a_call_or_text_or_malformed(family, text, finish, expected, thinks):
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = "<think>"
    text = "I could use <tool_call> here.</think>" * thinks + text
    tokens = tokenizer.encode(text, add_special_tokens=False) + [tokenizer.eos_token_id] * (finish == "eos")
    reply = Request(tokenizer.encode("Q" + "<think>\n" * thinks)), Completion(tokens, [], text, finish)
    parser = MessageParser(tokenizer, family)
    if calls := parser.message(*reply, TOOLS).get("tool_calls"):
        assert [it["function"]["arguments"] for it in calls] == [expected]
    else:
        assert (MALFORMED if parser.has_call(*reply) else TEXT) == expected


PYTHONS, NUMPYS = random.Random(0), np.random.default_rng(0)


class Drawn:
    lives = 3

    def reset(self):
        return f"{PYTHONS.random()} {NUMPYS.random()}"

    @property
    def score(self):
        return 0.5


def test_global_generators_follow_the_seed_and_properties_reach_the_rewards():
    tools = UserTools(EpisodeSpec((), f"{__file__}:Drawn", 60, 99))
    first, other, again = (tools.reset({}, seed).split() for seed in (1, 2, 1))
    assert first == again and not set(first) & set(other)
    assert tools.finish() == {"lives": 3, "score": 0.5}
