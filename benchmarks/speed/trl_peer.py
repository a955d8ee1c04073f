"""One epoch of one of TRL's trainers, or of transformers' for a classifier. It saves only the final model."""

import os

import torch
import transformers
import trl
from datasets import load_dataset
from peer import job

STEP_ROWS = 32 if job.task == "grpo" else 8

rows = load_dataset("json", data_files=job.data, split="train", cache_dir=f"{job.out}-cache")
common = {
    "output_dir": job.out,
    "use_cpu": True,
    "bf16": job.precision == "bf16",
    "per_device_train_batch_size": job.batch,
    "gradient_accumulation_steps": max(1, getattr(job, "step", STEP_ROWS) // job.batch // job.ranks),
    "gradient_checkpointing": False,
    "optim": "adamw_torch_fused",
    "num_train_epochs": getattr(job, "epochs", 1),
    "save_strategy": "no",
    "logging_strategy": "no",
    "report_to": "none",
    "disable_tqdm": True,
} | getattr(job, "config", {})
if job.ranks > 1:
    common |= {"ddp_backend": "gloo", "ddp_find_unused_parameters": False}
by_name = {"model_init_kwargs": {"dtype": torch.float32}}
tokenizer = transformers.AutoTokenizer.from_pretrained(job.model)


def sft():
    from peft import LoraConfig

    lora = LoraConfig(r=job.lora, target_modules="all-linear") if getattr(job, "lora", 0) else None
    return trl.SFTTrainer(job.model, trl.SFTConfig(**common, **by_name), train_dataset=rows, peft_config=lora)


def sft_on_images():
    """As in stagerun, LoRA trains only the text model."""
    from datasets import Image, List
    from peer import image_processor
    from peft import LoraConfig

    lora = LoraConfig(r=job.lora, target_modules=r".*text_model.*_proj")
    config, pictured = (
        trl.SFTConfig(**common, **by_name, max_length=None),
        rows.cast_column("images", List(Image())),
    )
    return trl.SFTTrainer(
        job.model, config, train_dataset=pictured, processing_class=image_processor(), peft_config=lora
    )


def dpo():
    return trl.DPOTrainer(job.model, args=trl.DPOConfig(**common, **by_name), train_dataset=rows)


def kto():
    return trl.KTOTrainer(job.model, args=trl.KTOConfig(**common, **by_name), train_dataset=rows)


def orpo():
    from trl.experimental.orpo import ORPOConfig, ORPOTrainer

    return ORPOTrainer(
        job.model, ORPOConfig(**common, **by_name), train_dataset=rows, processing_class=tokenizer
    )


def reward():
    return trl.RewardTrainer(job.model, trl.RewardConfig(**common, **by_name), train_dataset=rows)


def grpo():
    from agent import stock
    from reward import alternate, variety

    config = trl.GRPOConfig(**common, **by_name, num_generations=8, max_completion_length=job.new_tokens)
    if hasattr(job, "tools"):
        config.max_tool_calling_iterations = 2
        return trl.GRPOTrainer(job.model, alternate, args=config, train_dataset=rows, tools=[stock])
    return trl.GRPOTrainer(job.model, variety, args=config, train_dataset=rows)


def distill():
    """Forward KL, on the rows' own completions."""
    from trl.experimental.gkd import GKDConfig, GKDTrainer

    student, teacher = (
        transformers.AutoModelForCausalLM.from_pretrained(it, dtype=torch.float32)
        for it in (job.model, job.teacher)
    )
    config = GKDConfig(**common, lmbda=0, beta=0, temperature=1)
    return GKDTrainer(student, teacher, config, train_dataset=rows, processing_class=tokenizer)


def classify():
    kind = transformers.AutoModelForSequenceClassification
    model = kind.from_pretrained(job.model, num_labels=3, dtype=torch.float32)
    encoded = rows.map(lambda it: tokenizer(it["text"]), batched=True)
    arguments = transformers.TrainingArguments(**common)
    return transformers.Trainer(model, arguments, train_dataset=encoded, processing_class=tokenizer)


trainer = globals()[job.task]()
trainer.train()
trainer.save_model()
trainer.accelerator.wait_for_everyone()
# gloo's threads sometimes abort a normal exit.
os._exit(0)
