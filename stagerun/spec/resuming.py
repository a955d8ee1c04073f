"""A resumed run keeps its own value for each key that the command does not set.

So a later release can change a default without changing the runs that are under way.
"""

from collections.abc import Collection, Mapping
from typing import Any

from stagerun.spec.job import KEYS, Job, flatten, unflatten
from stagerun.spec.keys.data import EVAL_KEYS, SHAPE_KEYS
from stagerun.user_code.payload import PREFIX

GIVEN_IN_PYTHON = "(given in Python)"
"""The value of a key code.* whose object was passed to the entry point."""
# Never kept, because they describe the machines, and the next start may have other ones.
_OF_ONE_START = (
    "time.",
    "profile.",
    "device",
    "data.cache",
    "model.compile",
    "model.remote_code",
    "checkpoint.background",
    "infer.rows_in_flight",
    "infer.cache_gb",
    "infer.speculate",
    *(key for key in KEYS if key.endswith(".pp")),
    *(key for key in KEYS if key.startswith("parallel.") and key != "parallel.compress"),
)
# Never kept, because each command gives them itself. A trial's data.limit must not apply to the real job.
_OF_EVERY_COMMAND = (
    "version",
    "out",
    "model.name",
    "code.model",
    "data.path",
    "data.mix",
    "data.limit",
    "code.data",
)
# A command that sets one key of a group keeps none of that group.
_ALTERNATIVES = (
    {"train.steps", "train.epochs"},
    {"train.warmup_steps", "train.warmup_ratio"},
    {f"data.{name}" for name in EVAL_KEYS},
    {f"data.{name}" for name in SHAPE_KEYS},
)
# The keys on the right are kept only while the key on the left has not changed.
_BELONG_TO = {
    "model.name": ("model.revision",),
    "data.path": ("data.revision", "data.config", "data.split"),
    "train.best": ("train.patience",),
    "train.eval_metric": ("train.eval_metric_rows", "infer.regex"),
    "rl.rewards": ("rl.weights", "rl.regex"),
    "infer.rewards": ("infer.weights", "infer.regex"),
    "infer.keep": ("infer.min_reward",),
}


def with_kept_keys(job: Job, given: Collection[str], earlier: Mapping[str, Any]) -> Job:
    """`given` are the keys that the command sets, and `earlier` those of the run's last job."""
    keys, decided = flatten(job), set(given)
    decided = decided.union(*(group for group in _ALTERNATIVES if group & decided))
    for owner, owned in _BELONG_TO.items():
        if owner in given and keys[owner] != earlier.get(owner):
            decided.update(owned)
    kept = {key: it for key, it in earlier.items() if key in keys.keys() - decided and _can_be_kept(key, it)}
    return unflatten(keys | kept)


def keys_with_values(given: Collection[str], earlier: Collection[str] = ()) -> set[str]:
    """The keys that the command or its run has set, without those that the command empties with KEY=."""
    return {key for key in (*given, *earlier) if f"{key}=" not in given}


def describe_kept(asked: Job, resumed: Job) -> str:
    usual = flatten(asked)
    kept = [f"{key}={it!s:.60}" for key, it in flatten(resumed).items() if it != usual[key]]
    return f"The run keeps its own {', '.join(kept)}. To give a key its default, write KEY= with no value."


def _can_be_kept(key: str, value: Any) -> bool:
    # An object that was sent from Python cannot be found again by name.
    is_object = isinstance(value, str) and (value == GIVEN_IN_PYTHON or PREFIX in value)
    return not (is_object or key.startswith(_OF_ONE_START) or key in _OF_EVERY_COMMAND)
