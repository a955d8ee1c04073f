"""TRL's SFTTrainer on the benchmark's job: packed, padded, or with FSDP."""

import torch
from datasets import load_dataset
from peer_meter import Meter, arguments
from peft import LoraConfig
from torch.distributed.fsdp import fully_shard
from transformers import TrainerCallback
from trl import SFTConfig, SFTTrainer

RANKS = 2
# GSM8K's rows have about this many tokens.
ROW_TOKENS = 170

options = arguments()
meter = Meter(options.out)


class CountingTrainer(SFTTrainer):
    def training_step(self, model, inputs, *args, **kwargs):
        mask = inputs.get("attention_mask")
        meter.tokens += inputs["input_ids"].numel() if mask is None else int(mask.sum())
        return super().training_step(model, inputs, *args, **kwargs)


class Metering(TrainerCallback):
    def on_step_end(self, *_, **__):
        meter.end_step()


packs = options.variant != "padded"
length = options.pack_tokens if packs else ROW_TOKENS
each = options.packs * options.pack_tokens // RANKS // length
# Padded, a smaller batch has less padding.
batch = min(each, max(1, options.pass_tokens // length) if packs else 4)
config = SFTConfig(
    output_dir=options.out,
    use_cpu=True,
    ddp_backend="gloo",
    ddp_find_unused_parameters=False,
    model_init_kwargs={"dtype": torch.float32},
    bf16=options.precision == "bf16",
    packing=packs,
    max_length=options.pack_tokens,
    per_device_train_batch_size=batch,
    gradient_accumulation_steps=round(each / batch),
    gradient_checkpointing=False,
    optim="adamw_torch_fused",
    torch_compile=bool(options.compile),
    max_steps=options.steps,
    save_strategy="no",
    logging_strategy="no",
    report_to="none",
)
rows = load_dataset("json", data_files=options.data, split="train")
rows = rows.rename_columns({"question": "prompt", "answer": "completion"})
lora = LoraConfig(r=options.lora, target_modules="all-linear") if options.lora else None
trainer = CountingTrainer(
    options.model, args=config, train_dataset=rows, peft_config=lora, callbacks=[Metering()]
)
if options.variant == "fsdp":
    # accelerate offers FSDP only on GPUs. Layers stay gathered for the backward pass, which sends least.
    for unit in [*trainer.model.model.layers, trainer.model]:
        fully_shard(unit, reshard_after_forward=False)
    trainer.accelerator.prepare_model = lambda model, *_, **__: model
trainer.train()
