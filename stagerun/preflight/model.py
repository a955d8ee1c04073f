"""Checks of a job's model that need only its config."""

import contextlib
from collections.abc import Callable
from typing import Any

from stagerun.common.errors import JobError, suggestion
from stagerun.models.adapters.peft_config import why_unsupported
from stagerun.models.cut.refused import check_architecture
from stagerun.models.embedding.folder import read_folder
from stagerun.models.quantization.settings import MODELOPT_FILE, quantization_of
from stagerun.preflight.hub import hub_config
from stagerun.spec.job import Job, Kind
from stagerun.spec.model_format import read_json
from stagerun.spec.origin import holds_adapter, is_checkpoint, with_model_behind_checkpoint
from stagerun.storage.hub import Repo, commit_key
from stagerun.storage.places import Place, is_absolute, local_path, place
from stagerun.store.folder import RunFolder, checkpoints_in


def checked_stages(job: Job, ranks: int, layers: int, model: str) -> int:
    """The ranks in a pipeline, until the planner chooses fewer."""
    if (stages := job.stages(ranks, layers)) > layers:
        raise JobError(
            f"{model} has {layers} layers, too few for {stages} stages. "
            f"Use fewer ranks, or set parallel.pp to {layers} or less."
        )
    check_sharding(job, ranks, stages)
    return stages


def check_sharding(job: Job, ranks: int, stages: int) -> None:
    if job.parallel.shard and not job.parallel.pp and stages == ranks > 1:
        raise JobError(
            f"parallel.shard divides a stage among replicas, and the {ranks} ranks form one pipeline. "
            "Set parallel.pp to fewer, such as 1."
        )


def check_model(job: Job, kind: Kind, ranks: int, sees: Callable[[str], bool]) -> dict[str, Any]:
    """Returns its config, which is empty if only the workers can read it."""
    if is_checkpoint(job.model.name):
        if (sees(job.out) or local_path(job.out)) and RunFolder(job.out).initial_model.is_dir():
            return {}
        if not place(job.model.name).is_dir():
            there = [it.name for it in checkpoints_in(place(job.model.name).parent)]
            raise JobError(
                f"There is no checkpoint {job.model.name}. Its run has {', '.join(there) or 'none'}."
            )
        job = with_model_behind_checkpoint(job)
        if not sees(job.model.name):
            return {}
    name = job.model.name
    _refuse_unfinished_run(place(name))
    config = _read_config(
        _config_in_folder(job) if is_absolute(name) else hub_config(name, _model_revision(job, sees))
    )
    if (base := config.get("base_model_name_or_path")) and "peft_type" in config:
        if why := why_unsupported(config):
            raise JobError(f"{name} cannot run as an adapter of {base}: {why}. Merge it with peft first.")
        name, config = base, _base_config(base, config.get("revision")) if sees(base) else {}
    if job.model.init == "pretrained":
        quantization_of(name, config, lambda: _read_config(Repo(name).find(MODELOPT_FILE)))
    if job.task(kind).head == "pooled":
        read_folder(Repo(job.model.name))
    check_architecture(name, config, job, kind, job.parallel.stages(ranks))
    text = config | (config.get("text_config") or {})
    if layers := next(
        (text[key] for key in ("num_hidden_layers", "n_layer", "n_layers") if key in text), None
    ):
        checked_stages(job, ranks, layers, name)
    return config


def _base_config(name: str, revision: str | None) -> dict[str, Any]:
    """If an adapter's base cannot be found, the workers say so."""
    with contextlib.suppress(JobError, OSError):
        folder = place(name)
        return _read_config(folder / "config.json" if folder.is_dir() else hub_config(name, revision))
    return {}


def _read_config(file: Place | None) -> dict[str, Any]:
    config = read_json(file) if file else {}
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
        near = [path.name for path in folder.parent.glob("*")]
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
        if sees(job.out) or local_path(job.out):
            earlier = RunFolder(job.out).earlier_run()
    commits = (earlier.commits if earlier else None) or {}
    return commits.get(commit_key(job.model.name, job.model.revision), job.model.revision)


def check_reward_model(key: str, name: str) -> None:
    """An adapter passes, since its head is among its weights."""
    folder = place(name)
    try:
        config = _read_config(folder / "config.json" if folder.is_dir() else hub_config(name, None))
    except FileNotFoundError:
        config = {} if (folder / "adapter_config.json").is_file() else {"architectures": [""]}
    except JobError as error:
        raise JobError(
            f"{key}: {name} is neither a function, as FILE.py:name, nor a model. {error}"
        ) from None
    if not all("SequenceClassification" in it for it in config.get("architectures") or ()):
        raise JobError(f"{key}: {name} is no reward model, which is a sequence classifier with one output.")
