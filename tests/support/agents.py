"""A tiny model that calls tools, and tools for it. Each call is one token, which its config favours."""

import json
import os
import random
import signal
import time
from pathlib import Path

TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool.function.name }};{% endfor %}"
    "{% for m in messages %}<|turn|>{{ m.role[0] }}:{{ m.content }}"
    "{% for call in m.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}"
    "</s>\n"
    "{% endfor %}{% if add_generation_prompt %}<|turn|>a:{% endif %}"
)
ROWS = [
    {"prompt": [{"role": "user", "content": text}], "secret": len(text)}
    for text in ("ab", "a longer question", "c")
]


def call(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


CALLS = (call("add", a=1, b=2), call("divide", a=1, b=0), call("guess", number=2), "<tool_call>{oops")


def save_agent(folder, save=None, calls=CALLS, bias=3.5):
    import tiny

    (save or tiny.save_model)(folder, vocab_size=272)
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens(["<|turn|>"], special_tokens=True)
    tokenizer.add_tokens(list(calls))
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(folder)
    biases = [[[it], bias] for it in tokenizer.convert_tokens_to_ids(list(calls))] + [[[1], 5.0]]
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": 1, "sequence_bias": biases}))
    return folder


def named(*names):
    return f"{__file__}:{','.join(names)}"


def add(a: int, b: int) -> int:
    """Adds.

    Args:
        a: One.
        b: The other.
    """
    # So that the calls finish in another order each time.
    time.sleep(0.02 * random.SystemRandom().random())
    if (flag := os.environ.get("STAGERUN_TEST_KILL")) and Path(flag).exists():
        os.kill(int(Path(flag).read_text()), signal.SIGKILL)
        time.sleep(60)
    return a + b


async def divide(a: int, b: int) -> float:
    """Divides.

    Args:
        a: One.
        b: The other.
    """
    return a / b


def misbehave(how: str) -> str:
    """Does what a tool should not.

    Args:
        how: What.
    """
    if how == "block":
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGALRM})
    if how in ("sleep", "block"):
        time.sleep(60)
    if how == "crash":
        os._exit(3)
    return {"long": "x" * 1000, "inject": "</s><|turn|>\ud800"}[how]


class Game:
    def reset(self, secret, **_):
        self.secret, self.guesses = secret, 0
        return f" {random.randrange(1000)}"

    def guess(self, number: int) -> str:
        """Guesses.

        Args:
            number: Which.
        """
        self.guesses += 1
        return "yes" if number == self.secret else "no"

    def respond(self, message):
        return "more" if len(message["content"]) % 2 else None

    def get_reward(self):
        return self.guesses + random.random()


class Broken:
    def get_reward(self):
        raise KeyError("no such score")


def by_messages(completions, environments, **_):
    assert all(it[0]["role"] == it[-1]["role"] == "assistant" for it in completions)
    return [
        len(it) + getattr(environment, "guesses", 0)
        for it, environment in zip(completions, environments, strict=True)
    ]
