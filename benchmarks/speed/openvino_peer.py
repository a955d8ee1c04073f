"""OpenVINO and OpenVINO GenAI on both cores, with a model that was exported beforehand."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openvino as ov
from peer import first_label, job, read_rows, scored, write_results

# It is as fast with 1,024 or 16,384, and slower with fewer.
BATCH_TOKENS = 4096
IN_FLIGHT = 64
PRECISION = "bf16" if job.precision == "bf16" else "f32"
SETTINGS = {"INFERENCE_PRECISION_HINT": PRECISION, "INFERENCE_NUM_THREADS": 2, "ENABLE_HYPER_THREADING": True}
if job.weights != "int8":
    # Left alone, it would hold its cache and its activations in 8 bits.
    SETTINGS |= {"KV_CACHE_PRECISION": PRECISION, "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0}
rows = read_rows()


def generate():
    import openvino_genai as genai

    scheduler = genai.SchedulerConfig()
    scheduler.max_num_seqs, scheduler.max_num_batched_tokens = IN_FLIGHT, BATCH_TOKENS
    scheduler.enable_prefix_caching, scheduler.cache_size = True, 4
    lookup = {"prompt_lookup": True} if getattr(job, "lookup", False) else {}
    pipeline = genai.ContinuousBatchingPipeline(job.model, scheduler, "CPU", SETTINGS | lookup)
    config = genai.GenerationConfig(f"{job.model}/generation_config.json")
    config.max_new_tokens, config.do_sample = job.new_tokens, False
    if lookup:
        config.num_assistant_tokens, config.max_ngram_size = 5, 3
    prompts = [ov.Tensor(np.array([row["input_ids"]], np.int64)) for row in rows]
    # It shares a prefix only with prompts that have run, so the first has a head start.
    handles = [pipeline.add_request(0, prompts[0], config)]
    pipeline.step()
    while len(handles) < len(prompts) or pipeline.has_non_finished_requests():
        running = sum(handle.get_status() == genai.GenerationStatus.RUNNING for handle in handles)
        for prompt in prompts[len(handles) :][: IN_FLIGHT - running]:
            handles.append(pipeline.add_request(len(handles), prompt, config))
        pipeline.step()
    return [{"tokens": len(output.generated_ids)} for handle in handles for output in handle.read_all()]


def row_by_row(result_of):
    """One row at a time on two streams, which is faster than batching or using one stream."""
    model = ov.Core().compile_model(f"{job.model}/openvino_model.xml", "CPU", SETTINGS | {"NUM_STREAMS": 2})
    names = {it.get_any_name() for it in model.inputs}
    waiting = iter(sorted(rows, key=lambda row: -len(row["input_ids"])))

    def run(request, row):
        ids = np.array([row["input_ids"]])
        inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids), "beam_idx": np.zeros(1, np.int32)}
        inputs["position_ids"] = np.arange(ids.size)[None]
        request.reset_state()
        return result_of(request.infer({it: inputs[it] for it in names}, share_outputs=True)[0][0], row)

    requests = [model.create_infer_request() for _ in range(2)]
    with ThreadPoolExecutor(2) as threads:
        return [
            it for own in threads.map(lambda own: [run(own, it) for it in waiting], requests) for it in own
        ]


def score():
    return row_by_row(lambda logits, row: scored(logits[first_label(row) - 1 : -1], row))


def embed():
    return row_by_row(lambda hidden, _: {"embedding": hidden.mean(0).tolist()})


def classify():
    """It is spared the head, which is a few hundred multiplications for a row."""
    return row_by_row(lambda hidden, _: {"predicted": int(hidden[-1, :3].argmax())})


write_results(globals()[job.task]())
