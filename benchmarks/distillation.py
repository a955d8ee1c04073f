"""How near to its teacher a student comes: in the example and with SFT, or with other keys on GSM8K.

The divergence is over the whole vocabulary, at the labels of held-out rows, by plain transformers.
"""

import argparse
import csv
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import yaml
from transformers import AutoModelForCausalLM, AutoTokenizer

ROOT = Path(__file__).resolve().parents[1]
EXAMPLE = yaml.safe_load((ROOT / "apps/distill.yaml").read_text())
STUDENT, TEACHER = EXAMPLE["model"]["name"], EXAMPLE["distill"]["teacher"]
SFT = "train.task=causal_lm distill.teacher="
# Later runs take the teacher's pass of the first.
TRIALS = ["distill.top_k=128", "", "distill.top_k=8", "distill.label_weight=0.5", "distill.temperature=2"]
TRIALS += ["train.lr=1e-4", SFT]
TRAINING_ROWS, HELD_OUT_ROWS = 40, 20


@torch.no_grad()
def predictions(name, rows):
    """The log-probabilities of all tokens at each label, and the labels."""
    model, tokenizer = (
        AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32),
        AutoTokenizer.from_pretrained(STUDENT),
    )
    found, labels = [], []
    for row in rows:
        prompt, completion = (EXAMPLE["data"][it].format(**row) for it in ("prompt", "completion"))
        start, tokens = (
            len(tokenizer(prompt).input_ids),
            [*tokenizer(prompt + completion).input_ids, tokenizer.eos_token_id],
        )
        found.append(model(torch.tensor([tokens])).logits[0, start - 1 : -1].log_softmax(1))
        labels += tokens[start:]
    return torch.cat(found), torch.tensor(labels)


def show(title, student, teacher):
    (ours, labels), theirs = student, teacher[0]
    kl, agreement = (
        (theirs.exp() * (theirs - ours)).sum(1).mean(),
        (ours.argmax(1) == theirs.argmax(1)).float().mean(),
    )
    print(
        f"| {title} | {kl:.3f} | {agreement:.1%} | {torch.nn.functional.nll_loss(ours, labels):.3f} |",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gsm8k", type=Path, help="the folder that holds train.jsonl and test.jsonl")
    parser.add_argument("--trials", nargs="+", help="the keys of each run")
    options = parser.parse_args()
    common, trials = ["train.eval_first=", "data.eval_path="], ["", SFT]
    rows = list(csv.DictReader((ROOT / EXAMPLE["data"]["eval_path"]).open()))
    if options.gsm8k:
        common += [
            f"data.path={options.gsm8k / 'train.jsonl'}",
            f"data.limit={TRAINING_ROWS}",
            "train.epochs=1",
        ]
        common, trials = [*common, "train.microbatches=2", "data.micro_tokens=320"], TRIALS
        rows = list(map(json.loads, (options.gsm8k / "test.jsonl").read_text().splitlines()[:HELD_OUT_ROWS]))
    teacher = predictions(TEACHER, rows)
    print("| Run | KL from the teacher | Same top token | Cross entropy |\n|---|---|---|---|")
    show("Untrained", predictions(STUDENT, rows), teacher)
    with tempfile.TemporaryDirectory() as scratch:
        for number, trial in enumerate(options.trials or trials):
            out, keys = Path(scratch, str(number)), trial.split()
            if number and trial != SFT and "temperature" not in trial:
                keys.append(f"distill.teacher_pass={scratch}/0")
            words = [Path(sys.executable).parent / "torchx", "run", "-s", "local_durable"]
            words += ["components.py:pipeline_train", "--config", "apps/distill.yaml", "--out", out]
            done = subprocess.run([*words, *common, *keys], cwd=ROOT, capture_output=True, text=True)
            if done.returncode:
                sys.exit(done.stdout + done.stderr)
            show(
                "SFT" if trial == SFT else trial or "The defaults", predictions(out / "model", rows), teacher
            )


if __name__ == "__main__":
    main()
