"""replies/step-N.json: the completions that the model generated at an evaluation."""

from pydantic import BaseModel, Field, ValidationError

from stagerun.storage.lookup import write_text
from stagerun.store.folder import RunFolder

VERSION = 1


class EvalCompletion(BaseModel):
    file: str
    line: int
    prompt: str
    reference: str
    """The held-out row's own answer."""
    generated: str = ""
    finish: str = ""
    scores: dict[str, float] = {}


class _File(BaseModel):
    version: int = Field(default=VERSION, le=VERSION)
    replies: list[EvalCompletion]


def write_completions(folder: RunFolder, step: int, completions: list[EvalCompletion]) -> None:
    text = _File(replies=completions).model_dump_json(indent=1)
    folder.storage.later(lambda: write_text(folder.replies / f"step-{step}.json", text + "\n"), len(text))


def read_completions(folder: RunFolder, step: int) -> list[EvalCompletion]:
    try:
        return _File.model_validate_json((folder.replies / f"step-{step}.json").read_bytes()).replies
    except (FileNotFoundError, ValidationError):
        return []
