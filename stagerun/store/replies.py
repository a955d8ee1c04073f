"""replies/step-N.json: what the model answered at an evaluation."""

from pydantic import BaseModel, Field, ValidationError

from stagerun.storage.lookup import write_text
from stagerun.store.folder import RunFolder

VERSION = 1


class Reply(BaseModel):
    file: str
    line: int
    prompt: str
    reference: str
    """The held-out row's own reply."""
    generated: str = ""
    finish: str = ""
    scores: dict[str, float] = {}


class _Replies(BaseModel):
    version: int = Field(default=VERSION, le=VERSION)
    replies: list[Reply]


def write_replies(folder: RunFolder, step: int, replies: list[Reply]) -> None:
    text = _Replies(replies=replies).model_dump_json(indent=1)
    folder.storage.later(lambda: write_text(folder.replies / f"step-{step}.json", text + "\n"), len(text))


def read_replies(folder: RunFolder, step: int) -> list[Reply]:
    try:
        return _Replies.model_validate_json((folder.replies / f"step-{step}.json").read_bytes()).replies
    except (FileNotFoundError, ValidationError):
        return []
