"""What TRL, transformers, peft, Axolotl and vLLM call our keys, for the message about an unknown one."""

from stagerun.spec.job import KEYS, Kind

_THEIRS = {
    "out": "output_dir",
    "model.name": "model_name_or_path base_model lora_model_dir model",
    "model.revision": "model_revision",
    "model.precision": "bf16 fp16 dtype torch_dtype",
    "model.quantize": "load_in_4bit quantization",
    "model.compile": "torch_compile enforce_eager",
    "model.remote_code": "trust_remote_code",
    "model.unfreeze": "modules_to_save lora_modules_to_save unfrozen_parameters",
    "model.new_tokens": "added_tokens trainable_token_indices",
    "model.lora.rank": "r lora_r lora_rank use_peft adapter",
    "model.lora.alpha": "lora_alpha",
    "model.lora.dropout": "lora_dropout",
    "model.lora.targets": "target_modules lora_target_modules lora_target_linear target_parameters",
    "model.lora.rslora": "use_rslora peft_use_rslora",
    "model.lora.dora": "use_dora peft_use_dora",
    "data.path": "dataset_name dataset train_file",
    "data.mix": "datasets",
    "data.limit": "max_samples max_train_samples",
    "data.config": "dataset_config",
    "data.split": "dataset_train_split",
    "data.eval_split": "dataset_test_split",
    "data.eval_path": "test_datasets eval_dataset validation_file",
    "data.eval_fraction": "val_set_size test_size",
    "data.text": "dataset_text_field",
    "data.messages": "field_messages",
    "data.columns": "column_names header",
    "data.chat_template": "chat_template_path chat_template_jinja",
    "data.micro_tokens": "max_length max_seq_length sequence_len max_model_len max_num_batched_tokens",
    "parallel.pp": "pipeline_parallel_size tensor_parallel_size",
    "parallel.shard": "fsdp deepspeed",
    "parallel.recompute": "gradient_checkpointing",
    "parallel.offload": "activation_offloading cpu_offload_gb",
    "parallel.memory_gb": "gpu_memory_utilization",
    "train.microbatches": "batch_size per_device_train_batch_size micro_batch_size accumulation_steps "
    "gradient_accumulation_steps",
    "train.steps": "max_steps",
    "train.epochs": "num_train_epochs num_epochs",
    "train.lr": "learning_rate",
    "train.lr_schedule": "lr_scheduler_type lr_scheduler",
    "train.min_lr": "min_lr_rate cosine_min_lr_ratio",
    "train.optimizer": "optim",
    "train.betas": "adam_beta1 adam_beta2 beta1 beta2",
    "train.epsilon": "adam_epsilon eps",
    "train.clip": "max_grad_norm",
    "train.router_loss": "router_aux_loss_coef",
    "train.task": "rl",
    "train.beta": "rl_beta dpo_beta orpo_alpha",
    "train.dpo_loss": "loss_type",
    "train.label_smoothing": "dpo_label_smoothing",
    "train.sft_weight": "rpo_alpha loss_weights",
    "train.reference": "ref_model",
    "train.desirable_weight": "kto_desirable_weight",
    "train.undesirable_weight": "kto_undesirable_weight",
    "train.eval_every": "eval_steps eval_strategy evals_per_epoch",
    "train.eval_first": "eval_on_start",
    "train.eval_samples": "eval_table_size log_completions",
    "train.eval_metric": "compute_metrics",
    "train.best": "metric_for_best_model load_best_model_at_end greater_is_better",
    "train.patience": "early_stopping_patience",
    "rl.samples": "num_generations",
    "rl.prompts": "generation_batch_size",
    "rl.rewards": "reward_funcs reward",
    "rl.weights": "reward_weights",
    "rl.kl": "kl_coef",
    "rl.divide_by_std": "scale_rewards",
    "rl.drop_cut_off": "mask_truncated_completions",
    "parallel.ep": "ep_size expert_parallel_size expert_parallel_degree",
    "parallel.cp": "cp_size context_parallel_size context_parallel_degree sequence_parallel_degree",
    "rl.updates": "num_iterations ppo_epochs",
    "rl.clip_low": "epsilon_low clip_ratio_low",
    "rl.clip_high": "epsilon_high clip_ratio_high",
    "rl.ratio": "importance_sampling_level",
    "rl.refills": "filter_groups max_num_gen_batches dynamic_sampling",
    "rl.environment": "environment_factory",
    "rl.max_turns": "max_tool_calling_iterations max_assistant_turns",
    "distill.teacher": "teacher_model teacher_model_name_or_path",
    "distill.on_policy": "lmbda",
    "checkpoint.every": "save_steps save_strategy saves_per_epoch",
    "checkpoint.keep": "save_total_limit",
    "report.tracker": "report_to wandb_project use_wandb use_mlflow",
    "infer.samples": "n num_return_sequences",
    "infer.max_new_tokens": "max_tokens max_completion_tokens max_completion_length",
    "infer.temperature": "do_sample",
    "infer.stop": "stop_strings",
    "infer.special_tokens": "skip_special_tokens",
    "infer.token_logprobs": "logprobs prompt_logprobs",
    "infer.schema": "response_format guided_json guided_choice structured_outputs",
    "infer.rows_in_flight": "max_num_seqs",
}
OUR_KEYS = {name: ours for ours, names in _THEIRS.items() for name in names.split()}
# Elsewhere these names mean something else.
_IN_RL = {
    "rl.beta": "Did you mean 'rl.kl'?",
    "rl.epsilon": "Did you mean 'rl.clip_low'?",
    "rl.loss_type": "The loss is TRL's default. rl.divide_by_std and rl.drop_cut_off vary it.",
}
_NEED_NO_KEY = {
    "packing sample_packing padding_free": "Rows are always packed.",
    "completion_only_loss assistant_only_loss train_on_inputs": "Only replies and completions have labels.",
    "resume_from_checkpoint": "The same command carries on by itself.",
    "flash_attention attn_implementation": "The kernel for attention is chosen by itself.",
    "enable_prefix_caching": "Prefixes are always shared.",
    "precompute_ref_log_probs": "The reference's log-probabilities are always computed ahead.",
    "use_vllm vllm_mode": "The training ranks generate, from the live weights.",
    "max_prompt_length": "A prompt may fill data.micro_tokens, less what its reply needs.",
    "logging_steps": "Every step is logged.",
}


def hint(key: str, kind: Kind) -> str:
    """A sentence for an unknown key whose last part is one of ours or of theirs, or else nothing."""
    if key in _IN_RL:
        return f" {_IN_RL[key]}"
    name = key.rpartition(".")[2].lower().replace("-", "_")
    found = [ours for ours in KEYS if ours.rpartition(".")[2] == name]
    found += [OUR_KEYS[name]] if name in OUR_KEYS else []
    if kind == "infer" and found[:1] == ["train.microbatches"]:
        found = ["infer.rows_in_flight"]
    if found:
        # Such as seed, which training and inference both have.
        return f" Did you mean {min(found, key=lambda ours: not ours.startswith(kind))!r}?"
    return next((f" {why}" for names, why in _NEED_NO_KEY.items() if name in names.split()), "")
