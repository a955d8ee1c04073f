"""The built-in tasks by name. A task's keys join the job's from here."""

from collections.abc import Callable, Iterable
from typing import Annotated, Any, Literal

from stagerun.spec.key_rules import FIXED_IN_INFERENCE, FIXED_IN_TRAINING, Kind, Section
from stagerun.tasks import causal_lm, classify, embed, generate, score
from stagerun.tasks.base import BuiltinTask, Head, OwnRows
from stagerun.tasks.distill.task import Distill
from stagerun.tasks.distill.teacher import Teach
from stagerun.tasks.kto.task import Kto
from stagerun.tasks.preference import dpo, orpo, reward
from stagerun.tasks.rl import grpo

TASKS: dict[Kind, dict[str, type[BuiltinTask]]] = {
    "train": {
        "causal_lm": causal_lm.CausalLM,
        "classify": classify.TrainClassifier,
        "dpo": dpo.Dpo,
        "kto": Kto,
        "orpo": orpo.Orpo,
        "reward": reward.Reward,
        "grpo": grpo.Grpo,
        "distill": Distill,
    },
    "infer": {
        "score": score.Score,
        "embed": embed.Embed,
        "classify": classify.Classify,
        "generate": generate.Generate,
        "distill": Teach,
    },
}
OWN_SECTIONS = {"rl": "reinforcement learning", "distill": "distillation"}
"""The sections that have only keys of tasks, with what they are for."""
OWN_ROWS = list(dict.fromkeys(task.own_rows for task in TASKS["train"].values() if task.own_rows))


def names_of_tasks(kind: Kind, suits: Callable[[type[BuiltinTask]], bool]) -> str:
    return either(name for name, task in TASKS[kind].items() if suits(task))


def either(names: Iterable[str]) -> str:
    """For a message, as "a, b or c"."""
    *others, last = names
    return f"{', '.join(others)} or {last}" if others else last


def tasks_that_read(rows: OwnRows) -> str:
    return names_of_tasks("train", lambda task: task.own_rows == rows)


_TrainTask: Any = Literal[tuple(TASKS["train"])]
_InferTask: Any = Literal[tuple(TASKS["infer"])]


class TrainTaskKey(Section):
    task: Annotated[_TrainTask, FIXED_IN_TRAINING] = "causal_lm"
    """The training method. causal_lm is supervised fine-tuning (SFT), by next-token prediction."""


class InferTaskKey(Section):
    task: Annotated[_InferTask, FIXED_IN_INFERENCE] = "score"
    """What to compute for each row. score sums the log-probabilities of its text or completion."""


def task_keys(section: str) -> list[type[Section]]:
    """As base classes for that section. pydantic lists the keys of the last base first."""
    tasks = [task for named in TASKS.values() for task in named.values()]
    found = list(dict.fromkeys(task.keys[section] for task in tasks if section in task.keys))
    # Where one task's keys extend another's, the longer set stands for both.
    return [keys for keys in reversed(found) if not any(keys in other.__mro__[1:] for other in found)]


def key_for(kind: Kind, head: Head) -> str:
    """For a message: the key that chooses the first task with this head."""
    return next(f"{kind}.task={name}" for name, task in TASKS[kind].items() if task.head == head)


def tasks_with_key(kind: Kind, key: str) -> list[str]:
    """Empty for a key that belongs to no task in particular."""
    section, _, name = key.partition(".")
    return [
        task_name
        for task_name, task in TASKS[kind].items()
        if section in task.keys and name in task.keys[section].model_fields
    ]
