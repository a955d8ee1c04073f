"""Whether two models give the same ids to the same tokens, so that one can read the other's input."""

from collections.abc import Mapping

from stagerun.common.errors import JobError
from stagerun.preflight.hub import file_from_hub
from stagerun.spec.job import Job
from stagerun.spec.model_format import read_json
from stagerun.storage.places import Place, is_absolute, place


def require_same_tokens(
    key: str, name: str, own: Mapping[str, int], other: str, theirs: Mapping[str, int]
) -> None:
    """`other` is the model that the key names."""
    if own == theirs:
        return
    token, number = min(own.items() ^ theirs.items(), key=lambda it: (it[1], it[0]))
    raise JobError(
        f"{key}: {other} has other tokens than {name}: only {name if own.get(token) == number else other} "
        f"has {token!r} as token {number}. Choose a model with the same tokenizer. Or train on a teacher's "
        "text: generate it with pipeline_infer, and fine-tune on that."
    )


def check_same_tokens(job: Job, other: Job, key: str) -> None:
    """Before the queue, if both files are at hand. The workers compare the loaded tokenizers."""
    if job.model.new_tokens or job.model.new_special_tokens:
        return
    own, theirs = _vocabulary(job), _vocabulary(other)
    # tokenizer_config.json may add tokens to either, so only an id with two meanings is certain to differ.
    if own and theirs and len({*own.items(), *theirs.items()}) > len({*own.values(), *theirs.values()}):
        require_same_tokens(key, job.model.name, own, other.model.name, theirs)


def model_file(job: Job, file: str) -> Place | None:
    """None if it is absent, or if the hub gives no quick answer."""
    name = job.model.name
    found = place(name) / file if is_absolute(name) else file_from_hub(name, job.model.revision, file)
    return found if found and found.is_file() else None


def _vocabulary(job: Job) -> dict[str, int] | None:
    if not (file := model_file(job, "tokenizer.json")):
        return None
    try:
        stored = read_json(file)
        listed = stored["model"]["vocab"]
        # A unigram model lists its tokens, each with a score.
        found = listed if isinstance(listed, dict) else {it[0]: number for number, it in enumerate(listed)}
        return found | {it["content"]: it["id"] for it in stored.get("added_tokens") or ()}
    except (LookupError, TypeError):
        return None
