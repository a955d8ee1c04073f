"""What the peers' scripts share. Each gets its settings as JSON, and writes a line for each row."""

import json
import math
import sys
from pathlib import Path
from types import SimpleNamespace

job = SimpleNamespace(**json.loads(sys.argv[1]))


def read_rows():
    return list(map(json.loads, Path(job.data).read_text().splitlines()))


def image_processor():
    from transformers import AutoProcessor

    return AutoProcessor.from_pretrained(job.model, size={"longest_edge": math.isqrt(job.pixels)})


def write_results(results, part=""):
    Path(job.out).mkdir(exist_ok=True)
    Path(job.out, f"results{part}.jsonl").write_text("".join(json.dumps(it) + "\n" for it in results))


def scored(logits, row):
    """From the logits that predict the row's labels, as a numpy array that it may change."""
    import numpy as np

    labels = row["labels"][first_label(row) :]
    logits -= logits.max(1, keepdims=True)
    total = logits[np.arange(len(labels)), labels].sum() - np.log(np.exp(logits, out=logits).sum(1)).sum()
    return {"logprob": float(total), "tokens": len(labels)}


def first_label(row):
    return row["labels"].count(-100)
