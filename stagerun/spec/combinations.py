"""Keys that are each valid, and make no sense together."""

import re
import sys
from collections.abc import Collection

from stagerun.common.errors import JobError
from stagerun.spec.job import KEYS, Data, Job, Kind, flatten
from stagerun.spec.key_rules import split_list
from stagerun.spec.keys.model import names_vision
from stagerun.spec.keys.train import Goal
from stagerun.spec.lists import offloaded
from stagerun.spec.unused import refuse_unused, warnings_of_unused
from stagerun.tasks.registry import OWN_ROWS, OWN_SECTIONS, tasks_that_read, tasks_with_key

_NOT_FOR_OWN_MODELS = (
    "model.",
    "packing.",
    "parallel.cut",
    "parallel.ep",
    "parallel.cp",
    "parallel.memory_gb",
    "parallel.offload",
    "parallel.tflops",
    "parallel.link_mbit",
    "train.router_loss",
    "train.indexer_",
    "train.eval_samples",
    "train.eval_metric",
    "data.mix",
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
_NOT_WITH_EPISODES = ("infer.token_logprobs", "infer.top_logprobs", "infer.schema", "capture.")


def check_combinations(job: Job, kind: Kind, given: Collection[str], typed: Collection[str]) -> None:
    """`given` are the keys that the command sets, and `typed` those with a value on the command line."""
    # A value that a run keeps may differ from the default only because the default has changed since.
    changed = [key for key, value in flatten(job).items() if key in given and value != KEYS[key].default]
    if job.code.model and not job.code.task:
        raise JobError("code.model needs code.task, which says what its inputs and its loss are.")
    for key in changed:
        if job.code.model and key.startswith(_NOT_FOR_OWN_MODELS) and key != "data.chat_template":
            raise JobError(f"{key} has no meaning with code.model. Remove one of them.")
        if kind == "train" and key.startswith("model.lora.") and not job.model.lora.rank:
            raise JobError(f"{key} is set, but LoRA is off. Set model.lora.rank.")
    if job.code.data and (job.data.path or job.data.mix):
        raise JobError(f"Set either code.data or data.{'mix' if job.data.mix else 'path'}, but not both.")
    _check_offload(job, kind)
    _check_task(job, kind, changed)
    refuse_unused(job, kind, typed)
    for warning in warnings_of_unused(job, kind, changed):
        _warn(warning)
    for data in job.data.sets().values():
        _check_shape(data, job.task(kind).row_format().needs == "labels")
        _warn_of_typed_line_breaks(data)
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
    _check_what_trains(job)
    _check_optimizer(job)
    _check_evaluation(job, changed)
    for data in job.data.sets().values():
        _check_training_data(job, data)


def _warn(text: str) -> None:
    print(f"Warning: {text}", file=sys.stderr)


def _warn_of_typed_line_breaks(data: Data) -> None:
    for name in ("text", "prompt", "completion", "system", "chat_template"):
        text = getattr(data, name) or ""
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
    if kind == "train" and job.model.trains_all:
        raise JobError(
            "parallel.offload=weights is for frozen weights, and this job trains them all. "
            "Set parallel.offload=optimizer, or model.lora.rank."
        )


def _check_task(job: Job, kind: Kind, changed: list[str]) -> None:
    task = job.task_name(kind)
    for key in changed:
        owners, purpose = tasks_with_key(kind, key), OWN_SECTIONS.get(key.partition(".")[0])
        if (
            purpose
            and kind == "train"
            and owners
            and not (task in owners or key in job.task(kind).borrowed_keys)
        ):
            raise JobError(f"{key} is for {purpose}. Set train.task={' or '.join(owners)}, or remove it.")
        if key.startswith("profile.") and not job.profile.active:
            raise JobError(f"{key} is set, but profiling is off. Set profile.active.")
        if key.startswith("capture.") and not job.capture.on:
            raise JobError(f"{key} is set, but nothing is captured. Set capture.modules or capture.enabled.")
    if job.data.overlong == "split" and not job.task(kind).row_format().may_split:
        raise JobError(f"{task} needs a row in one piece. Set data.overlong to truncate, drop or error.")
    for rows in OWN_ROWS if kind == "train" else ():
        if rows != job.task(kind).own_rows and any(getattr(job.data, name) for name in rows.columns):
            keys = " and ".join(f"data.{name}" for name in rows.columns)
            raise JobError(f"{keys} name {rows.name}. Set train.task to {tasks_that_read(rows)}.")
    if episodes := job.task(kind).episodes():
        for key in (
            it for it in changed if it.startswith(_NOT_WITH_EPISODES) and job.samples_completions(kind)
        ):
            if key != "infer.schema" or episodes.tools:
                raise JobError(f"{key} does not go with rl.tools or rl.environment. Remove it.")
    for warning in job.task(kind).check(changed):
        _warn(warning)


def _check_shape(data: Data, needs_labels: bool) -> None:
    if data.chat is True and (data.tokens or (data.text and needs_labels)):
        raise JobError(
            "data.chat makes a chat of a prompt and its completion. Set data.prompt and data.completion."
        )
    names = [name.lower() for name in split_list(data.columns)]
    if twice := [name for name in names if names.count(name) > 1]:
        raise JobError(f"data.columns names {twice[0]!r} twice. Give each column a name of its own.")


def _check_what_trains(job: Job) -> None:
    keys = job.model
    if keys.trains_all and not all(map(names_vision, split_list(keys.unfreeze))):
        raise JobError(
            "model.unfreeze is set, but nothing is frozen. To train only that, add model.freeze='*'."
        )
    if keys.freeze and keys.init == "random" and not keys.lora.rank:
        raise JobError("model.freeze keeps the stored weights, and with model.init=random there are none.")


def _check_optimizer(job: Job) -> None:
    keys = job.train
    if keys.warmup_steps and keys.warmup_ratio:
        raise JobError("Set either train.warmup_steps or train.warmup_ratio, but not both.")
    if keys.min_lr > (peak := job.task("train").learning_rate()):
        raise JobError(f"train.min_lr={keys.min_lr:g} is above the peak, train.lr={peak:g}. Lower it.")
    if keys.momentum is not None and keys.optimizer.startswith("adamw"):
        raise JobError("train.momentum is for sgd and muon. AdamW's is the first of train.betas.")


def _check_evaluation(job: Job, changed: list[str]) -> None:
    keys = job.train
    has_rows = any(data.eval_path or data.eval_fraction for data in [job.data, *job.data.sets().values()])
    for key in changed:
        if key.startswith(("train.eval_", "train.best")) and not (has_rows or job.code.data):
            raise JobError(
                f"{key} is set, but there is nothing to evaluate on. "
                "Set data.eval_path, data.eval_split or data.eval_fraction."
            )
    if keys.patience and not keys.best:
        raise JobError("train.patience needs a metric to watch. Set train.best, such as to eval_loss.")
    if keys.eval_every == "epoch" and job.data.streaming and job.data.mix:
        raise JobError("A mix of streams has no epochs. Set train.eval_every to a number of steps.")
    if keys.best:
        _check_best(job, Goal.of(keys.best).metric)
    if rewards := job.rewards("train"):
        rewards.check()
    if keys.eval_metric_rows and not keys.eval_metric:
        raise JobError("train.eval_metric_rows is set, but train.eval_metric is not.")
    if job.samples_completions("train") and job.task("train").pools():
        raise JobError(f"train.task={keys.task} gives no replies, for train.eval_samples or eval_metric.")


def _check_best(job: Job, metric: str) -> None:
    task = job.task("train")
    if not metric.startswith("eval_"):
        usual = f"eval_{task.headline_metric}"
        raise JobError(f"train.best takes a metric of evaluation, such as {usual}, and not {metric!r}.")
    # The user's own code names its metrics only when it runs.
    if (
        job.code.task
        or job.train.eval_metric
        or metric.removeprefix("eval_").startswith(task.metric_prefixes)
    ):
        return
    pooled = [f"eval_{name}" for name in task.evaluation_metrics()]
    evaluated = [name for name, data in job.data.sets().items() if data.eval_path or data.eval_fraction]
    known = [*pooled, *(f"{each}_{name}" for each in pooled for name in evaluated if name)]
    if metric not in known:
        raise JobError(f"train.best: this job has no metric {metric!r}. It has {', '.join(known)}.")


def _check_training_data(job: Job, data: Data) -> None:
    if data.eval_fraction and data.eval_path:
        raise JobError("Set data.eval_fraction, or data.eval_path and data.eval_split, but not both kinds.")
    if data.streaming and not job.train.steps:
        raise JobError("A stream's length is unknown, so data.streaming needs train.steps.")
    if data.streaming and data.eval_fraction:
        raise JobError("Holding out a fraction would read the whole stream. Set data.eval_path instead.")
