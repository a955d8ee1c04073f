"""TRL's SFTTrainer on the benchmark's job. It runs in the peers' venv, and writes metrics.jsonl as we do."""

import argparse
import json
import resource
import time
from pathlib import Path

import torch
import torch.distributed as dist
from datasets import load_dataset
from transformers import TrainerCallback
from trl import SFTConfig, SFTTrainer


class CountingTrainer(SFTTrainer):
    tokens = 0

    def training_step(self, model, inputs, *args, **kwargs):
        mask = inputs.get("attention_mask")
        self.tokens += inputs["input_ids"].numel() if mask is None else int(mask.sum())
        return super().training_step(model, inputs, *args, **kwargs)


class Meter(TrainerCallback):
    def __init__(self, trainer, path):
        self.trainer, self.path = trainer, path

    def on_train_begin(self, args, state, control, **kwargs):
        self.last_end = time.perf_counter()

    def on_step_end(self, args, state, control, **kwargs):
        own = (self.trainer.tokens, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024)
        ranks = [own] * args.world_size
        if args.world_size > 1:
            dist.all_gather_object(ranks, own)
        now = time.perf_counter()
        tokens, peaks = zip(*ranks, strict=True)
        line = {"tokens": sum(tokens), "seconds": now - self.last_end, "peak_mb": max(peaks)}
        self.trainer.tokens, self.last_end = 0, now
        if state.is_world_process_zero:
            with self.path.open("a") as file:
                print(json.dumps(line), file=file)


def main():
    parser = argparse.ArgumentParser()
    for name in ("model", "data", "out", "precision"):
        parser.add_argument(f"--{name}", required=True)
    for name in ("steps", "pack-tokens", "batch", "accumulate"):
        parser.add_argument(f"--{name}", type=int, required=True)
    options = parser.parse_args()
    rows = load_dataset("json", data_files=options.data, split="train")
    config = SFTConfig(
        output_dir=options.out,
        use_cpu=True,
        ddp_backend="gloo",
        ddp_find_unused_parameters=False,
        model_init_kwargs={"dtype": torch.float32},
        bf16=options.precision == "bf16",
        packing=True,
        max_length=options.pack_tokens,
        per_device_train_batch_size=options.batch,
        gradient_accumulation_steps=options.accumulate,
        gradient_checkpointing=False,
        optim="adamw_torch_fused",
        max_steps=options.steps,
        save_strategy="no",
        logging_strategy="no",
        report_to="none",
    )
    rows = rows.rename_columns({"question": "prompt", "answer": "completion"})
    trainer = CountingTrainer(options.model, args=config, train_dataset=rows)
    trainer.add_callback(Meter(trainer, Path(options.out) / "metrics.jsonl"))
    trainer.train()


if __name__ == "__main__":
    main()
