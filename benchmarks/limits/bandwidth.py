"""Tokens/s of a full fine-tune against a link's bandwidth: stagerun, and TRL with replicas or FSDP."""

import argparse
import json
import sys
from pathlib import Path

import matplotlib
import network
from matplotlib.figure import Figure
from timing import BENCHMARKS, MODEL, PACK_TOKENS, PACKS, ours, timed_steps

PEERS = {"TRL, data parallel": "packed", "TRL, FSDP": "fsdp"}
COLOURS = {"stagerun": "#2563eb", "TRL, data parallel": "#6b7280", "TRL, FSDP": "#d97706"}
SHARED = {"unlimited": None, "1000": 1000, "100": 100, "10": 10}
DELAYED, DELAYED_MBIT, DELAY_MS = "delayed", 100, 20
# What stagerun sets for itself.
ALLOCATOR = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**62), "THP_MEM_ALLOC_ENABLE": "1"}


def peer(name, link, rates, options):
    """A peer takes no notice of the link, so one run can have a step at each rate."""
    flags = {"model": MODEL, "data": options.gsm8k / "train.jsonl", "precision": "fp32", "lora": 0}
    flags |= {"packs": PACKS, "pack-tokens": PACK_TOKENS, "pass-tokens": PACKS * PACK_TOKENS // 2}
    flags |= {"steps": len(rates) + 1, "variant": PEERS[name], "compile": 0}
    words = [sys.executable, BENCHMARKS / "peers/trl_peer.py", *(f"--{k}={v}" for k, v in flags.items())]
    # At the lowest rate a step is nearly all waiting, so the peer need not hold on to 20 GB.
    environment = {} if rates == [10] else ALLOCATOR
    return timed_steps(link, lambda out: [*words, f"--out={out}"], rates, environment)[0]


def measure(name, options):
    """Yields each link's name and figures."""
    shared = [it for it in SHARED if it in options.links]
    if name in PEERS and shared:
        with network.shared_link() as link:
            yield from zip(shared, peer(name, link, [SHARED[it] for it in shared], options), strict=True)
    for label in [] if name in PEERS else shared:
        with network.shared_link() as link:
            yield label, ours(link, options.gsm8k, SHARED[label], 1)
    if DELAYED in options.links:
        with network.delayed_link(DELAY_MS) as link:
            if name in PEERS:
                yield DELAYED, peer(name, link, [DELAYED_MBIT], options)[0]
            else:
                yield DELAYED, ours(link, options.gsm8k, DELAYED_MBIT, 1)


def draw(found, file):
    figure = Figure((7, 3.6), layout="constrained")
    plot, labels = figure.subplots(), list(SHARED)[::-1]
    for name, colour in COLOURS.items():
        rates = [found[name][label]["rate"] for label in labels]
        plot.plot(labels, rates, "o-", color=colour, label=name)
        plot.plot([f"{DELAYED_MBIT}, {DELAY_MS} ms delay"], [found[name][DELAYED]["rate"]], "D", color=colour)
    plot.set(xlabel="The link, in Mbit/s", ylabel="Tokens/s", ylim=0)
    plot.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=len(COLOURS), frameon=False)
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        figure.savefig(file, metadata={"Date": None})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gsm8k", type=Path, help="the folder that holds train.jsonl")
    parser.add_argument("--figures", type=Path, required=True, help="a JSONL file, which it adds to")
    parser.add_argument("--only", nargs="*", default=list(COLOURS), choices=list(COLOURS))
    parser.add_argument("--links", nargs="+", default=[*SHARED, DELAYED], choices=[*SHARED, DELAYED])
    parser.add_argument("--chart", type=Path, help="an SVG file to draw into, once all figures are there")
    options = parser.parse_args()
    for name in options.only:
        for label, figures in measure(name, options):
            with options.figures.open("a") as file:
                print(json.dumps({"name": name, "link": label} | figures), file=file)
    found = {}
    for line in map(json.loads, options.figures.read_text().splitlines()):
        found.setdefault(line["name"], {})[line["link"]] = line
    for name, links in found.items():
        for label, line in links.items():
            print(f"{name:20} {label:>10} {line['rate']:7.1f} tokens/s {line['mb']:7,.0f} MB a step")
    if options.chart:
        draw(found, options.chart)


if __name__ == "__main__":
    main()
