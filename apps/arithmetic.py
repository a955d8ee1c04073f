"""The reinforcement learning examples' tool. To write their rows: `python apps/arithmetic.py FOLDER`.

The wordings are model-written, and the numbers random.
"""

import json
import operator
import random
import re
import sys
from pathlib import Path

OPERATIONS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.floordiv}
PROBLEMS = {
    "+": [
        "{name} has {a} {things} and finds {b} more. How many are there now?",
        "A shop sells {a} {things} on Monday and {b} on Tuesday. How many is that in all?",
    ],
    "-": [
        "{name} has {a} {things} and gives {b} away. How many are left?",
        "A shop had {a} {things} and sold {b}. How many remain?",
    ],
    "*": [
        "{name} fills {a} boxes with {b} {things} each. How many {things} is that?",
        "There are {a} rows of {b} {things}. How many {things} are there?",
    ],
    "/": [
        "{name} shares {a} {things} equally among {b} friends. How many does each get?",
        "{a} {things} are split evenly into {b} bags. How many are in a bag?",
    ],
}
NAMES = ["Ana", "Bo", "Cy", "Dee", "Eli", "Fay", "Gus", "Hal"]
THINGS = ["cards", "shells", "pencils", "stamps", "beads", "coins"]


def calculate(expression: str) -> int:
    """Computes a sum, a difference, a product or a quotient.

    Args:
        expression: Such as 12 * 7.
    """
    if not (parts := re.fullmatch(r"\s*(\d+)\s*([-+*/])\s*(\d+)\s*", expression)):
        raise ValueError("Give two numbers and a sign.")
    return OPERATIONS[parts[2]](int(parts[1]), int(parts[3]))


def _numbers(draw, sign):
    a, b = draw.randrange(100, 1000), draw.randrange(11, 100)
    return (a // 10 * b, b) if sign == "/" else (a, b)


def _problem(draw):
    sign = draw.choice(list(OPERATIONS))
    a, b = _numbers(draw, sign)
    text = draw.choice(PROBLEMS[sign]).format(a=a, b=b, name=draw.choice(NAMES), things=draw.choice(THINGS))
    return text, a, b, OPERATIONS[sign](a, b)


def guess(draw):
    """A chat that shows only the form of a call. Its sign is random, and so is mostly wrong."""
    text, a, b, _ = _problem(draw)
    expression = f"{a} {draw.choice(list(OPERATIONS))} {b}"
    call = {"type": "function", "function": {"name": "calculate", "arguments": {"expression": expression}}}
    return {
        "messages": [
            {"role": "user", "content": text},
            {"role": "assistant", "content": "", "tool_calls": [call]},
            {"role": "tool", "name": "calculate", "content": str(calculate(expression))},
            {"role": "assistant", "content": f"It is {calculate(expression)}."},
        ]
    }


def word_problem(draw):
    text, *_, answer = _problem(draw)
    return {"prompt": text, "answer": answer}


def comparison(draw):
    a, b = draw.sample(range(10, 100), 2)
    return {"prompt": f"Which is smaller, {a} or {b}?\nAnswer:", "answer": min(a, b), "other": max(a, b)}


def names_one_of_them(completion, row):
    """The form alone: whether the completion is either of the two numbers."""
    return float(completion.strip() in (str(row["answer"]), str(row["other"])))


def write(folder):
    folder.mkdir(exist_ok=True)
    for name, make, count, held_out in (
        ("guesses", guess, 64, 0),
        ("problems", word_problem, 800, 100),
        ("comparisons", comparison, 1500, 200),
    ):
        draw = random.Random(name)
        lines = list(dict.fromkeys(json.dumps(make(draw)) + "\n" for _ in range(count)))
        (folder / f"{name}.jsonl").write_text("".join(lines[held_out:]))
        if held_out:
            (folder / f"{name}-test.jsonl").write_text("".join(lines[:held_out]))


if __name__ == "__main__":
    write(Path(sys.argv[1]))
