"""Calls and environments as models and users really write them."""

import json
import random
import subprocess
import sys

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


def test_generators_that_another_module_hides_differ_between_episodes_and_repeat_in_a_new_process(tmp_path):
    (tmp_path / "dice.py").write_text(
        "import random, numpy\n"
        "class Dice:\n"
        "    def __init__(self): self.own = {'a': [random.Random(), numpy.random.RandomState()]}\n"
        "def maker():\n"
        "    rng = numpy.random.default_rng()\n"
        "    return lambda: rng.random()\n"
        "DICE, draw = Dice(), maker()\n"
        "def roll(twin=random.Random(0), other=random.Random(0)):\n"
        "    return [draw(), twin.random(), other.random(), *(it.random() for it in DICE.own['a'])]\n"
    )
    (tmp_path / "game.py").write_text(
        "import dice\nclass Game:\n    def reset(self): return str(dice.roll())\n"
    )
    script = (
        "from stagerun.episodes.tools import EpisodeSpec, UserTools\n"
        "tools = UserTools(EpisodeSpec((), 'game.py:Game', 60, 99))\n"
        "print(tools.reset({}, 1), '+', tools.reset({}, 2))"
    )
    first, again = (
        subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True) for _ in "ab"
    )
    assert first == again
    assert len({number for part in first.split("+") for number in json.loads(part)}) == 10
