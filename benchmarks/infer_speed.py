"""Inference on two cores: stagerun as it lays itself out, stagerun on two stages, and each peer, in turn."""

import argparse
import functools
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from running import ALLOCATOR, BEST_PRECISION, HERE, RANKS, on_ranks, overrides, read_lines
from transformers import AutoTokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
IN_FLIGHT = 64
# The rows, the most new tokens, and the tokens in one of OpenVINO's passes at which it is fastest.
JOBS = {"chats": (320, 128, 4096), "five-shot": (144, 16, 4096), "scoring": (448, 0, 1)}


def token_rows(job, gsm8k, count):
    """Every contestant gets the same token ids."""
    tokenizer, rows = AutoTokenizer.from_pretrained(MODEL), read_lines(gsm8k / "test.jsonl")[:count]
    if job == "chats":
        chats = [[{"role": "user", "content": row["question"]}] for row in rows]
        return [
            {"prompt": it}
            for it in tokenizer.apply_chat_template(chats, add_generation_prompt=True).input_ids
        ]
    if job == "five-shot":
        # These five have 819 tokens.
        examples = read_lines(gsm8k / "train.jsonl")[1:6]
        shots = "".join(f"Question: {row['question']}\nAnswer: {row['answer']}\n\n" for row in examples)
        return [
            {"prompt": tokenizer(f"{shots}Question: {row['question']}\nAnswer:").input_ids} for row in rows
        ]
    return [
        {"prompt": tokenizer(row["question"]).input_ids, "completion": tokenizer(row["answer"]).input_ids}
        for row in rows
    ]


def saved(rows, scratch):
    (data := scratch / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return data


def ours(keys, rows, new_tokens, options, scratch):
    if new_tokens:
        lines = [{"input_ids": row["prompt"]} for row in rows]
        # Unless it is told otherwise, it runs this model as two replicas.
        in_flight = IN_FLIGHT if keys.get("parallel.pp") == RANKS else IN_FLIGHT // RANKS
        own = {
            "infer.task": "generate",
            "infer.max_new_tokens": new_tokens,
            "infer.rows_in_flight": in_flight,
        }
        keys = own | keys
    else:
        lines = [
            {
                "input_ids": it["prompt"] + it["completion"],
                "labels": [-100] * len(it["prompt"]) + it["completion"],
            }
            for it in rows
        ]
    keys = keys | {"model.name": MODEL, "model.precision": options.precision, "device": "cpu"}
    keys |= {"data.path": saved(lines, scratch), "out": scratch / "run", "report.html": False}
    found = on_ranks([HERE / "timed_infer.py", *overrides(keys), *options.keys])
    results = [it for line in read_lines(scratch / "run/results.jsonl") for it in line.get("samples", [line])]
    found |= {
        "tokens": sum(it["tokens"] for it in results),
        "logprob": sum(it.get("logprob", 0) for it in results),
    }
    return found | {"peak_mb": RANKS * found["peak_mb"]}


def openvino(batch_tokens, rows, new_tokens, options, scratch):
    flags = {
        "model": exported(options.openvino),
        "data": saved(rows, scratch),
        "precision": options.precision,
    }
    flags |= {"new-tokens": new_tokens, "in-flight": IN_FLIGHT, "batch-tokens": batch_tokens}
    words = [options.openvino / "bin/python", HERE / "peers/openvino_peer.py"]
    done = subprocess.run(
        [*words, *(f"--{it}" for it in overrides(flags))], stdout=subprocess.PIPE, check=True
    )
    return json.loads(done.stdout.splitlines()[-1])


def exported(venv):
    if not (folder := venv / MODEL.replace("/", "--")).exists():
        words = [venv / "bin/optimum-cli", "export", "openvino", f"--model={MODEL}", "--weight-format=fp16"]
        subprocess.run([*words, "--task=text-generation-with-past", folder], capture_output=True, check=True)
    return folder


def transformers(rows, new_tokens, options, scratch):
    flags = {"model": MODEL, "data": saved(rows, scratch), "precision": options.precision}
    if new_tokens:
        flags |= {"batch": IN_FLIGHT // RANKS, "new-tokens": new_tokens}
    script = HERE / "peers" / ("generate_peer.py" if new_tokens else "score_peer.py")
    found = on_ranks([script, *(f"--{it}" for it in overrides(flags))], environment=ALLOCATOR)
    return found | {"peak_mb": RANKS * found["peak_mb"]}


def timed(run, rows, new_tokens, options):
    with tempfile.TemporaryDirectory() as scratch:
        start = time.perf_counter()
        found = run(rows, new_tokens, options, Path(scratch))
    if not new_tokens:
        found["tokens"] = sum(len(tokens) for row in rows for tokens in row.values())
    rest = time.perf_counter() - start - found["seconds"]
    return found | {"rate": found["tokens"] / found["seconds"], "start-up": rest}


def compare(job, options):
    count, new_tokens, batch_tokens = JOBS[job]
    contestants = {
        "stagerun": functools.partial(ours, {}),
        "stagerun, two stages": functools.partial(ours, {"parallel.pp": RANKS}),
        "OpenVINO": functools.partial(openvino, batch_tokens),
    }
    # It shares no prefix, and would take ten times as long.
    if job != "five-shot":
        contestants["transformers"] = transformers
    runs = {name: [] for name in contestants if not options.only or name in options.only}
    rows = token_rows(job, options.gsm8k, count)
    for _ in range(options.rounds):
        for name in runs:
            runs[name].append(timed(contestants[name], rows, new_tokens, options))
            print(f"{job}: {name}: {runs[name][-1]}", file=sys.stderr, flush=True)
    print(f"\n| {job} | Tokens/s | Seconds | Start-up, seconds | Peak MB | stagerun's speed |\n{'|---' * 6}|")
    figures = ("rate", "seconds", "start-up", "peak_mb")
    medians = {
        name: [statistics.median(run[it] for run in own) for it in figures] for name, own in runs.items()
    }
    for name, own in medians.items():
        ratio = next(iter(medians.values()))[0] / own[0]
        print(f"| {name} | {' | '.join(f'{it:,.0f}' for it in own)} | {ratio:.2f} |", flush=True)


def samples(options):
    rows = token_rows("five-shot", options.gsm8k, 32)
    keys = [{"infer.temperature": 1, "infer.samples": count} for count in (1, 8)]
    one, eight = (timed(functools.partial(ours, it), rows, 16, options)["seconds"] for it in keys)
    print(f"\nOne sample takes {one:.1f} s, and eight {eight:.1f} s: {eight / one:.2f} times as long.")


def long_prompt(options):
    short = token_rows("chats", options.gsm8k, 200)
    text = [token for row in token_rows("scoring", options.gsm8k, 99) for token in row["completion"]]
    long = [{"prompt": text[:4000]}]
    run = functools.partial(ours, {"data.micro_tokens": 4096})
    apart, alone, mixed = (
        timed(run, it, 32, options)["seconds"] for it in (short, long, short[:50] + long + short[50:])
    )
    print(
        f"\nThe short prompts take {apart:.1f} s, the long one {alone:.1f} s, and all {mixed:.1f} s: "
        f"{(mixed - alone) / apart - 1:+.0%} beyond its own cost."
    )


def memory(options):
    jobs = (token_rows("chats", options.gsm8k, count) for count in (64, 640))
    few, many = (timed(functools.partial(ours, {}), rows, 16, options) for rows in jobs)
    print(f"\n64 rows peak at {few['peak_mb']:,.0f} MB, and 640 at {many['peak_mb']:,.0f} MB.")


CHECKS = {"samples": samples, "long-prompt": long_prompt, "memory": memory}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gsm8k", type=Path, help="the folder that holds train.jsonl and test.jsonl")
    parser.add_argument("--openvino", type=Path, default=HERE.parent / ".venv-openvino", help="its venv")
    parser.add_argument("--cases", nargs="+", default=list(JOBS), choices=[*JOBS, *CHECKS])
    parser.add_argument("--only", nargs="+", help="the contestants of these names")
    parser.add_argument("--keys", nargs="+", default=[], help="more key=value for stagerun")
    parser.add_argument("--precision", default=BEST_PRECISION)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    print(f"{MODEL} in {options.precision}")
    if options.openvino.exists():
        exported(options.openvino)
    for case in options.cases:
        CHECKS.get(case, functools.partial(compare, case))(options)


if __name__ == "__main__":
    main()
