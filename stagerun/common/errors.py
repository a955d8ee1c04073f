"""The errors that users see without a traceback, and helpers for their messages."""

import difflib
import logging
from collections.abc import Iterable

from stagerun.common.masking import masked

NO_GPU_ADVICE = "Check that torch is a CUDA build, that the driver is new enough, and CUDA_VISIBLE_DEVICES."
NO_GPU_FOR_A_PROGRAM = (
    f"This job asked for GPUs, but torch finds no GPU on this node. {NO_GPU_ADVICE} "
    "To run without, ask for none, or add --env STAGERUN_NEEDS_GPU=0."
)
OUT_OF_MEMORY_ADVICE = (
    "Lower data.micro_tokens or parallel.memory_gb, or use more stages (-j, parallel.pp). For rows that are "
    "longer than a pack, set data.overlong. In generation, lower infer.rows_in_flight or infer.cache_gb. In "
    "training, raise train.microbatches to keep a step's size, or set parallel.recompute=true; if it "
    "happened at a save, set checkpoint.background=false. With any of these, the same command resumes."
)
_LISTED_CHARACTERS, _NAME_CHARACTERS = 600, 80


class JobError(Exception):
    """A fault in the job or its inputs. The message names the cause and the fix."""

    def __init__(self, *args: object) -> None:
        super().__init__(*(masked(it) if isinstance(it, str) else it for it in args))


class AgreedError(JobError):
    """An error that all ranks raise at the same point, so that they can still save together."""


def warn(text: str) -> None:
    """For the launch side. Workers speak through their console."""
    logging.getLogger("stagerun").warning("Warning: %s", text)


def listed(names: Iterable[str]) -> str:
    """As a list, cut short where it would drown the message."""
    names = list(names)
    shown: list[str] = []
    for name in names:
        if len(str(shown)) > _LISTED_CHARACTERS:
            return f"{shown} and {len(names) - len(shown):,} more"
        shown.append(name if len(name) <= _NAME_CHARACTERS else name[:_NAME_CHARACTERS] + "...")
    return str(shown)


def suggestion(word: str, choices: Iterable[str]) -> str:
    """A sentence that names the nearest choice, or nothing if none is near."""
    nearest = difflib.get_close_matches(word, list(choices), n=1)
    return f" Did you mean {nearest[0]!r}?" if nearest else ""


def require_version(found: int, newest: int, what: object) -> None:
    """Refuses what a later release has stored. `what` names it for the user."""
    if found > newest:
        raise JobError(f"{what} has format version {found}. Upgrade stagerun.")
