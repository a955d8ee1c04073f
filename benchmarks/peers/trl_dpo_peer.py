"""TRL's DPOTrainer for one epoch, from its reference pass to its last step. It runs in the peers' venv."""

import argparse
import json
import resource
import time

import torch
import torch.distributed as dist
from datasets import load_dataset
from trl import DPOConfig, DPOTrainer

RANKS = 2

parser = argparse.ArgumentParser()
for name in ("model", "data", "out", "precision"):
    parser.add_argument(f"--{name}", required=True)
for name in ("step-pairs", "pass-pairs", "ahead"):
    parser.add_argument(f"--{name}", type=int, required=True)
options = parser.parse_args()
seconds = []


class TimedTrainer(DPOTrainer):
    def _precompute_ref_logps(self, *args, **kwargs):
        start = time.perf_counter()
        result = super()._precompute_ref_logps(*args, **kwargs)
        seconds.append(time.perf_counter() - start)
        return result


config = DPOConfig(
    output_dir=options.out,
    use_cpu=True,
    ddp_backend="gloo",
    ddp_find_unused_parameters=False,
    model_init_kwargs={"dtype": torch.float32},
    bf16=options.precision == "bf16",
    per_device_train_batch_size=options.pass_pairs,
    gradient_accumulation_steps=options.step_pairs // RANKS // options.pass_pairs,
    precompute_ref_log_probs=bool(options.ahead),
    gradient_checkpointing=False,
    optim="adamw_torch_fused",
    num_train_epochs=1,
    save_strategy="no",
    logging_strategy="no",
    report_to="none",
    disable_tqdm=True,
)
rows = load_dataset("json", data_files=options.data, split="train", cache_dir=f"{options.out}/cache")
trainer = TimedTrainer(options.model, args=config, train_dataset=rows)
total = trainer.train().metrics["train_runtime"] + sum(seconds)
assert bool(seconds) == bool(options.ahead)
peaks = [None] * RANKS
dist.all_gather_object(peaks, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024)
if dist.get_rank() == 0:
    print(json.dumps({"seconds": total, "peak_mb": max(peaks)}))
