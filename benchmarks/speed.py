"""Real tokens/s on two CPU ranks, of stagerun and of each peer in turn, for training."""

import argparse
import functools
import statistics
import sys
import tempfile
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure
from running import ALLOCATOR, BEST_PRECISION, HERE, RANKS, on_ranks, overrides, read_lines

MODEL = "HuggingFaceTB/SmolLM2-135M"
WARM_UP_STEPS = 1
FASTEST_PASS_TOKENS = 2304
KEYS = {"model.name": MODEL, "device": "cpu", "data.prompt": "question", "data.completion": "answer"}
TRL = {"TRL, packed": ("trl_peer.py", "packed")}
PADDED = {
    "TRL, padded": ("trl_peer.py", "padded"),
    "torch pipelining, padded": ("pipeline_peer.py", "torch"),
    "DeepSpeed pipeline, padded": ("pipeline_peer.py", "deepspeed"),
}
TITLES = {"full": "Full fine-tune", "lora": "LoRA", "long": "Packs of 2,048"}
TRAININGS = {
    "full": ({"packs": 8, "pack-tokens": 576, "lora": 0}, TRL | PADDED),
    "lora": ({"packs": 8, "pack-tokens": 576, "lora": 16}, TRL),
    "long": ({"packs": 4, "pack-tokens": 2048, "lora": 0}, TRL),
}


def matmul_rate(precision):
    return on_ranks([HERE / "matmul_rate.py", precision], environment=ALLOCATOR)["best"]


def from_metrics(out):
    steps = read_lines(out / "metrics.jsonl")[WARM_UP_STEPS:]
    found = {name: sum(step[name] for step in steps) for name in ("tokens", "seconds")}
    shares = [step["mfu"] for step in steps if "mfu" in step]
    return found | {"peak_mb": steps[-1]["peak_mb"], "share": statistics.mean(shares) if shares else None}


def train_ours(shape, options, scratch):
    keys = KEYS | {
        "out": scratch / "run",
        "data.path": options.gsm8k / "train.jsonl",
        "train.epochs": 1,
    }
    keys |= {"data.micro_tokens": shape["pack-tokens"], "train.microbatches": shape["packs"]}
    keys |= {"model.lora.rank": shape["lora"], "model.precision": options.precision}
    keys["train.peak_tflops"] = matmul_rate(options.precision) / RANKS / 1e12
    on_ranks(
        [HERE / "timed_train.py", *overrides(keys), *options.keys], environment={"STEPS": str(options.steps)}
    )
    return from_metrics(scratch / "run")


def train_peer(script, variant, shape, options, scratch):
    flags = shape | {"model": MODEL, "data": options.gsm8k / "train.jsonl", "out": scratch / "run"}
    flags |= {"precision": options.precision, "steps": options.steps, "variant": variant}
    flags |= {"pass-tokens": options.pass_tokens, "compile": int(options.compile_peer)}
    words = [HERE / "peers" / script, *(f"--{word}" for word in overrides(flags))]
    on_ranks(words, options.peer_python, ALLOCATOR | {"DS_ACCELERATOR": "cpu"})
    return from_metrics(scratch / "run")


def contestants(case):
    shape, peers = TRAININGS[case]
    others = {name: functools.partial(train_peer, *peer, shape) for name, peer in peers.items()}
    return {"stagerun": functools.partial(train_ours, shape)} | others


def measure(case, options):
    runs = {
        name: [] for name in contestants(case) if not options.only or name.startswith(tuple(options.only))
    }
    for _ in range(options.rounds):
        for name in runs:
            with tempfile.TemporaryDirectory() as scratch:
                found = contestants(case)[name](options, Path(scratch))
            runs[name].append(found | {"rate": found["tokens"] / found["seconds"]})
            print(f"{case}: {name}: {runs[name][-1]['rate']:.0f} tokens/s", file=sys.stderr, flush=True)
    return runs


def report(case, runs):
    def median(name, figure):
        return statistics.median(run[figure] for run in runs[name])

    columns = [TITLES[case], "Tokens/s", "Peak MB a rank", "stagerun's speed", "stagerun's memory"]
    print(f"\n| {' | '.join(columns)} |\n{'|---' * len(columns)}|")
    for name in runs:
        rates = [run["rate"] for run in runs[name]]
        spread = f" ({min(rates):,.0f}-{max(rates):,.0f})" if len(rates) > 1 else ""
        cells = [f"{median(name, 'rate'):,.0f}{spread}", f"{median(name, 'peak_mb'):,.0f}"]
        cells += [f"{median(next(iter(runs)), it) / median(name, it):.2f}" for it in ("rate", "peak_mb")]
        print(f"| {' | '.join([name, *cells])} |")
    if "stagerun" in runs:
        print(f"\nstagerun reaches {median('stagerun', 'share'):.0%} of the cores' matmul rate.", flush=True)


def draw(cases, file):
    figure = Figure((7, 0.7 * len(cases) + 0.3 * sum(map(len, cases.values()))), layout="constrained")
    plots = figure.subplots(len(cases), squeeze=False, height_ratios=list(map(len, cases.values())))[:, 0]
    for plot, (case, runs) in zip(plots, cases.items(), strict=True):
        rates = [statistics.median(run["rate"] for run in own) for own in runs.values()]
        colours = ["#2563eb" if name == "stagerun" else "#9ca3af" for name in runs]
        plot.bar_label(plot.barh(list(runs), rates, color=colours), fmt="{:,.0f}", padding=3)
        plot.set_title(f"{TITLES[case]}, tokens/s", loc="left", fontsize=10)
        plot.set(frame_on=False, xticks=[], xmargin=0.1)
        plot.invert_yaxis()
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        figure.savefig(file, metadata={"Date": None})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gsm8k", type=Path, help="the folder that holds train.jsonl")
    parser.add_argument("--peer-python", required=True)
    parser.add_argument("--cases", nargs="+", default=list(TRAININGS), choices=TRAININGS)
    parser.add_argument("--only", nargs="+", help="those whose names start so")
    parser.add_argument("--keys", nargs="+", default=[], help="more key=value for stagerun")
    parser.add_argument("--pass-tokens", type=int, default=FASTEST_PASS_TOKENS, help="in one pass of TRL")
    parser.add_argument("--compile-peer", action="store_true", help="give TRL torch.compile")
    parser.add_argument("--chart", type=Path, help="an SVG file to draw the medians into")
    parser.add_argument("--precision", default=BEST_PRECISION)
    parser.add_argument("--steps", type=int, default=WARM_UP_STEPS + 2)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    print(f"{MODEL} in {options.precision}, on {RANKS} ranks")
    found = {}
    for case in options.cases:
        report(case, found.setdefault(case, measure(case, options)))
    if options.chart:
        draw(found, options.chart)


if __name__ == "__main__":
    main()
