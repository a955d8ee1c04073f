"""TRL's GRPOTrainer for one epoch, with each step timed. It runs in the peers' venv."""

import argparse
import json
import resource
import time

import torch
import torch.distributed as dist
from datasets import load_dataset
from grpo_reward import variety
from transformers import TrainerCallback
from trl import GRPOConfig, GRPOTrainer

RANKS = 2

parser = argparse.ArgumentParser()
for name in ("model", "data", "out", "precision"):
    parser.add_argument(f"--{name}", required=True)
for name in ("prompts", "samples", "new-tokens", "pass-replies"):
    parser.add_argument(f"--{name}", type=int, required=True)
parser.add_argument("--lr", type=float, required=True)
options = parser.parse_args()
seconds = []


class Timer(TrainerCallback):
    def on_step_begin(self, *_, **__):
        self.start = time.perf_counter()

    def on_step_end(self, *_, **__):
        seconds.append(time.perf_counter() - self.start)


config = GRPOConfig(
    output_dir=options.out,
    use_cpu=True,
    ddp_backend="gloo",
    ddp_find_unused_parameters=False,
    model_init_kwargs={"dtype": torch.float32},
    bf16=options.precision == "bf16",
    per_device_train_batch_size=options.pass_replies,
    gradient_accumulation_steps=options.prompts * options.samples // RANKS // options.pass_replies,
    num_generations=options.samples,
    max_completion_length=options.new_tokens,
    learning_rate=options.lr,
    gradient_checkpointing=False,
    optim="adamw_torch_fused",
    num_train_epochs=1,
    save_strategy="no",
    logging_steps=1,
    report_to="none",
    disable_tqdm=True,
)
rows = load_dataset("json", data_files=options.data, split="train", cache_dir=f"{options.out}/cache")
rows = rows.map(lambda row: {"prompt": [{"role": "user", "content": row["question"]}]})
trainer = GRPOTrainer(options.model, variety, args=config, train_dataset=rows, callbacks=[Timer()])
trainer.train()
peaks = [None] * RANKS
dist.all_gather_object(peaks, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024)
if dist.get_rank() == 0:
    tokens = [line["completions/mean_length"] for line in trainer.state.log_history[: len(seconds)]]
    print(json.dumps({"seconds": seconds, "reply_tokens": tokens, "peak_mb": max(peaks)}))
