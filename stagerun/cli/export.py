"""`stagerun export`: a checkpoint becomes a Hugging Face folder, a shard at a time."""

import functools
import sys
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from stagerun.errors import JobError
from stagerun.filesystem import atomic
from stagerun.filesystem.digests import full_digests
from stagerun.hub import Commits
from stagerun.models.classifier import HEAD, Classifier
from stagerun.models.cut.skeleton import find_layers
from stagerun.models.weights.export import Exporter
from stagerun.models.weights.source import ModelSource
from stagerun.runtime.backends.heads import make_classifier
from stagerun.runtime.backends.outline import outline
from stagerun.spec.job import unflatten
from stagerun.store.checkpoint import MANIFEST, WEIGHTS, Checkpoint
from stagerun.store.folder import RunFolder


def export(path: str, out: str, model: str | None, dtype: str | None, merge: bool) -> None:
    folder = Path(out).resolve()
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise JobError(f"{folder} already exists. Name a new or empty folder.")
    checkpoint = _newest_whole(Path(path))
    state = checkpoint.state()
    given = {"model.name": model, "model.export_dtype": dtype}
    keys = state.keys | {key: value for key, value in given.items() if value}
    if keys["model.name"] != state.keys["model.name"]:
        keys["model.revision"] = None
    job = unflatten(keys)
    if job.code.model:
        raise JobError("That run trained code.model, which has no Hugging Face form.")
    if Path(job.model.name).is_absolute() and not Path(job.model.name).is_dir():
        raise JobError(f"The config and tokenizer were in {job.model.name}, which is gone. Give --model.")
    commits = Commits(state.commits, prefer_cached=state.commits is None)
    source = ModelSource.of(job, commits)
    if state.classifier:
        make_classifier(source, Classifier.from_json(state.classifier))
    exporter, stored = Exporter(source, job.model), checkpoint.meta_tensors(WEIGHTS)
    whole, adapter = outline(source, job, torch.float32, training=True)
    adapted = {name.rpartition(".lora_")[0] for name in stored if name != HEAD}
    if adapter and adapted != adapter.targets:
        # A checkpoint does not say by which version of the rules its targets were chosen.
        whole, adapter = outline(source, job, torch.float32, training=True, rules=1)
    shapes = exporter.shapes
    if exporter.copies_the_rest:
        layers_name = f"{find_layers(whole)[0]}."
        shapes = {
            name: shape for name, shape in shapes.items() if name in stored or name.startswith(layers_name)
        }

    def read(names: Iterable[str]) -> Iterator[tuple[str, Tensor]]:
        for name in names:
            tensor = torch.empty_like(stored[name], device="cpu")
            checkpoint.fill(WEIGHTS, {name: tensor})
            yield name, tensor

    if adapter:
        fits = adapted == adapter.targets
    else:
        # An earlier release also saved towers that this one does not build.
        own = {
            name: it.shape for name, it in stored.items() if name in shapes or not exporter.copies_the_rest
        }
        fits = own == shapes
    if not fits:
        raise JobError(f"{checkpoint.path} does not hold the tensors of {source.name}. Check --model.")
    merges = adapter and merge and job.model.init == "pretrained"
    if merges:
        _require_same_base(source, checkpoint, commits)
    atomic.fresh_draft(folder)
    draft = atomic.partial(folder)
    if adapter and not merge:
        adapter.save(dict(read(stored)), source, draft)
    else:
        tensors = read(shapes)
        if adapter:
            layers = range(len(find_layers(whole)[1]))
            tensors = exporter.merged_tensors(replace(adapter, values=dict(read(stored))), [layers], [0])
        exporter.finish(exporter.write_shards(tensors, draft), draft)
    if merges:
        _require_same_base(source, checkpoint, commits)
    atomic.publish(folder)
    print(f"The model of step {state.step} is in {folder}")


def _require_same_base(source: ModelSource, checkpoint: Checkpoint, commits: Commits) -> None:
    state = checkpoint.state()
    trained = unflatten(state.keys)
    hash_files = functools.partial(full_digests, cache=trained.data.cache_folder())
    if not Path(trained.model.name).is_absolute():
        # It trained on a hub model, whose commit is pinned. Any other source must have that commit's files.
        if source.name == trained.model.name:
            return
        original = ModelSource.of(trained, commits).weights_digest(hash_files, download=True)
        same = source.weights_digest(hash_files, download=True) == original
    elif state.digests:
        same = source.weights_digest(hash_files, download=True) == state.digests["weights"]
    else:
        # The first release kept only samples of the weights, and only in run.json.
        record = RunFolder(checkpoint.path.resolve().parent.parent).read_record()
        sampled = record.digests.get("model") if record and not source.repo.commit else None
        same = not sampled or sampled.partition("/")[0] == source.digest
    if not same:
        raise JobError(
            f"{source.name} is not the model that this adapter was trained on: its weights or its config "
            "differ. Give the original with --model."
        )


def _newest_whole(path: Path) -> Checkpoint:
    if (path / MANIFEST).exists():
        candidates = [Checkpoint(path)]
    else:
        candidates = Checkpoint.all_in(RunFolder(path).checkpoints) or Checkpoint.all_in(path)
    for checkpoint in reversed(candidates):
        if not (damage := checkpoint.damage()):
            return checkpoint
        print(f"Warning: {checkpoint.path} is damaged: {damage}.", file=sys.stderr)
    raise JobError(
        f"There is no whole checkpoint at {path}. Name a run folder, or a checkpoints/step-N in one."
    )
