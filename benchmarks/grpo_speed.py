"""Seconds for a step of GRPO on two CPU ranks, in a full fine-tune: stagerun against TRL."""

import argparse
import statistics
import tempfile
from pathlib import Path

from running import ALLOCATOR, BEST_PRECISION, HERE, RANKS, first_rows, on_ranks, overrides, read_lines

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS, SAMPLES, NEW_TOKENS, LR = 4, 8, 96, 1e-6


def ours(data, out, options):
    keys = {"model.name": MODEL, "device": "cpu", "model.precision": options.precision, "out": out}
    keys |= {"data.path": data, "data.prompt": "question", "data.chat": "true", "train.task": "grpo"}
    keys |= {"rl.prompts": PROMPTS, "rl.samples": SAMPLES, "rl.rewards": f"{HERE}/grpo_reward.py:variety"}
    keys |= {"infer.max_new_tokens": NEW_TOKENS, "train.lr": LR}
    on_ranks(["-m", "stagerun.apps.train", *overrides(keys), *options.keys])
    steps = read_lines(out / "metrics.jsonl")
    assert not any(it["no_signal_share"] for it in steps)
    for part in ("generating", "scoring", "learning"):
        print(f"stagerun's seconds of {part}:", *(f"{it[f'{part}_seconds']:.1f}" for it in steps))
    timed = {name: [it[name] for it in steps] for name in ("seconds", "reply_tokens")}
    return timed | {"peak_mb": steps[-1]["peak_mb"]}


def trl(data, out, options, pass_replies):
    flags = {"model": MODEL, "data": data, "out": out, "precision": options.precision, "lr": LR}
    flags |= {"prompts": PROMPTS, "samples": SAMPLES, "new-tokens": NEW_TOKENS, "pass-replies": pass_replies}
    words = [HERE / "peers/trl_grpo_peer.py", *(f"--{word}" for word in overrides(flags))]
    return on_ranks(words, options.peer_python, ALLOCATOR | {"PYTHONPATH": str(HERE)})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gsm8k", type=Path, help="the folder that holds train.jsonl")
    parser.add_argument("--peer-python", required=True)
    parser.add_argument("--steps", type=int, default=3, help="the first is not timed")
    parser.add_argument("--pass-replies", type=int, nargs="*", default=[2, 4, 8], help="in one pass of TRL")
    parser.add_argument("--keys", nargs="+", default=[], help="more key=value for stagerun")
    parser.add_argument("--precision", default=BEST_PRECISION)
    options = parser.parse_args()
    print(f"{MODEL} in {options.precision}, on {RANKS} ranks")
    with tempfile.TemporaryDirectory() as scratch:
        data = first_rows(options.gsm8k, options.steps * PROMPTS, scratch)
        own = ours(data, Path(scratch, "ours"), options)

        def show(name, run):
            seconds, tokens = (statistics.fmean(run[it][1:]) for it in ("seconds", "reply_tokens"))
            speed, memory = seconds / statistics.fmean(own["seconds"][1:]), own["peak_mb"] / run["peak_mb"]
            figures = f"{seconds:.1f} | {tokens:.0f} | {run['peak_mb']:,.0f} | {speed:.2f} | {memory:.2f}"
            print(f"| {name} | {figures} |", flush=True)

        print("| | Seconds a step | Tokens a reply | Peak MB a rank | stagerun's speed | stagerun's memory |")
        print(f"{'|---' * 6}|")
        show("stagerun", own)
        for size in options.pass_replies:
            show(f"TRL, {size} in a pass", trl(data, Path(scratch, f"trl-{size}"), options, size))


if __name__ == "__main__":
    main()
