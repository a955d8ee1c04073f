"""Rows for apps/mhc.yaml, made from a seed: who keeps what, and then a question about one of them."""

import random

NAMES = ["Ada", "Bo", "Cyrus", "Dee", "Emeka", "Fay", "Goran", "Hana", "Ivo", "Jun", "Kira", "Leif"]
COLOURS = ["red", "green", "blue", "grey", "white", "amber"]
THINGS = ["kite", "lamp", "violin", "atlas", "kettle", "helmet", "easel", "compass"]


def rows(split: str) -> list[dict[str, str]]:
    draw = random.Random(split)
    return [{"text": _story(draw)} for _ in range(4000 if split == "train" else 40)]


def _story(draw: random.Random) -> str:
    names = draw.sample(NAMES, draw.randint(2, len(NAMES)))
    kept = {name: f"the {draw.choice(COLOURS)} {draw.choice(THINGS)}" for name in names}
    asked = draw.choice(names)
    facts = " ".join(f"{name} keeps {thing}." for name, thing in kept.items())
    return f"{facts} What does {asked} keep? It is {kept[asked]}."
