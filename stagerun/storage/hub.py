"""Repositories on the Hugging Face hub or in a bucket, each held as it is for all of a run."""

import contextlib
import functools
import os
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from stagerun.common.errors import JobError
from stagerun.storage import downloads
from stagerun.storage.bucket.client import Stat
from stagerun.storage.bucket.path import BucketPath
from stagerun.storage.digests import short_hash
from stagerun.storage.places import place

RepoType = Literal["model", "dataset"]
_WORDS = {"model": "model", "dataset": "data set"}
_SITES = {"model": "https://huggingface.co", "dataset": "https://huggingface.co/datasets"}
_WEIGHTS = (".safetensors", ".bin", ".pt", ".pth", ".gguf", ".onnx", ".h5", ".msgpack")
_LARGEST_SIDE_FILE = 2**27
# sentence-transformers has one for each module, such as 1_Pooling.
_MODEL_SUBFOLDER = re.compile(r"additional_chat_templates|\d+_[A-Za-z]+")


@dataclass(frozen=True)
class Repo:
    """A model's or a data set's files: in a folder, on the hub at one commit, or in a bucket."""

    name: str
    commit: str | None = None
    """A folder has none."""
    listing: frozenset[str] | None = None
    """The commit's files, if the hub has told them."""
    why_offline: str | None = None
    """Why only the cache can be used. Otherwise each missing file would wait for its own timeouts."""
    type: RepoType = "model"
    objects: tuple[tuple[str, Stat], ...] = ()
    """In a bucket: the files as they were when it was opened."""

    @property
    def fingerprint(self) -> str | None:
        """For a model in a bucket, what a commit is for one on the hub. It costs no download."""
        own = [(name, it) for name, it in self.objects if "/" not in name]
        weights = [(name, it.st_size, it.etag) for name, it in own if name.endswith(".safetensors")]
        return short_hash(weights) if self.objects else None

    def location(self) -> str:
        """For `from_pretrained`. Of a model in a bucket, this downloads all but the weights."""
        if not self.objects:
            return self.name
        for name, stat in self.objects:
            if stat.st_size <= _LARGEST_SIDE_FILE and not name.endswith(_WEIGHTS):
                self.get(name)
        return str(self._copies)

    @functools.cached_property
    def _copies(self) -> Path:
        return downloads.entry_for(self._in_bucket, [(name, stat.etag) for name, stat in self.objects])

    @property
    def _in_bucket(self) -> BucketPath:
        folder = place(self.name)
        assert isinstance(folder, BucketPath)
        return folder

    @property
    def options(self) -> dict[str, Any]:
        """For `from_pretrained`."""
        if not self.commit:
            return {}
        return {"revision": self.commit, "local_files_only": bool(self.why_offline)}

    def find(self, file: str) -> Path | None:
        """Downloads the file if need be. Once it is in the cache, this makes no request."""
        if self.objects:
            stat = dict(self.objects).get(file)
            return downloads.fetched(self._in_bucket / file, stat, self._copies / file) if stat else None
        if not self.commit:
            path = Path(self.name, file)
            return path if path.is_file() else None
        if self.listing is not None and file not in self.listing:
            return None
        from huggingface_hub import hf_hub_download
        from huggingface_hub.errors import EntryNotFoundError

        try:
            return Path(hf_hub_download(self.name, file, repo_type=self.type, **self.options))
        except Exception as error:
            # Mirrors answer for a missing file with a bare 403 or 404.
            absent = self.why_offline or _status(error) in (403, 404)
            if isinstance(error, EntryNotFoundError) and self.listing is None and absent:
                return None
            why = refusal(error, self.name, self.type)
            if why:
                raise JobError(why) from None
            raise JobError(
                f"Cannot download {file} of {self.name} from the hub: {_cause(error)}. "
                "Run the same command to try again."
            ) from None

    def has(self, file: str) -> bool:
        """Where the files are listed, this downloads nothing."""
        return file in self.listing if self.listing is not None else bool(self.find(file))

    def at_hand(self, file: str) -> Path | None:
        """The file, if it needs no download."""
        if self.commit:
            from huggingface_hub import try_to_load_from_cache

            cached = try_to_load_from_cache(self.name, file, revision=self.commit, repo_type=self.type)
            return Path(cached) if isinstance(cached, str) else None
        path = self._copies / file if self.objects else Path(self.name, file)
        return path if path.is_file() else None

    def get(self, file: str) -> Path:
        path = self.find(file)
        if path is None:
            raise self.lacks(file, "Check that it is whole.")
        return path

    def lacks(self, what: str, advice: str) -> JobError:
        if self.why_offline:
            return JobError(f"The hub's cache here has no {what} of {self.name}. {self.why_offline}")
        return JobError(f"{self.name} has no {what}. {advice}")


class Commits:
    """Decides which commit each name stands for: the one that the run began on, or else today's."""

    def __init__(
        self,
        recorded: Mapping[str, str] | None = None,
        agree: Callable[[Callable[[], Repo]], Repo] = lambda find: find(),
        prefer_cached: bool = False,
    ) -> None:
        """`agree` gives all ranks one rank's answer, so they must open the same names in the same order.

        `prefer_cached` is for a run that recorded no commits. It last used those that are in the cache.
        """
        self._recorded = recorded or {}
        self._agree = agree
        self._prefer_cached = prefer_cached
        self._opened: dict[str, Repo] = {}

    @property
    def used(self) -> dict[str, str]:
        """What a run records."""
        return {key: pin for key, repo in self._opened.items() if (pin := repo.commit or repo.fingerprint)}

    def open(self, name: str, revision: str | None = None, type: RepoType = "model") -> Repo:
        key = commit_key(name, revision, type)

        def find() -> Repo:
            if os.path.isdir(name):
                return Repo(name, type=type)
            commit = self._recorded.get(key)
            if isinstance(folder := place(name), BucketPath):
                return in_a_bucket(folder, commit)
            if not commit and self._prefer_cached:
                commit = _cached_commit(name, revision, type)
            return _resolve(name, commit or revision, type)

        if key not in self._opened:
            self._opened[key] = self._agree(find)
        return self._opened[key]


def in_a_bucket(folder: BucketPath, recorded: str | None = None) -> Repo:
    """`recorded` is the fingerprint that the model must still have."""
    files, folders = folder.bucket.children(folder.key)
    for inner in filter(_MODEL_SUBFOLDER.fullmatch, folders):
        files |= {f"{inner}/{name}": stat for name, stat in (folder / inner).files().items()}
    if not files:
        raise JobError(f"There is no model folder {folder}. Give --model a folder or a hub name.")
    repo = Repo(str(folder), listing=frozenset(files), objects=tuple(sorted(files.items())))
    if recorded and recorded != repo.fingerprint:
        raise JobError(
            f"The weights in {folder} have changed since this run began. Put the originals back, "
            "or choose another --out."
        )
    return repo


def commit_key(name: str, revision: str | None, type: RepoType = "model") -> str:
    return f"{type}s/{name}@{revision or 'main'}"


def refusal(error: BaseException, name: str, type: RepoType = "model") -> str | None:
    """In words, if the hub has refused this repository."""
    from huggingface_hub import errors

    for cause in _chain(error):
        if isinstance(cause, errors.GatedRepoError):
            return (
                f"{name} is gated. Ask for access at {_SITES[type]}/{name} and then log in, with "
                "`hf auth login` or HF_TOKEN."
            )
        if isinstance(cause, errors.RevisionNotFoundError):
            return (
                f"{name} has no such branch, tag or commit: {_cause(cause)}. "
                f"Check {'model' if type == 'model' else 'data'}.revision."
            )
        if isinstance(cause, errors.RepositoryNotFoundError | errors.HFValidationError):
            return (
                f"The {_WORDS[type]} {name!r} is neither a folder here nor on the hub. Check its spelling. "
                "If it is private, run `hf auth login`."
            )
    return None


def _resolve(name: str, revision: str | None, type: RepoType) -> Repo:
    from huggingface_hub import HfApi, constants, get_hf_file_metadata, hf_hub_url

    api = HfApi()
    try:
        info = api.repo_info(name, repo_type=type, revision=revision, timeout=constants.HF_HUB_ETAG_TIMEOUT)
    except Exception as error:
        refused = refusal(error, name, type)
        if not refused and _status(error):
            # Some mirrors serve only files, and the hub limits the rate of files and of its API apart.
            url = hf_hub_url(
                name, "config.json" if type == "model" else "README.md", repo_type=type, revision=revision
            )
            with contextlib.suppress(Exception):
                if commit := get_hf_file_metadata(url).commit_hash:
                    return Repo(name, commit, type=type)
            if revision and _status(error) in (403, 404):
                refused = f"The hub has no {_WORDS[type]} {name!r} with the revision {revision}. Check both."
        why = refused or (
            f"The hub is out of reach: {_cause(error)}. Check the network and HF_HUB_OFFLINE, or run "
            f"`hf download {name}` where the hub is in reach and HF_HOME is the same."
        )
        if type == "dataset":
            raise JobError(
                refused or f"The data set {name} needs the hub, which is out of reach: {_cause(error)}."
            ) from None
        commit = _cached_commit(name, revision, type)
        if not commit:
            raise JobError(refused or f"{name} is not in the hub's cache here. {why}") from None
        return Repo(name, commit, why_offline=why, type=type)
    # This notes the branch's commit in the cache, where a later job with no network looks for it.
    with contextlib.suppress(Exception):
        api.resolve_revision(name, repo_type=type, revision=revision)
    # `datasets` lists a data set's files itself.
    files = [file.rfilename for file in getattr(info, "siblings", None) or () if type == "model"]
    return Repo(name, info.sha, frozenset(files) or None, type=type)


def _cached_commit(name: str, revision: str | None, type: RepoType) -> str | None:
    from huggingface_hub import HfApi

    with contextlib.suppress(Exception):
        return (
            HfApi().resolve_revision(name, repo_type=type, revision=revision, local_files_only=True).resolved
        )
    return None


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def _status(error: BaseException) -> int | None:
    """Of the HTTP response behind an error, if there was one."""
    for cause in _chain(error):
        if status := getattr(getattr(cause, "response", None), "status_code", None):
            return status
    return None


def _cause(error: BaseException) -> str:
    *_, first = _chain(error)
    return str(first).strip().partition("\n")[0].rstrip(".") or first.__class__.__name__
