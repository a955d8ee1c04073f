"""Writes an export's README.md, as the hub shows it. It holds no path, no row, and nothing that varies."""

import contextlib
from pathlib import Path
from typing import Any

import yaml
from huggingface_hub import EvalResult, ModelCard, ModelCardData, metadata_load

from stagerun.common.errors import JobError
from stagerun.models.weights.export.snippet import snippet
from stagerun.models.weights.export.training import Training
from stagerun.models.weights.source import ModelSource
from stagerun.spec.origin import ADAPTER_CONFIG
from stagerun.storage.hub import Repo

_FILE, _OWN_KEY, VERSION = "README.md", "stagerun", 1
_LICENCE_KEYS = ("license", "license_name", "license_link")
_METHODS = {"lora": "LoRA", "partial": "some of the weights", "full": "all weights"}
_METHODS["from-scratch"] = "from random weights"


def save_card(source: ModelSource, folder: Path) -> None:
    """Call it after config.json is written: a folder without one is taken to be an adapter."""
    is_adapter, of_base = not (folder / "config.json").exists(), _front_matter(source.repo)
    # A local path must not be published. Our own exports record the hub model that they came from.
    base = source.name if source.repo.commit else of_base.get("base_model") if _OWN_KEY in of_base else None
    training = source.training
    if source.adapter and not training:
        training = _training_in(_front_matter(source.repo_with(ADAPTER_CONFIG)))
    if training and training.method == "from-scratch":
        base = None
    generation = "image-text-to-text" if source.processor else "text-generation"
    pipeline = "text-classification" if source.classifier else generation
    data = ModelCardData(
        base_model=base,
        library_name="peft" if is_adapter else "transformers",
        pipeline_tag=pipeline,
        tags=["stagerun", *((training.task, training.method) if training else ())],
        **{key: of_base[key] for key in _LICENCE_KEYS if isinstance(of_base.get(key), str | list)},
    )
    title = f"{str(base).rpartition('/')[2]}, tuned" if base else "A tuned model"
    text = [f"# {title}", "This is an adapter for peft." if is_adapter else ""]
    if training:
        data[_OWN_KEY] = {"version": VERSION, **vars(training)}
        data.model_name, data.eval_results = title, _results(training, pipeline) or None
        text += _described(training)
    caveats = source.classifier.caveats(source.config) if source.classifier else []
    # Where transformers would give other answers, no code is better than wrong code.
    text += ["## Use", *(caveats or [f"```python\n{snippet(source, is_adapter)}\n```"])]
    body = "\n\n".join(filter(None, text))
    ModelCard(f"---\n{data.to_yaml()}\n---\n\n{body}\n").save(folder / _FILE)


def _front_matter(repo: Repo) -> dict[str, Any]:
    # An unreadable card in the source must not fail the export.
    with contextlib.suppress(JobError, OSError, ValueError, yaml.YAMLError):
        return ((file := repo.find(_FILE)) and metadata_load(file)) or {}
    return {}


def _training_in(front_matter: dict[str, Any]) -> Training | None:
    """What an adapter's card says of its training, for the card of the merged model."""
    own = front_matter.get(_OWN_KEY)
    with contextlib.suppress(TypeError):
        if isinstance(own, dict) and own.pop("version", None) == VERSION:
            return Training(**own)
    return None


def _results(training: Training, pipeline: str) -> list[EvalResult]:
    return [
        EvalResult(pipeline, "custom", "Held-out rows", name.removeprefix("eval_"), value)
        for name, value in training.metrics.items()
        if name.startswith("eval_")
    ]


def _described(training: Training) -> list[str]:
    method = _METHODS.get(training.method, training.method)
    text = [f"stagerun trained it with the task `{training.task}` ({method}). It is of step {training.step}."]
    if rows := [f"| `{name}` | {value:g} |" for name, value in training.metrics.items()]:
        text.append("\n".join(["| Metric | Value |", "|---|---|", *rows]))
    return text
