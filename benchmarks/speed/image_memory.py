"""Peak memory of two epochs of LoRA, on few pictures and on many. The model is a shallow SmolVLM."""

import argparse
from pathlib import Path

from cases import GROUPS
from rows import VISION, Rows
from run import run_once

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("gsm8k", type=Path)
rows, case = Rows(parser.parse_args().gsm8k, 0), GROUPS["Images"]["images-lora"]
for count in (100, 1000):
    job = case.job | {"model": f"{VISION}+shallow"}
    # Left alone, a larger set would get larger packs.
    found = run_once(
        lambda job: case.ours(job, **{"data.micro_tokens": 512, "train.microbatches": 4, "parallel.pp": 1}),
        job,
        rows.pictures(count),
        900,
    )
    print(f"{count:5} pictures: {found['gb']:.2f} GB, {found['seconds']:.0f} s")
