"""LoRA with default keys on two ranks: at full speed, with one at half speed, and on a 10 Mbit/s link."""

import argparse
import contextlib
import sys
from pathlib import Path

import network
from timing import ours

# The link's Mbit/s, and the rank that shares its core with a busy loop.
CASES = {"full": (None, None), "half": (None, 1), "half-first": (None, 0), "link": (10, None)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gsm8k", type=Path, help="the folder that holds train.jsonl")
    parser.add_argument("--cases", nargs="+", default=list(CASES), choices=list(CASES))
    parser.add_argument("--steps", type=int, default=2, help="timed ones, after one that is not")
    parser.add_argument("--keys", nargs="+", default=[], help="more key=value")
    options = parser.parse_args()
    first = None
    for case in options.cases:
        mbit, slowed = CASES[case]
        with contextlib.ExitStack() as stack:
            if slowed is not None:
                loop = ["taskset", "-c", str(network.CORES[slowed]), sys.executable, "-c", "while True: pass"]
                stack.enter_context(network.running(loop))
            link = stack.enter_context(network.shared_link())
            found = ours(link, options.gsm8k, mbit, options.steps, ["model.lora.rank=16", *options.keys])
        rate, first = found["rate"], first or found["rate"]
        print(f"{case:10} {rate:5.0f} tokens/s ({rate / first:.0%}), {found['mb']:.0f} MB a step")


if __name__ == "__main__":
    main()
