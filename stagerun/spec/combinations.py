"""Keys that are each valid, and make no sense together."""

import re
import sys

from stagerun.errors import JobError
from stagerun.spec.job import KEYS, Job, Kind, flatten
from stagerun.spec.lists import offloaded
from stagerun.tasks.registry import tasks_with_key

_NOT_FOR_OWN_MODELS = (
    "model.",
    "packing.",
    "parallel.cut",
    "parallel.memory_gb",
    "parallel.offload",
    "parallel.tflops",
    "parallel.link_mbit",
    "train.router_loss",
    "train.indexer_",
    "data.streaming",
    "data.eval_fraction",
    "data.micro_tokens",
    "data.chat",
    "data.system",
    "data.fields",
    "data.token_fields",
    "data.group",
    "data.control_tokens",
    "train.task",
    "infer.task",
)


def check_combinations(job: Job, kind: Kind, evaluates: bool) -> None:
    changed = [key for key, value in flatten(job).items() if value != KEYS[key].default]
    if job.code.model and not job.code.task:
        raise JobError("code.model needs code.task, which says what its inputs and its loss are.")
    for key in changed:
        if job.code.model and key.startswith(_NOT_FOR_OWN_MODELS) and key != "data.chat_template":
            raise JobError(f"{key} has no meaning with code.model. Remove one of them.")
        if kind == "train" and key.startswith("model.lora.") and not job.model.lora.rank:
            raise JobError(f"{key} is set, but LoRA is off. Set model.lora.rank.")
    if job.code.data and job.data.path:
        raise JobError("Set either code.data or data.path, but not both.")
    _check_offload(job, kind)
    _check_task(job, kind, changed)
    _warn_of_typed_line_breaks(job)
    if kind == "infer":
        return
    if job.model.quantize != "none" and not job.model.lora.rank:
        raise JobError(
            "Quantized weights cannot be trained. Set model.lora.rank, to train an adapter on them."
        )
    if job.model.lora.rank and job.model.init == "random" and job.model.lora.merge:
        raise JobError("model.lora.merge needs stored weights to merge into, and model.init is random.")
    if job.train.indexer_warmup_steps and not job.train.indexer_loss:
        raise JobError("train.indexer_warmup_steps would train nothing, since train.indexer_loss is 0.")
    _check_training_data(job, evaluates)


def _warn(text: str) -> None:
    """No refusal, since one job file may serve several tasks."""
    print(f"Warning: {text}", file=sys.stderr)


def _warn_of_typed_line_breaks(job: Job) -> None:
    for name in ("text", "prompt", "completion", "system", "chat_template"):
        text = getattr(job.data, name) or ""
        if name == "chat_template":
            # Inside Jinja's tags, it is a line break.
            text = re.sub(r"\{\{.*?\}\}|\{%.*?%\}|\{#.*?#\}", "", text, flags=re.DOTALL)
        if "\\n" in text:
            _warn(
                f"data.{name} holds a backslash and an n, which stay two characters. For a line break, type "
                f"data.{name}=$'one\\ntwo' in the shell, or \"one\\ntwo\" with double quotes in YAML."
            )


def _check_offload(job: Job, kind: Kind) -> None:
    if "weights" not in offloaded(job.parallel.offload):
        return
    if job.parallel.shard:
        raise JobError(
            "Sharded weights cannot be offloaded. Remove parallel.shard, or weights from parallel.offload."
        )
    if kind == "train" and not job.model.lora.rank:
        raise JobError(
            "parallel.offload=weights is for frozen weights, and this job trains them all. "
            "Set parallel.offload=optimizer, or model.lora.rank."
        )


def _check_task(job: Job, kind: Kind, changed: list[str]) -> None:
    task = job.task_name(kind)
    for key in changed:
        owners = tasks_with_key(kind, key)
        if key.startswith(f"{kind}.") and owners and task not in owners:
            _warn(f"{key} has no meaning for {task}. It is for {kind}.task={owners[0]}.")
        if key.startswith("profile.") and not job.profile.active:
            raise JobError(f"{key} is set, but profiling is off. Set profile.active.")
        if key.startswith("capture.") and not job.capture.on:
            raise JobError(f"{key} is set, but nothing is captured. Set capture.modules or capture.enabled.")
    if job.data.overlong == "split" and job.purpose(kind) != "predict":
        raise JobError(f"{task} needs a row in one piece. Set data.overlong to truncate, drop or error.")
    for warning in job.task(kind).check(changed):
        _warn(warning)
    if job.data.chat and (job.data.tokens or (job.data.text and job.purpose(kind) == "predict")):
        raise JobError(
            "data.chat makes a chat of a prompt and its completion. Set data.prompt and data.completion."
        )


def _check_training_data(job: Job, has_eval_path: bool) -> None:
    data = job.data
    if job.train.eval_every and not (has_eval_path or data.eval_fraction or job.code.data):
        raise JobError(
            "train.eval_every is set, but there is nothing to evaluate on. "
            "Set data.eval_path, data.eval_split or data.eval_fraction."
        )
    if data.eval_fraction and has_eval_path:
        raise JobError("Set data.eval_fraction, or data.eval_path and data.eval_split, but not both kinds.")
    if data.streaming and not job.train.steps:
        raise JobError("A stream's length is unknown, so data.streaming needs train.steps.")
    if data.streaming and data.eval_fraction:
        raise JobError("Holding out a fraction would read the whole stream. Set data.eval_path instead.")
