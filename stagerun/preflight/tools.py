"""Whether a job that has tools can read its model's calls."""

import ast
import contextlib
from pathlib import Path

from stagerun.common.errors import JobError
from stagerun.data.chat.call_formats import family_of, unknown_calls
from stagerun.preflight.tokenizers import model_file
from stagerun.spec.episodes import NOT_TOOLS
from stagerun.spec.job import Job, Kind
from stagerun.spec.model_format import read_json


def check_calls(job: Job, kind: Kind) -> None:
    """It passes what cannot be found out quickly. The workers check again, before any weight loads."""
    spec = job.task(kind).episodes()
    if not (spec and job.samples_completions(kind)):
        return
    if not (spec.tools or _has_tools(str(spec.environment))):
        return
    file = model_file(job, "tokenizer_config.json")
    if not isinstance(config := file and read_json(file), dict):
        return
    file = model_file(job, "chat_template.jinja")
    template = job.data.chat_template or (file and file.read_text()) or config.get("chat_template")
    if template and "tool" not in str(template):
        raise JobError(
            f"The chat template of {job.model.name} has no tools. Set data.chat_template to one that has."
        )
    if template and not (
        job.rl.response_template or config.get("response_template") or family_of(str(template))
    ):
        raise unknown_calls(job.model.name)


def _has_tools(environment: str) -> bool:
    file, _, name = environment.rpartition(":")
    with contextlib.suppress(OSError, SyntaxError, ValueError):
        classes = (it for it in ast.parse(Path(file).read_bytes()).body if isinstance(it, ast.ClassDef))
        methods = (it for own in classes if own.name == name for it in own.body)
        plain = (
            it
            for it in methods
            if isinstance(it, ast.FunctionDef | ast.AsyncFunctionDef) and not it.decorator_list
        )
        return any(it.name not in NOT_TOOLS and not it.name.startswith("_") for it in plain)
    return False
