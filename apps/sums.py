"""Keeps the right replies of a job's results: `python apps/sums.py RESULTS.jsonl KEPT.jsonl`."""

import json
import re
import sys


def accuracy(reply: str, row: dict) -> bool:
    """Whether the reply's last number is the row's. It also serves as train.eval_metric."""
    return re.findall(r"-?\d+", reply)[-1:] == [row["number"]]


if __name__ == "__main__":
    with open(sys.argv[1]) as results, open(sys.argv[2], "w") as kept:
        for result in map(json.loads, results):
            replies = {sample["generated"] for sample in result["samples"] if sample["finish"] == "eos"}
            for reply in sorted(replies):
                if accuracy(reply, result["input"]):
                    print(json.dumps({"input": result["input"], "generated": reply}), file=kept)
