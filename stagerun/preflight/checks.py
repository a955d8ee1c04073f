"""Checks that need no torch. The component runs them before it submits, and the workers when they start."""

import contextlib
import itertools
import json
import logging
import os
import re
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from stagerun.common.errors import JobError, suggestion
from stagerun.data.read.files import find_files, is_hub_name
from stagerun.data.row_format import RowFormat
from stagerun.models.adapters.peft_config import why_unsupported
from stagerun.models.cut.refused import check_architecture
from stagerun.models.embedding.folder import read_folder
from stagerun.models.quantization.settings import MODELOPT_FILE, quantization_of
from stagerun.spec.job import Data, Job, Kind, changes, flatten, unflatten
from stagerun.spec.keys.data import SHAPE_KEYS
from stagerun.spec.lists import numbers
from stagerun.spec.load import Command
from stagerun.spec.model_format import with_model_format
from stagerun.spec.origin import holds_adapter, is_checkpoint, with_model_behind_checkpoint
from stagerun.spec.reference_model import reference_job
from stagerun.spec.resuming import with_kept_keys
from stagerun.storage.hub import Repo, RepoType, commit_key, refusal
from stagerun.storage.places import Place, in_bucket, place
from stagerun.store.folder import RunFolder, checkpoints_in

T = TypeVar("T")

# These bounds keep submission quick. The workers check the rest before they load weights.
_ROWS_CHECKED, _ROWS_COMPARED = 2000, 20
_READING_SECONDS = 0.5
_HUB_WAIT_SECONDS = 0.9
_DENIED = (401, 403, 404)
_REPLY_TAG = re.compile(r"\{%[-+]?\s*(end)?generation\s*[-+]?%\}")


def as_resumed(command: Command) -> Job:
    """With the keys that it keeps from the run in its folder, if there is one."""
    job, given = command
    # Whatever is wrong with the run folder, its own check reports.
    with contextlib.suppress(OSError):
        if earlier := RunFolder(job.out).earlier_run():
            return with_kept_keys(job, given, earlier.keys)
    return job


def as_resumed_on_disk(command: Command) -> Job:
    """For a caller that does not yet know whether it can reach a bucket."""
    return command.job if in_bucket(command.job.out) else as_resumed(command)


def as_run(command: Command, kind: Kind, sees: Callable[[str], bool] = lambda path: True) -> Job:
    """With the keys that it keeps from its run, or else with those that it takes from its model."""
    job, given = command
    with contextlib.suppress(OSError):
        if sees(job.out) and RunFolder(job.out).earlier_run():
            return as_resumed(command)
    if not (job.model.name and sees(job.model.name)):
        return job

    def find(name: str, revision: str | None, file: str) -> Place | None:
        if not (os.path.isabs(name) or in_bucket(name)):
            return _quickly_from_hub(name, revision, file)
        return path if sees(name) and (path := place(name) / file).is_file() else None

    return with_model_format(job, kind, given, find)


def check_job(job: Job, kind: Kind, ranks: range, sees: Callable[[str], bool] = lambda path: True) -> None:
    """`sees` tells whether a path means the same here as it will to the workers."""
    for count in ranks:
        check_ranks(job, count)
    for data, path, held_out in job.data.sources(kind == "train"):
        if sees(path):
            _check_data(job, data, kind, path, held_out)
    if job.data.chat_template:
        _check_template(job.data.chat_template)
    if job.model.name and sees(job.model.name):
        _check_model(job, kind, job.parallel.pp or ranks[-1], sees)
    if job.has_another_reference(kind) and sees(job.train.reference):
        _check_reference(reference_job(job), job.parallel.pp or ranks[-1], sees)
    if sees(job.out):
        RunFolder(job.out).check(job, kind)
        _check_same_rows(job, kind, sees)


def check_ranks(job: Job, count: int) -> None:
    stages = job.parallel.pp or count
    if count % stages:
        raise JobError(
            f"parallel.pp={stages} does not divide the {count} ranks. Change it, or -j NODESxPROCS."
        )
    if job.parallel.shard and not job.parallel.pp and count > 1:
        raise JobError(
            "parallel.shard divides a stage among replicas, and there are none. Lower parallel.pp."
        )
    for key, wanted in (("memory_gb", count), ("tflops", count), ("link_mbit", count - 1)):
        given = len(numbers(getattr(job.parallel, key)))
        if given > 1 and given != wanted:
            each = "the link from each rank to the next" if key == "link_mbit" else "each rank"
            raise JobError(
                f"parallel.{key} has {given} numbers, and the job has {count} ranks. "
                f"Give one number, or one for {each}. Write a fraction with a point, as in 3.5."
            )
    if stages > 1 and not job.model.self_check:
        raise JobError("Without the self-check a cut could be silently wrong. Set parallel.pp=1.")


def check_depth(stages: int, layers: int, model: str) -> None:
    if stages > layers:
        raise JobError(
            f"{model} has {layers} layers, too few for {stages} stages. "
            f"Use fewer ranks, or set parallel.pp to {layers} or less."
        )


def _check_data(job: Job, data: Data, kind: Kind, path: str, held_out: bool) -> None:
    if is_hub_name(path):
        from huggingface_hub import auth_check

        denial = f"The data {path!r} is neither a file or folder here, nor a data set on the hub."
        ask_the_hub(lambda: auth_check(path, repo_type="dataset"), denial, path, "dataset")
        return
    files = find_files(path, data, held_out).paths
    if job.code.model:
        return
    row_format = job.task(kind).row_format()
    reader, shape = row_format.open(files, data, row_format.extras(kind))
    deadline = time.monotonic() + _READING_SECONDS
    for row in itertools.islice(reader.rows(), _ROWS_CHECKED):
        row_format.check_row(row, shape)
        if time.monotonic() > deadline:
            break
    row_format.check_set(path, reader, shape)


def _check_reference(job: Job, stages: int, sees: Callable[[str], bool]) -> None:
    if is_checkpoint(job.model.name):
        raise JobError("train.reference takes no checkpoint. Make a model of it with `stagerun export`.")
    try:
        _check_model(job, "infer", stages, sees)
    except JobError as error:
        raise JobError(f"train.reference: {str(error).replace('--model', 'it')}") from None


def _check_same_rows(job: Job, kind: Kind, sees: Callable[[str], bool]) -> None:
    """Such a key may change on a resume if the rows stay the same, as when a column has another name."""
    folder = RunFolder(job.out)
    if not (earlier := folder.earlier_run()) or job.code.model or job.code.data:
        return
    changed = changes(earlier.keys, flatten(job))
    clues = [changed[key] for name in (*SHAPE_KEYS, "chat", "mix") if (key := f"data.{name}") in changed]
    if not clues:
        return
    before, began = unflatten(earlier.keys).data.sets(), (folder.path / "run.json").stat().st_mtime
    for name, data in job.data.sets().items():
        if (
            name in before
            and sees(data.path)
            and _give_other_rows(before[name], data, job.task(kind).row_format(), began)
        ):
            raise JobError(
                f"{folder.path} holds another run: the data's content differs ({'; '.join(clues)}). "
                "Undo that to carry on, or choose another --out."
            )


def _give_other_rows(before: Data, now: Data, row_format: RowFormat, last_run: float) -> bool:
    """True only where that is certain. The workers compare the tokens."""
    if before.path != now.path:
        return False
    if is_hub_name(now.path):
        # Its rows are out of reach here. But they are one commit's, so other templates give other rows.
        old, new = _templates(before), _templates(now)
        return bool(old) and old.keys() == new.keys() and (old, before.chat) != (new, now.chat)
    files = find_files(now.path, now).paths
    if any(place(file).stat().st_mtime > last_run for file in files):
        return False
    with contextlib.suppress(JobError):
        old_rows, new_rows = (_first_rows(files, data, row_format) for data in (before, now))
        return any(old != new for old, new in zip(old_rows, new_rows, strict=False))
    return False


def _templates(data: Data) -> dict[str, str]:
    """A column is the same with braces and without."""
    given = {key: text for key in ("text", "prompt", "completion") if (text := getattr(data, key))}
    return {key: re.sub(r"^\{([^{}]+)\}$", r"\1", text).lower() for key, text in given.items()}


def _first_rows(files: list[str], data: Data, row_format: RowFormat) -> list[Any]:
    """Tokens cannot be compared with texts, so they give none."""
    reader, shape = row_format.open(files, data)
    return (
        []
        if shape.kind == "tokens"
        else list(map(shape.read, itertools.islice(reader.rows(), _ROWS_COMPARED)))
    )


def _check_template(text: str) -> None:
    import jinja2

    try:
        # transformers adds the tags that mark a reply.
        jinja2.Environment(extensions=["jinja2.ext.loopcontrols"]).parse(_REPLY_TAG.sub("", text))
    except jinja2.TemplateSyntaxError as error:
        raise JobError(f"data.chat_template, line {error.lineno}: {error.message}") from None


def _check_model(job: Job, kind: Kind, stages: int, sees: Callable[[str], bool]) -> None:
    if is_checkpoint(job.model.name):
        if (sees(job.out) or not in_bucket(job.out)) and RunFolder(job.out).initial_model.is_dir():
            return
        if not place(job.model.name).is_dir():
            there = [it.name for it in checkpoints_in(place(job.model.name).parent)]
            raise JobError(
                f"There is no checkpoint {job.model.name}. Its run has {', '.join(there) or 'none'}."
            )
        job = with_model_behind_checkpoint(job)
        if not sees(job.model.name):
            return
    name = job.model.name
    _refuse_unfinished_run(place(name))
    config = _read_config(
        _config_in_folder(job)
        if os.path.isabs(name) or in_bucket(name)
        else hub_config(name, _model_revision(job, sees))
    )
    if (base := config.get("base_model_name_or_path")) and "peft_type" in config:
        if why := why_unsupported(config):
            raise JobError(f"{name} cannot run as an adapter of {base}: {why}. Merge it with peft first.")
        name, config = base, _base_config(base, config.get("revision")) if sees(base) else {}
    if job.model.init == "pretrained":
        quantization_of(name, config, lambda: _read_config(Repo(name).find(MODELOPT_FILE)))
    if job.task(kind).head == "pooled":
        read_folder(Repo(job.model.name))
    check_architecture(name, config, job, kind, stages)
    text = config | (config.get("text_config") or {})
    if layers := next(
        (text[key] for key in ("num_hidden_layers", "n_layer", "n_layers") if key in text), None
    ):
        check_depth(stages, layers, name)


def _base_config(name: str, revision: str | None) -> dict[str, Any]:
    """If an adapter's base cannot be found, the workers say so."""
    with contextlib.suppress(JobError, OSError):
        folder = place(name)
        return _read_config(folder / "config.json" if folder.is_dir() else hub_config(name, revision))
    return {}


def _read_config(file: Place | None) -> dict[str, Any]:
    try:
        config = json.loads(file.read_bytes()) if file else {}
    except ValueError as error:
        raise JobError(f"{file} is malformed JSON: {error}.") from None
    if not isinstance(config, dict):
        raise JobError(f"{file} is not a JSON object.")
    return config


def _refuse_unfinished_run(model: Place) -> None:
    run = RunFolder(model.parent)
    with contextlib.suppress(OSError):
        if model == run.model and not model.exists() and (run.path / "run.json").is_file():
            raise JobError(
                f"{model} appears when training finishes. Run the training command again to carry on, "
                f"or make a model from the newest checkpoint with `stagerun export {model.parent} FOLDER`."
            )


def _config_in_folder(job: Job) -> Place | None:
    folder = place(job.model.name)
    if job.model.revision:
        raise JobError(f"{folder} is a folder, so it has no revisions. Remove model.revision.")
    if not folder.is_dir():
        near = [path.name for path in folder.parent.iterdir()] if in_bucket(job.model.name) else []
        hint = f" Did you mean {folder.parent}?" if folder.is_file() else suggestion(folder.name, near)
        raise JobError(f"There is no model folder {folder}. Give --model a folder or a hub name.{hint}")
    if holds_adapter(str(folder), lambda file: (folder / file).is_file()):
        return folder / "adapter_config.json"
    if (folder / "run.json").is_file() and not (folder / "config.json").is_file():
        raise JobError(f"{folder} is a run folder. Give --model {folder / 'model'}.")
    if not (folder / "config.json").is_file():
        raise JobError(f"{folder} has no config.json. Give --model a folder that save_pretrained wrote.")
    if job.model.init == "pretrained" and not any(folder.glob("*.safetensors")):
        raise JobError(
            f"{folder} has no .safetensors weights. Save them with save_pretrained, or set model.init=random."
        )
    return folder / "config.json"


def _model_revision(job: Job, sees: Callable[[str], bool]) -> str | None:
    """A run that has begun stays on its commit, whatever has become of the branch."""
    earlier = None
    # Whatever is wrong with the run folder, its own check reports.
    with contextlib.suppress(OSError, JobError):
        if sees(job.out) or not in_bucket(job.out):
            earlier = RunFolder(job.out).earlier_run()
    commits = (earlier.commits if earlier else None) or {}
    return commits.get(commit_key(job.model.name, job.model.revision), job.model.revision)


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


def _quickly_from_hub(name: str, revision: str | None, file: str) -> Path | None:
    """Whatever is wrong with the model, its own check reports."""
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
    asking.join(_HUB_WAIT_SECONDS)
    answer = answers[0] if answers else None
    if not isinstance(answer, Exception):
        return answer
    if isinstance(answer, GatedRepoError | RevisionNotFoundError):
        raise JobError(refusal(answer, name, type))
    response = getattr(answer, "response", None) or getattr(answer.__cause__, "response", None)
    if isinstance(answer, HFValidationError) or getattr(response, "status_code", 0) in _DENIED:
        raise JobError(f"{denial} Check its spelling. If it is private or gated, run `hf auth login`.")
    return None
