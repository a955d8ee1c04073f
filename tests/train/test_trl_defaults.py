"""The manual's tables of defaults, against ours and against the installed TRL's configs."""

import dataclasses
from pathlib import Path

import pytest

from stagerun.spec.job import KEYS, unflatten
from stagerun.spec.other_tools import OUR_KEYS
from stagerun.tasks.registry import TASKS

DOCS = Path(__file__).parents[2] / "docs/training"
# No error needs to suggest these.
OTHER_NAMES = {"seed": "train.seed"}


def table(page, heading):
    section = (DOCS / page).read_text().partition(f"## {heading}\n")[2].partition("\n## ")[0]
    rows = [line.split("|")[1:-1] for line in section.splitlines() if line.startswith("| `")]
    return [[cell.strip().strip("`") for cell in row] for row in rows]


def rate(task, rank=0):
    return unflatten({"train.task": task, "model.lora.rank": rank}).task("train").learning_rate()


def test_the_manual_has_each_tasks_rates():
    rows = table("optimizers.md", "The learning rate")
    listed = {task: (float(full), float(lora)) for task, full, lora, _ in rows[1:]}
    assert listed == {task: (rate(task), rate(task, 8)) for task in TASKS["train"]}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_the_table_has_every_default_that_differs_from_trls(tmp_path):
    import trl
    from trl.experimental.orpo import ORPOConfig

    kinds = {"causal_lm": trl.SFTConfig, "dpo": trl.DPOConfig, "orpo": ORPOConfig}
    kinds |= {"kto": trl.KTOConfig, "reward": trl.RewardConfig, "grpo": trl.GRPOConfig}
    configs = {task: kind(str(tmp_path), use_cpu=True) for task, kind in kinds.items()}
    by_name = {type(it).__name__: it for it in [*configs.values(), trl.ModelConfig()]}
    listed = set()
    for name, config, theirs, _ in table("from-trl-and-axolotl.md", "Defaults that differ"):
        value = getattr(by_name[config], name)
        value = getattr(value, "value", value)
        assert value == float(theirs) if theirs[0].isdigit() else str(value) == theirs, name
        listed.add(name)

    differing = set()
    for task, config in [*configs.items(), ("causal_lm", by_name["ModelConfig"])]:
        for name in (it.name for it in dataclasses.fields(config)):
            key, theirs = OTHER_NAMES.get(name) or OUR_KEYS.get(name), getattr(config, name)
            if key not in KEYS or (name, task) == ("beta", "grpo") or isinstance(theirs, bool):
                continue
            ours = rate(task) if key == "train.lr" else KEYS[key].default
            if isinstance(theirs, int | float) and isinstance(ours, int | float) and ours != theirs:
                differing.add(name)
    assert len(differing) >= 7 and differing <= listed
