"""Finds the files that a data set's name stands for, and tells their formats."""

import glob
import json
import os
import re
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from stagerun.common.errors import JobError, listed, suggestion
from stagerun.data.read.formats.compression import COMPRESSIONS
from stagerun.spec.aliases import check_card
from stagerun.spec.job import Data
from stagerun.storage.data_files import local_view
from stagerun.storage.hub import Commits, refusal

FORMATS = {"jsonl": "json", "ndjson": "json", "json": "json", "csv": "csv", "tsv": "csv", "tab": "csv"}
FORMATS |= {"txt": "text", "text": "text", "parquet": "parquet", "arrow": "arrow"}
_DESCRIPTIONS = ("README.md", "dataset_dict.json", "state.json")
_DEFAULT_SPLITS = {False: ("train",), True: ("validation", "test")}


def suffixes(file: str) -> list[str]:
    return [part.strip().lower() for part in os.path.basename(file).split(".")[1:]]


def format_of(file: str) -> str | None:
    names = [suffix for suffix in suffixes(file) if suffix not in COMPRESSIONS]
    return FORMATS.get(names[-1]) if names else None


def compression_of(file: str) -> str | None:
    return next((suffix for suffix in suffixes(file)[-1:] if suffix in COMPRESSIONS), None)


def readable_format(file: str, data: Data) -> str:
    found = format_of(file) if data.format == "auto" else data.format
    if found is None:
        raise JobError(
            f"The name of {file} does not tell a format that can be read. Save it as one of "
            f"{', '.join(FORMATS)}, or set data.format."
        )
    return found


def is_hub_name(path: str) -> bool:
    named_so = re.fullmatch(r"[\w-][\w.-]*(/[\w.-]+)?", path) and not os.path.exists(path)
    return bool(named_so) and not format_of(path)


@dataclass(frozen=True)
class Files:
    paths: list[str]
    passed_over: list[str] = field(default_factory=list)
    """Files of the same folder that look like data, and are not read."""


def at_commits(data: Data, commits: Commits, training: bool) -> Data:
    """The same keys, with a commit as the revision of each hub data set."""
    pinned = _commits_of(data, commits, training)
    if data.mix:
        sets = data.sets()
        pinned["mix"] = {
            name: own | _commits_of(sets[name], commits, training) for name, own in data.mix.items()
        }
    return data.model_copy(update=pinned)


def _commits_of(data: Data, commits: Commits, training: bool) -> dict[str, Any]:
    pinned = {}
    if is_hub_name(data.path):
        pinned["revision"] = commits.open(data.path, data.revision, "dataset").commit
    if training and data.eval_path and is_hub_name(data.eval_path):
        revision = data.revision_of(held_out=True)
        pinned["eval_revision"] = commits.open(data.eval_path, revision, "dataset").commit
    return pinned


def find_files(path: str, data: Data, held_out: bool = False) -> Files:
    if data.revision_of(held_out) and not is_hub_name(path):
        key = "data.eval_revision" if held_out else "data.revision"
        raise JobError(f"{path} is no hub data set, so it has no revisions. Remove {key}.")
    with local_view(path, _DESCRIPTIONS) as (local, real_name):
        try:
            found = _find_locally(local, data, held_out)
        except JobError as error:
            raise JobError(real_name(str(error))) from None
        return replace(found, paths=list(map(real_name, found.paths)))


def _find_locally(path: str, data: Data, held_out: bool) -> Files:
    split = _Split(path, data.eval_split if held_out else data.split, held_out)
    if os.path.isdir(path):
        return _in_folder(Path(path), data, split)
    if is_hub_name(path):
        return Files(_through_datasets(path, data, split))
    if split.name or (data.config and not held_out):
        raise JobError(
            f"{path} is no folder or hub data set, so it has no splits or configs. Remove that key."
        )
    if os.path.isfile(path):
        return Files([path])
    if os.path.exists(path):
        raise JobError(f"{path} is not a regular file, and every rank must read it. Save the data in a file.")
    if matches := sorted(filter(os.path.isfile, glob.glob(path, recursive=True))):
        return Files(matches)
    folder, name = os.path.split(path)
    hint = suggestion(name, os.listdir(folder or ".")) if os.path.isdir(folder or ".") else ""
    raise JobError(f"No data file matches {path}.{hint or ' Check the path.'}")


@dataclass(frozen=True)
class _Split:
    path: str
    name: str | None
    held_out: bool

    def among(self, names: Collection[str]) -> str:
        usual = [*_DEFAULT_SPLITS[self.held_out], *(names if len(names) == 1 else ())]
        for name in [self.name] if self.name else usual:
            if name in names:
                return name
        key = "data.eval_split" if self.held_out else "data.split"
        raise JobError(
            f"{self.path} has the splits {listed(sorted(map(str, names)))}. Set {key} to one of them."
        )


def _in_folder(folder: Path, data: Data, split: _Split) -> Files:
    if (folder / "dataset_dict.json").is_file():
        folder /= split.among(json.loads((folder / "dataset_dict.json").read_bytes())["splits"])
    if (folder / "state.json").is_file() and (folder / "dataset_info.json").is_file():
        entries = json.loads((folder / "state.json").read_bytes())["_data_files"]
        return Files([str(folder / entry["filename"]) for entry in entries])
    card = folder / "README.md"
    if data.config or (card.is_file() and re.search(rb"^configs:", card.read_bytes(), re.MULTILINE)):
        check_card(card)
        return Files(_through_datasets(str(folder), data, split))
    return _in_plain_folder(folder, data, split)


def _in_plain_folder(folder: Path, data: Data, split: _Split) -> Files:
    """`datasets` knows which names mark a split. Its loader would pass over all formats but the commonest."""
    from datasets.data_files import DataFilesList, get_data_patterns

    def matching(patterns: list[str]) -> list[str]:
        found = DataFilesList.from_patterns(patterns, glob.escape(str(folder)))
        return sorted({file for file in found if format_of(file) or data.format != "auto"})

    try:
        patterns = get_data_patterns(glob.escape(str(folder)))
        chosen, everything = matching(patterns[split.among(patterns)]), matching(["**"])
    except FileNotFoundError:
        chosen = everything = []
    # Beside tables, a text file is a note or a licence.
    chosen = [file for file in chosen if format_of(file) != "text"] or chosen
    # An archive that was unpacked beside itself holds the same rows. Stored runs read both for a .gz.
    plain = set(chosen)
    chosen = [
        file
        for file in chosen
        if compression_of(file) in (None, "gz") or os.path.splitext(file)[0] not in plain
    ]
    if not chosen:
        raise JobError(
            f"{folder} has no data file. Their names end in {', '.join(FORMATS)}, and perhaps .gz or .zst."
        )
    return Files(chosen, [os.path.relpath(file, folder) for file in sorted(set(everything) - set(chosen))])


def _through_datasets(path: str, data: Data, split: _Split) -> list[str]:
    """`datasets` finds and fetches the files. Its own readers would turn the cell 007 into 7."""
    import datasets

    datasets.disable_progress_bars()
    try:
        builder = datasets.load_dataset_builder(path, data.config, revision=data.revision_of(split.held_out))
        by_split = builder.config.data_files
        if not by_split:
            raise FileNotFoundError("the hub is out of reach, or lists no data files")
        files = list(by_split[split.among(by_split)])
        # Before the download, which may take hours.
        for file in files:
            readable_format(file, data)
        return files if data.streaming and not split.held_out else datasets.DownloadManager().download(files)
    except JobError:
        raise
    except Exception as error:
        if why := refusal(error, path, "dataset"):
            raise JobError(why) from None
        cause = " ".join(str(error).partition("Example of usage")[0].split()).rstrip(".")
        raise JobError(f"Cannot open the data set {path}: {cause}. Check its name and data.config.") from None
