"""How a tuned model was prompted. Its export records that, and later jobs take it as their defaults."""

import json
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from stagerun.common.errors import JobError, require_version
from stagerun.spec.job import Job, Kind, flatten, unflatten
from stagerun.spec.origin import ADAPTER_CONFIG, INITIAL_MODEL, is_checkpoint, job_of_checkpoint
from stagerun.storage.hub import Commits
from stagerun.storage.places import Place, place

FILE = "stagerun_format.json"
VERSION = 1

Find = Callable[[str, str | None, str], Place | None]
"""From a model's name, its revision and a file's name to that file, if the model has it."""


class ModelFormat(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, strict=True)

    version: int
    chat: bool | Literal["prompts"] = False
    system: str | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    control_tokens: Literal["auto", "parse", "text"] = "auto"
    quantize: Literal["none", "nf4", "int8"] = "none"
    """Only an adapter has it: a merged model's weights are already those that training saw."""
    head_input: Literal["with_end_token", "as_given"] | None = None
    """For a reward model or a classifier: whether a row gets an end token before the head reads it."""

    @classmethod
    def of(cls, job: Job, are_chats: Sequence[bool] = ()) -> Self:
        """Of a training job. `are_chats` tells that of the first rows of each of its sets."""
        sets = list(job.data.sets().values())
        are_chats = are_chats or [it.chat is True for it in sets]
        has_head = job.task("train").head == "classifier"
        takes_texts = job.task("train").row_format().needs == "text"
        chat: Any = bool(any(are_chats) or job.data.chat) and "prompts"
        if has_head and all(are_chats):
            chat = takes_texts or "prompts"
        elif has_head:
            # A head has learnt only from this job's rows, so the next job must read them as this one did.
            chat = any(are_chats) and job.data.chat
        systems = {it.system for it in sets}
        return cls(
            version=VERSION,
            chat=chat,
            system=systems.pop() if len(systems) == 1 else job.data.system,
            chat_template_kwargs=job.data.chat_template_kwargs,
            control_tokens=job.data.control_tokens,
            quantize=job.model.quantize,
            head_input=("as_given" if takes_texts else "with_end_token") if has_head else None,
        )

    @classmethod
    def from_json(cls, saved: Any, where: object) -> Self:
        if isinstance(saved, dict) and isinstance(saved.get("version"), int):
            require_version(saved["version"], VERSION, where)
        try:
            return cls.model_validate(saved)
        except ValidationError as error:
            problem = error.errors()[0]
            field = next(iter(problem["loc"]), "its content")
            raise JobError(
                f"{where} is no format that this release knows: {field}: {problem['msg']}. "
                "Correct it, or upgrade stagerun."
            ) from None

    def save(self, folder: Path) -> None:
        (folder / FILE).write_text(json.dumps(self.model_dump(), indent=2) + "\n")

    def keys_for(self, job: Job, kind: Kind) -> dict[str, Any]:
        task = job.task(kind)
        classifies = task.head == "classifier" and task.row_format().needs == "text"
        return {
            # Only a classifier's plain texts were users' messages.
            "data.chat": self.chat if classifies else self.chat and "prompts",
            "data.system": self.system,
            "data.chat_template_kwargs": self.chat_template_kwargs,
            "data.control_tokens": self.control_tokens,
            "model.quantize": self.quantize,
        }


def pinned_by(commits: Commits) -> Find:
    return lambda name, revision, file: commits.open(name, revision).find(file)


def format_of(name: str, revision: str | None, find: Find) -> ModelFormat | None:
    """An adapter from another trainer has none, and is prompted as its base is."""
    if file := find(name, revision, FILE):
        return ModelFormat.from_json(read_json(file), f"{FILE} of {name}")
    adapter = _adapter_config(name, revision, find)
    base = adapter.get("base_model_name_or_path")
    if not base or (Path(base).is_absolute() and not Path(base).is_dir()):
        return None
    if not (file := find(base, adapter.get("revision"), FILE)):
        return None
    return ModelFormat.from_json(read_json(file), f"{FILE} of {base}").model_copy(update={"head_input": None})


def format_in_state(saved: dict[str, Any] | None, job: Job) -> ModelFormat:
    """`saved` is from the state of one of that job's checkpoints."""
    return ModelFormat.from_json(saved, "The checkpoint's format") if saved else ModelFormat.of(job)


def with_model_format(
    job: Job, kind: Kind, given: Collection[str], find: Find, say: Callable[[str], None] = lambda text: None
) -> Job:
    """For a run that has not begun. `given` are the keys that its command sets."""
    name, revision = job.model.name, job.model.revision
    if job.code.model or not name:
        return job
    if earlier := job_of_checkpoint(name):
        saved = read_json(place(name) / "state.json").get("format")
        recorded: ModelFormat | None = format_in_state(saved, earlier)
    else:
        if is_checkpoint(name):
            # It has gone, and the job starts from its own copy.
            name = str(place(job.out) / INITIAL_MODEL)
        recorded = format_of(name, revision, find)
    keys, own = flatten(job), recorded.keys_for(job, kind) if recorded else {}
    taken = {key: it for key, it in own.items() if key not in given and it != keys[key]}
    if not taken:
        return job
    listed = ", ".join(f"{key}={json.dumps(it, ensure_ascii=False):.100}" for key, it in taken.items())
    say(f"As {job.model.name} was trained: {listed}. A key that you set wins, also as KEY= with no value.")
    if kind == "train" and "model.quantize" in taken and not job.model.lora.rank:
        # Quantizing is refused without LoRA, and a resume checks its keys before it has opened the adapter.
        rank = earlier.model.lora.rank if earlier else _adapter_config(name, revision, find).get("r")
        taken["model.lora.rank"] = rank or 0
    return unflatten(keys | taken)


def _adapter_config(name: str, revision: str | None, find: Find) -> dict[str, Any]:
    config = read_json(file) if (file := find(name, revision, ADAPTER_CONFIG)) else {}
    return config if isinstance(config, dict) else {}


def read_json(file: Place) -> Any:
    try:
        return json.loads(file.read_bytes())
    except (ValueError, RecursionError) as error:
        raise JobError(f"{file} is malformed JSON: {error}.") from None
