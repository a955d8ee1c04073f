"""Do the default keys learn? Each method trains on short support tickets, with no key of training set.

python benchmarks/default_keys.py [--rows 40 400] [--methods sft lora ...]
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
from pathlib import Path

from running import read_lines

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
HELD_OUT = 48
THINGS = (
    "kettle",
    "lamp",
    "router",
    "jacket",
    "printer",
    "desk",
    "camera",
    "bicycle",
    "phone",
    "sofa",
    "watch",
    "drill",
)
OPENINGS = ("Hello.", "Hi there.", "Please help.", "Good morning.", "Urgent!", "Sorry to bother you.")
# The held-out rows use only the last two wordings of each team, which no training row has.
COMPLAINTS = {
    "billing": (
        "I was charged twice for my {}.",
        "The invoice for my {} is too high.",
        "I want a refund for my {}.",
        "My card payment for the {} failed.",
        "You billed me too much for the {}.",
        "I paid the wrong price for my {}.",
    ),
    "shipping": (
        "My {} has not arrived yet.",
        "The courier lost my {}.",
        "My {} went to the wrong address.",
        "The delivery of my {} is late.",
        "The parcel with my {} never came.",
        "When will my {} be delivered?",
    ),
    "repairs": (
        "My {} is broken.",
        "The {} stopped working today.",
        "A part fell off my {}.",
        "My {} has a crack in it.",
        "The {} does not work any more.",
        "My {} is damaged and needs fixing.",
    ),
}
COMPLETIONS = ["data.prompt=ticket", "data.completion=chosen"]
PAIRS = ["data.prompt=ticket", "data.chosen=chosen", "data.rejected=rejected"]
METHODS = {
    "sft": COMPLETIONS,
    "lora": [*COMPLETIONS, "model.lora.rank=16"],
    "dpo": [*PAIRS, "train.task=dpo"],
    "orpo": [*PAIRS, "train.task=orpo"],
    "reward": [*PAIRS, "train.task=reward"],
    "classify": ["data.text=ticket", "data.label=team", "train.task=classify"],
}


def write_tickets(path, count, wordings, seed, pairs):
    """The better reply names the team that will help, and the worse one only apologizes."""
    draw, rows = random.Random(seed), []
    for number in range(count):
        team, thing = list(COMPLAINTS)[number % len(COMPLAINTS)], draw.choice(THINGS)
        complaint = draw.choice(COMPLAINTS[team][wordings]).format(thing)
        row = {"ticket": f"{draw.choice(OPENINGS)} {complaint}", "team": team}
        row["chosen"] = f" Our {team} team will look into your {thing}."
        if pairs:
            row["rejected"] = f" I am sorry to hear about your {thing}."
        rows.append(json.dumps(row) + "\n")
    path.write_text("".join(rows))


def measure(method, rows, folder):
    pairs = PAIRS[-1] in METHODS[method]
    write_tickets(folder / "train.jsonl", rows, slice(-2), 0, pairs)
    write_tickets(folder / "eval.jsonl", HELD_OUT, slice(-2, None), 1, pairs)
    words = ["--model", MODEL, "--data", str(folder / "train.jsonl"), "--out", str(folder / "run")]
    words += [f"data.eval_path={folder / 'eval.jsonl'}", "train.eval_first=true", *METHODS[method]]
    done = subprocess.run(
        [sys.executable, "-m", "stagerun.apps.train", *words], capture_output=True, text=True
    )
    if done.returncode:
        sys.exit(done.stdout + done.stderr)
    keys = json.loads((folder / "run/run.json").read_text())["keys"]
    first, *_, last = read_lines(folder / "run/metrics.jsonl")
    chosen = ("train.lr", "train.microbatches", "data.micro_tokens", "train.epochs")
    found = {"method": method, "rows": rows, "steps": last["step"]} | {key: keys[key] for key in chosen}
    metrics = [it for it in ("eval_loss", "eval_reward_accuracy", "eval_accuracy") if it in last]
    return found | {it: [round(first[it], 3), round(last[it], 3)] for it in metrics}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[40, 400])
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    arguments = parser.parse_args()
    for rows in arguments.rows:
        for method in arguments.methods:
            with tempfile.TemporaryDirectory() as folder:
                print(json.dumps(measure(method, rows, Path(folder))), flush=True)


if __name__ == "__main__":
    main()
