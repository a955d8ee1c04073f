"""Shared code may ask what a task needs, and never which task it is. import-linter checks the imports."""

import ast
import re

import shell

from stagerun.tasks.registry import TASKS

PACKAGE = shell.ROOT / "stagerun"
NAMES = {name for tasks in TASKS.values() for name in tasks}
# These are also plain words, and the names of a metric and of a classifier's head.
PLAIN_WORDS = {"classify", "embed", "generate", "reward", "score"}
MENTION = re.compile(
    rf"(?<!\w)({'|'.join(NAMES - PLAIN_WORDS)})(?!\w)|task=({'|'.join(NAMES)})\b", re.IGNORECASE
)
# transformers' and peft's own name for a kind of model, and an example in `--help`.
ALLOWED = {("lora.py", "CAUSAL_LM"), ("components.py", "task=generate")}
# A section of the keys has this task's name.
ALLOWED |= {("job.py", "Distill"), ("job.py", "distill"), ("other_tools.py", "distill")}


def _is_a_tasks_name(node):
    return re.search(r"\.task$|\btask_name\(|\.task['\"]", ast.unparse(node))


def mentions(file, text):
    found = [it[0] for it in MENTION.finditer(text) if (file, it[0]) not in ALLOWED]
    for node in ast.walk(ast.parse(text)):
        if isinstance(node, ast.Compare) and any(map(_is_a_tasks_name, [node.left, *node.comparators])):
            found += [it.value for it in ast.walk(node) if isinstance(it, ast.Constant) and it.value in NAMES]
    return found


def test_no_file_outside_tasks_names_a_task():
    files = [it for it in PACKAGE.rglob("*.py") if PACKAGE / "tasks" not in it.parents]
    assert len(files) > 200
    assert not {str(it): found for it in files if (found := mentions(it.name, it.read_text()))}


def test_a_branch_on_a_task_is_caught():
    assert mentions("a.py", "x = job.infer.task != 'score'") == ["score"]
    assert mentions("a.py", "x = job.task_name(kind) in ('embed', 'other')") == ["embed"]
    assert mentions("a.py", "x = 1  # For DPO.") == ["DPO"]
