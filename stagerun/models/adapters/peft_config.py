"""Refuses an adapter_config.json that asks for more than plain LoRA does. It needs no torch."""

from collections.abc import Mapping
from typing import Any

from stagerun.models.config_fields import unknown_field

_READ = """
    peft_type task_type base_model_name_or_path revision r lora_alpha lora_dropout rank_pattern alpha_pattern
    use_rslora use_dora bias modules_to_save trainable_token_indices target_parameters ensure_weight_tying
    fan_in_fan_out init_lora_weights
"""
# Not read, because the adapter's tensors show which modules it adapts.
_SHOWN_BY_TENSORS = "target_modules exclude_modules layers_to_transform layers_pattern"
# Notes, settings for training, and settings of options that another field turns on.
_HARMLESS = """
    peft_version auto_mapping inference_mode runtime_config megatron_config megatron_core qalora_group_size
    eva_config loftq_config corda_config astra_config lora_ga_config merge_weights lora_dtype lorap_lr_ratio
    lorap_emb_lr
"""
_FIELDS = frozenset(f"{_READ} {_SHOWN_BY_TENSORS} {_HARMLESS}".split())
_KEEP_THE_BASE = (True, False, "gaussian", "eva", "orthogonal", "nora")


def why_unsupported(config: Mapping[str, Any]) -> str | None:
    if (kind := config.get("peft_type", "LORA")) != "LORA":
        return f"it is {kind}, and not LoRA"
    if name := unknown_field(config, _FIELDS):
        return f"it uses {name}"
    if (start := config.get("init_lora_weights", True)) not in _KEEP_THE_BASE:
        return f"its initialisation, {start}, changed the base's weights"
    if (task := config.get("task_type")) in ("TOKEN_CLS", "QUESTION_ANS"):
        return f"its task is {task}"
    return None
