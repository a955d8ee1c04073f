"""Keys that a job would not use. They are refused on the command line, while a job file may serve others."""

from collections.abc import Collection, Iterable, Iterator

from stagerun.common.errors import JobError
from stagerun.spec.job import Job, Kind
from stagerun.tasks.registry import OWN_SECTIONS, TASKS, either, tasks_with_key

_FOR_TRAINING = (
    "train.",
    "checkpoint.",
    "model.lora.",
    "model.freeze",
    "model.unfreeze",
    "model.export_dtype",
    "data.mix",
    "data.eval_",
    "data.shuffle",
    "data.streaming",
    "data.label",
    "data.chosen",
    "data.rejected",
    "packing.state",
    "parallel.schedule",
    "parallel.recompute",
    "capture.phases",
    "capture.steps",
    "capture.every",
    "report.tensorboard",
    "report.tracker",
)
_ALSO_FOR_INFERENCE = ("train.seed", "train.deterministic")
# Training gives one reply to a held-out row, and keeps only its text.
_NOT_FOR_REPLIES_IN_TRAINING = (
    "infer.samples",
    "infer.token_logprobs",
    "infer.top_logprobs",
    "infer.keep",
    "infer.min_reward",
)
_OF_EPISODES = (
    "rl.max_turns",
    "rl.tool_seconds",
    "rl.tool_tokens",
    "rl.response_template",
    "infer.turn_tokens",
)
# Keys that do the same in the two kinds of job.
_IN_INFERENCE = {
    f"rl.{it}": f"infer.{it}" for it in ("rewards", "weights", "answer", "regex", "reward_seconds")
}
_IN_TRAINING = {ours: theirs for theirs, ours in _IN_INFERENCE.items()}
_IN_TRAINING["infer.rewards"] += ", or train.eval_metric"
_IN_INFERENCE["train.eval_metric"] = "infer.rewards"


def refuse_unused(job: Job, kind: Kind, typed: Iterable[str]) -> None:
    for key in typed:
        if why := job.task(kind).unused().get(key) or _of_other_kind(job, kind, key) or _why(job, kind, key):
            raise JobError(f"{key} is set, but this job would not use it. {why}")


def warnings_of_unused(job: Job, kind: Kind, changed: Collection[str]) -> Iterator[str]:
    """For a job file. What it holds for the other kind of job gets none."""
    for key in changed:
        if why := job.task(kind).unused().get(key) or (
            not _of_other_kind(job, kind, key) and _why(job, kind, key)
        ):
            yield f"this job does not use {key}. {why}"


def _of_other_kind(job: Job, kind: Kind, key: str) -> str | None:
    if kind == "infer" and key in _IN_INFERENCE:
        return f"It is for training. In inference, set {_IN_INFERENCE[key]}."
    if kind == "train" and key in _IN_TRAINING:
        is_for_metric = job.train.eval_metric and key in ("infer.answer", "infer.regex")
        return None if is_for_metric else f"It is for pipeline_infer. In training, set {_IN_TRAINING[key]}."
    other: Kind = "infer" if kind == "train" else "train"
    if key.partition(".")[0] in OWN_SECTIONS and tasks_with_key(other, key) and not tasks_with_key(kind, key):
        return f"It is for {'training' if other == 'train' else 'pipeline_infer'}. Remove it."
    if kind == "infer":
        is_unused = key.startswith(_FOR_TRAINING) and key not in _ALSO_FOR_INFERENCE
        return "It is for training. Remove it." if is_unused else None
    if not key.startswith("infer.") or key in job.task(kind).borrowed_keys:
        return None
    is_for_sampling = any(TASKS["infer"][name].head == "sampler" for name in tasks_with_key("infer", key))
    if not is_for_sampling or key in _NOT_FOR_REPLIES_IN_TRAINING:
        return "It is for pipeline_infer, and for `stagerun data` or `plan` with --infer. Remove it."
    if job.samples_completions(kind):
        return None
    tasks = ", ".join(name for name, task in TASKS["train"].items() if task.on_policy)
    return f"Training generates only for {tasks}, train.eval_samples and train.eval_metric. Remove it."


def _why(job: Job, kind: Kind, key: str) -> str | None:
    owners, task = tasks_with_key(kind, key), job.task_name(kind)
    if key in job.task(kind).borrowed_keys:
        return None
    if owners and task not in owners:
        return f"It has no meaning for {task}. It is for {kind}.task={either(owners)}."
    train, infer = job.train, job.infer
    is_greedy = job.samples_completions(kind) and not job.task(kind).on_policy and infer.temperature is None
    needs: dict[tuple[str, ...], tuple[object, str]] = {
        ("infer.top_k", "infer.top_p", "infer.min_p", "infer.samples", "infer.seed"): (
            not is_greedy or infer.generation_config,
            "infer.temperature, without which each row has one greedy reply",
        ),
        ("infer.weights", "infer.answer", "infer.reward_seconds"): (job.rewards(kind), "infer.rewards"),
        _OF_EPISODES: (job.task(kind).episodes(), "rl.tools or rl.environment"),
        ("rl.clip_low", "rl.clip_high", "rl.ratio"): (job.rl.updates > 1, "rl.updates above 1"),
        ("infer.min_reward",): (infer.keep != "none", "infer.keep"),
        ("train.betas", "train.epsilon"): (train.optimizer != "sgd", "another train.optimizer than sgd"),
        ("train.min_lr",): (train.lr_schedule != "constant", "a train.lr_schedule that falls"),
        ("train.indexer_warmup_lr",): (train.indexer_warmup_steps, "train.indexer_warmup_steps"),
        ("data.shuffle_rows",): (job.data.streaming, "data.streaming=true"),
        ("data.micro_rows",): (job.code.model, "code.model. Other jobs take data.micro_tokens"),
    }
    return next((f"It needs {what}." for keys, (has, what) in needs.items() if key in keys and not has), None)
