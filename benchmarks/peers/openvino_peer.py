"""OpenVINO GenAI on both cores. It reads rows of token ids, and prints its tokens and seconds."""

import argparse
import json
import resource
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openvino as ov
import openvino_genai as genai

parser = argparse.ArgumentParser()
for name in ("model", "data", "precision"):
    parser.add_argument(f"--{name}", required=True)
parser.add_argument("--new-tokens", type=int, default=0, help="0 scores the rows")
parser.add_argument("--in-flight", type=int, default=64)
parser.add_argument("--batch-tokens", type=int, default=512, help="the most in one pass")
parser.add_argument("--streams", type=int, default=2, help="for scoring")
options = parser.parse_args()

PRECISION = "bf16" if options.precision == "bf16" else "f32"
# Left alone, it would hold its cache and its activations in 8 bits.
SETTINGS = {
    "INFERENCE_PRECISION_HINT": PRECISION,
    "KV_CACHE_PRECISION": PRECISION,
    "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0,
    "INFERENCE_NUM_THREADS": 2,
    "ENABLE_HYPER_THREADING": True,
}
with open(options.data) as file:
    rows = list(map(json.loads, file))


def generate():
    scheduler = genai.SchedulerConfig()
    scheduler.max_num_seqs, scheduler.max_num_batched_tokens = options.in_flight, options.batch_tokens
    scheduler.enable_prefix_caching, scheduler.cache_size = True, 4
    pipeline = genai.ContinuousBatchingPipeline(options.model, scheduler, "CPU", SETTINGS)
    config = pipeline.get_config()
    config.max_new_tokens, config.do_sample = options.new_tokens, False
    prompts = [ov.Tensor(np.array([row["prompt"]], np.int64)) for row in rows]
    start = time.perf_counter()
    # It shares a prefix only with prompts that have run, so the first has a head start.
    handles = [pipeline.add_request(0, prompts[0], config)]
    for _ in range(-(-len(rows[0]["prompt"]) // options.batch_tokens)):
        pipeline.step()
    while len(handles) < len(prompts) or pipeline.has_non_finished_requests():
        running = sum(handle.get_status() == genai.GenerationStatus.RUNNING for handle in handles)
        for prompt in prompts[len(handles) :][: options.in_flight - running]:
            handles.append(pipeline.add_request(len(handles), prompt, config))
        pipeline.step()
    tokens = sum(len(output.generated_ids) for handle in handles for output in handle.read_all())
    return {"tokens": tokens, "seconds": time.perf_counter() - start}


def score():
    model = ov.Core().compile_model(
        f"{options.model}/openvino_model.xml", "CPU", SETTINGS | {"NUM_STREAMS": options.streams}
    )
    batches = [[]]
    for row in sorted(rows, key=lambda row: -len(row["prompt"]) - len(row["completion"])):
        first = batches[-1][0] if batches[-1] else row
        if batches[-1] and (len(batches[-1]) + 1) * sum(map(len, first.values())) > options.batch_tokens:
            batches.append([])
        batches[-1].append(row)
    waiting = iter(batches)

    def work(request):
        total = 0.0
        for batch in waiting:
            ids = np.zeros((len(batch), sum(map(len, batch[0].values()))), np.int64)
            for line, row in zip(ids, batch, strict=True):
                line[: sum(map(len, row.values()))] = row["prompt"] + row["completion"]
            inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids)}
            inputs["position_ids"] = inputs["attention_mask"].cumsum(1) - 1
            inputs["beam_idx"] = np.arange(len(ids), dtype=np.int32)
            request.reset_state()
            for logits, row in zip(request.infer(inputs, share_outputs=True)[0], batch, strict=True):
                own = logits[len(row["prompt"]) - 1 :][: len(row["completion"])]
                own -= own.max(1, keepdims=True)
                total += own[np.arange(len(own)), row["completion"]].sum()
                total -= np.log(np.exp(own, out=own).sum(1)).sum()
        return float(total)

    requests = [model.create_infer_request() for _ in range(options.streams)]
    start = time.perf_counter()
    with ThreadPoolExecutor(options.streams) as threads:
        logprob = sum(threads.map(work, requests))
    return {"logprob": logprob, "seconds": time.perf_counter() - start}


found = generate() if options.new_tokens else score()
print(json.dumps(found | {"peak_mb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024}))
