"""Quick questions to the hub, which never hold up a submission."""

import contextlib
import logging
import threading
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from stagerun.common.errors import JobError
from stagerun.storage.hub import RepoType, refusal

T = TypeVar("T")

_WAIT_SECONDS = 0.9
_DENIED = (401, 403, 404)


def hub_config(name: str, revision: str | None = None) -> Path | None:
    from huggingface_hub import hf_hub_download, try_to_load_from_cache
    from huggingface_hub.errors import RemoteEntryNotFoundError

    def fetch() -> str:
        cached = try_to_load_from_cache(name, "config.json", revision=revision)
        try:
            return (
                cached if isinstance(cached, str) else hf_hub_download(name, "config.json", revision=revision)
            )
        except RemoteEntryNotFoundError:
            return hf_hub_download(name, "adapter_config.json", revision=revision)

    denial = f"The model {name!r} is neither a folder here nor on the hub."
    if revision:
        denial = f"The hub has no model {name!r} with model.revision={revision}."
    file = ask_the_hub(fetch, denial, name)
    return Path(file) if file else None


def file_from_hub(name: str, revision: str | None, file: str) -> Path | None:
    """None on any failure, which the check of the model then reports."""
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    def fetch() -> object:
        # The cache also knows which files are absent.
        cached = try_to_load_from_cache(name, file, revision=revision)
        return hf_hub_download(name, file, revision=revision) if cached is None else cached

    with contextlib.suppress(JobError):
        return Path(found) if isinstance(found := ask_the_hub(fetch, ""), str) else None
    return None


def ask_the_hub(question: Callable[[], T], denial: str, name: str = "", type: RepoType = "model") -> T | None:
    """None if the hub gives no quick answer: the nodes may reach it although this machine does not."""
    from huggingface_hub.errors import GatedRepoError, HFValidationError, RevisionNotFoundError

    # TorchX shows every library's INFO lines, and the hub's client logs each request.
    for client in ("httpx", "httpx2"):
        logging.getLogger(client).setLevel(logging.WARNING)
    answers: list[T | Exception] = []

    def ask() -> None:
        try:
            answers.append(question())
        except Exception as error:
            answers.append(error)

    asking = threading.Thread(target=ask, daemon=True)
    asking.start()
    asking.join(_WAIT_SECONDS)
    answer = answers[0] if answers else None
    if not isinstance(answer, Exception):
        return answer
    if isinstance(answer, GatedRepoError | RevisionNotFoundError):
        raise JobError(refusal(answer, name, type))
    response = getattr(answer, "response", None) or getattr(answer.__cause__, "response", None)
    if isinstance(answer, HFValidationError) or getattr(response, "status_code", 0) in _DENIED:
        raise JobError(f"{denial} Check its spelling. If it is private or gated, run `hf auth login`.")
    return None
