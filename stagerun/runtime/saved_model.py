"""Turns a checkpoint, or an adapter's folder, into a Hugging Face folder, a shard at a time."""

import functools
import re
import zlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from stagerun.common.errors import JobError
from stagerun.models.adapters.base_digest import base_digests, require_its_base
from stagerun.models.adapters.saving import save_adapter
from stagerun.models.adapters.targets import adapted_in
from stagerun.models.classifier import Classifier
from stagerun.models.cut.skeleton import find_layers
from stagerun.models.weights.export.exporter import Exporter
from stagerun.models.weights.export.merging import Merge
from stagerun.models.weights.export.rounding import Rounding
from stagerun.models.weights.opening import open_source
from stagerun.runtime.backends.heads import make_classifier
from stagerun.runtime.backends.outline import outline
from stagerun.spec.job import Job, unflatten
from stagerun.spec.model_format import format_in_state
from stagerun.spec.origin import is_checkpoint
from stagerun.storage.digests import full_digests
from stagerun.storage.hub import Commits
from stagerun.store.checkpoints.format import WEIGHTS, Checkpoint
from stagerun.store.folder import RunFolder
from stagerun.store.model import training_in
from stagerun.store.record import Resolved


class _Weights(Mapping[str, Tensor]):
    """Each is read when it is asked for."""

    def __init__(self, checkpoint: Checkpoint, likes: dict[str, Tensor]) -> None:
        self._checkpoint, self._likes = checkpoint, likes

    def __getitem__(self, name: str) -> Tensor:
        tensor = torch.empty_like(self._likes[name], device="cpu")
        self._checkpoint.fill(WEIGHTS, {name: tensor})
        return tensor

    def __contains__(self, name: object) -> bool:
        return name in self._likes

    def __iter__(self) -> Iterator[str]:
        return iter(self._likes)

    def __len__(self) -> int:
        return len(self._likes)


class SavedModel:
    """The model in a checkpoint. `model` and `dtype` take the place of its run's keys."""

    def __init__(self, checkpoint: Checkpoint, model: str | None = None, dtype: str | None = None) -> None:
        self._checkpoint, self._state = checkpoint, checkpoint.state()
        self._run = RunFolder(checkpoint.path.resolve().parent.parent)
        state, self._trained_job = self._state, self._job_of_run()
        if not dtype and self._trained_job.model.export_dtype == "source":
            # auto gives that dtype too, unless it would lose what was learnt.
            dtype = "auto"
        keys: dict[str, Any] = {"export_dtype": dtype} if dtype else {}
        if model and model != self._trained_job.model.name:
            keys |= {"name": model, "revision": None}
        self.job = job = _with_model(self._trained_job, keys)
        if job.code.model:
            raise JobError("That run trained code.model, which has no Hugging Face form.")
        if Path(job.model.name).is_absolute() and not Path(job.model.name).is_dir():
            raise JobError(
                f"The config and tokenizer of {checkpoint.path} were in {job.model.name}, which is gone. "
                "Give its new place to `stagerun export --model`."
            )
        self._commits = Commits(state.commits, prefer_cached=state.commits is None)
        self.source = open_source(job, self._commits)
        if state.has_images:
            self.source.use_images(job.data.image_pixels)
        self.source.exported_format = format_in_state(state.format, self._trained_job)
        if state.classifier:
            make_classifier(self.source, Classifier.from_json(state.classifier))
        self._stored = checkpoint.meta_tensors(WEIGHTS)
        resolved = record.resolved if (record := self._run.read_record()) else Resolved()
        self._precision = resolved.precision or job.model.precision
        began_with = Resolved(adapted=adapted_in(self._stored), quantized=resolved.quantized)
        self.tuning = outline(self.source, job, torch.float32, True, began_with)
        self.source.training = training_in(self._run, self._trained_job, self.tuning, state.step)
        self.exporter = Exporter(self.source, job.model)
        if not self._fits():
            raise JobError(
                f"{checkpoint.path} does not hold the tensors of {self.source.name}. Check --model."
            )

    def save_model(self, folder: Path) -> Rounding | None:
        """Returns what model.export_dtype=auto has chosen."""
        if not self.tuning.trains_all:
            self._require_same_base()
        weights, stacks = self._trained(lambda _: True)
        exporter = Merge(self.tuning, weights).exporter(self.exporter, self._precision, more=stacks)
        self.exporter = exporter
        exporter.finish(exporter.write_shards(self.tensors(), folder), folder)
        return exporter.rounding

    def save_adapter(self, folder: Path) -> None:
        assert self.tuning.adapter
        if self.job.model.init == "pretrained":
            self._require_same_base()
            self.tuning.adapter.base_digests.update(base_digests(self.source, downloads_one=True))
        save_adapter(self.tuning, _Weights(self._checkpoint, self._stored), self.source, folder)

    def tensors(self, writer: int = 0, writers: int = 1) -> Iterator[tuple[str, Tensor]]:
        """This writer's layers of the whole model, with any adapter merged in."""

        def is_own(name: str) -> bool:
            layer = re.sub(r"(\.\d+\.).*", r"\1", name)
            return zlib.crc32(layer.encode()) % writers == writer

        shapes = self._shapes()
        weights, stacks = self._trained(lambda name: is_own(name) or name not in shapes)
        yield from stacks
        if self.tuning.trains_all:
            yield from ((name, weights[name]) for name in shapes if name in weights)
            return
        self._require_same_base()
        yield from Merge(self.tuning, weights).tensors(self.exporter, is_own)
        self._require_same_base()

    def _trained(self, wanted: Callable[[str], bool]) -> tuple[_Weights, Iterator[tuple[str, Tensor]]]:
        """The stacks of experts that ranks had divided come separately, in the runs that each rank saved."""
        checkpoint, own = self._checkpoint, {name: it for name, it in self._stored.items() if wanted(name)}
        divided = [
            name for name in self.exporter.stacks if name in own and checkpoint.is_sharded(WEIGHTS + name)
        ]
        for name in divided:
            del own[name]
        runs = ((name, run) for name in divided for run in checkpoint.shards(WEIGHTS + name))
        return _Weights(checkpoint, own), runs

    def _job_of_run(self) -> Job:
        job = unflatten(self._state.keys)
        if not is_checkpoint(job.model.name):
            return job
        beside = self._run.initial_model
        return _with_model(
            job, {"name": str(beside if beside.is_dir() else RunFolder(job.out).initial_model)}
        )

    def _shapes(self) -> dict[str, torch.Size]:
        shapes = self.exporter.shapes
        if not self.exporter.copies_the_rest:
            return shapes
        layers = f"{find_layers(self.tuning.model)[0]}."
        return {name: it for name, it in shapes.items() if name in self._stored or name.startswith(layers)}

    def _fits(self) -> bool:
        stored, tuning, shapes = self._stored, self.tuning, self._shapes()
        if tuning.adapter:
            return stored.keys() == tuning.trained
        # A checkpoint may also hold towers, which the export copies from the source.
        own = {
            name: it.shape
            for name, it in stored.items()
            if name in shapes or not self.exporter.copies_the_rest
        }
        if tuning.trains_all:
            return own == shapes
        return all(own.get(name) == shape for name, shape in shapes.items() if name in tuning.trained)

    def _require_same_base(self) -> None:
        state, trained, source = self._state, self._trained_job, self.source
        hash_files = functools.partial(full_digests, cache=trained.data.cache_folder())
        if trained.model.init == "random":
            return
        if source.repo.fingerprint and source.weights_digest(hash_files) == state.digests.get("weights"):
            return
        if not Path(trained.model.name).is_absolute():
            # It trained on a hub model, at a pinned commit. Any other source must have that commit's files.
            if self.job.model.name == trained.model.name:
                return
            original = open_source(trained, self._commits).weights_digest(hash_files, download=True)
            same = source.weights_digest(hash_files, download=True) == original
        elif state.digests:
            # A run knows a hub model by its commit, as it does the base of an adapter in a folder.
            download = not source.adapter
            same = source.weights_digest(hash_files, download) == state.digests["weights"]
        else:
            # With no digest of the whole weights, run.json still has one of samples.
            record = self._run.read_record()
            sampled = record.digests.get("model") if record and not source.repo.commit else None
            same = not sampled or sampled.partition("/")[0] == source.digest
        if not same:
            what = "adapter" if self.tuning.adapter else "checkpoint"
            raise JobError(
                f"{source.name} is not the model that this {what} was trained on: its weights or its config "
                "differ. Give the original with --model."
            )


def write_merged_adapter(job: Job, base: str | None, folder: Path) -> Rounding | None:
    """`job` has the adapter as its model. Returns what model.export_dtype=auto has chosen."""
    source = open_source(job, base=base)
    require_its_base(source)
    if source.classifier:
        make_classifier(source, source.classifier)
    tuning = outline(source, job, torch.float32, training=False)
    merge = Merge(tuning, {})
    exporter = merge.exporter(Exporter(source, job.model))
    shards = exporter.write_shards(merge.tensors(exporter), folder)
    require_its_base(source)
    exporter.finish(shards, folder)
    return exporter.rounding


def _with_model(job: Job, keys: dict[str, Any]) -> Job:
    return job.model_copy(update={"model": job.model.model_copy(update=keys)})
