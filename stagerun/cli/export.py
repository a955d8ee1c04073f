"""`stagerun export`: a checkpoint becomes a Hugging Face folder, a shard at a time."""

import sys
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

from stagerun.errors import JobError
from stagerun.models.export import Exporter
from stagerun.models.source import Source
from stagerun.spec.job import Model
from stagerun.store import durable
from stagerun.store.checkpoint import MANIFEST, WEIGHTS, Checkpoint
from stagerun.store.folder import RunFolder


def export(path: str, out: str, model: str | None, dtype: str | None) -> None:
    folder = Path(out).resolve()
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise JobError(f"{folder} already exists. Name a new or empty folder.")
    checkpoint = _newest_whole(Path(path))
    state = checkpoint.state()
    keys = Model(
        name=model or state.keys["model.name"],
        init=state.keys["model.init"],
        export_dtype=dtype or state.keys["model.export_dtype"],  # type: ignore[arg-type]
    )
    if Path(keys.name).is_absolute() and not Path(keys.name).is_dir():
        raise JobError(f"The config and tokenizer were in {keys.name}, which is gone. Give --model.")
    exporter = Exporter(Source(keys.name, state.keys["data.chat_template"]), keys)
    stored = checkpoint.meta_tensors(WEIGHTS)
    if {name: tensor.shape for name, tensor in stored.items()} != exporter.shapes:
        raise JobError(f"{checkpoint.path} does not hold the tensors of {keys.name}. Check --model.")

    def tensors() -> Iterator[tuple[str, Tensor]]:
        for name in exporter.shapes:
            tensor = torch.empty_like(stored[name], device="cpu")
            checkpoint.fill(WEIGHTS, {name: tensor})
            yield name, tensor

    durable.fresh_draft(folder)
    draft = durable.partial(folder)
    exporter.finish(exporter.write_shards(tensors(), draft, writer=0), draft)
    durable.publish(folder)
    print(f"The model of step {state.step} is in {folder}")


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
