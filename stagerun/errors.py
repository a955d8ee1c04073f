"""The error that users see without a traceback."""

import difflib
from collections.abc import Iterable

OUT_OF_MEMORY_ADVICE = (
    "Lower data.micro_tokens, and raise train.microbatches to keep a step's size; or set "
    "parallel.recompute=true; or use more stages (-j, parallel.pp). If it happened at a save, set "
    "checkpoint.background=false. Run the job again with any of these, and it resumes."
)


class JobError(Exception):
    """A fault in the job or its inputs. The message names the cause and the fix."""


def suggestion(word: str, choices: Iterable[str]) -> str:
    """A sentence that names the nearest choice, or nothing if none is near."""
    nearest = difflib.get_close_matches(word, list(choices), n=1)
    return f" Did you mean {nearest[0]!r}?" if nearest else ""
