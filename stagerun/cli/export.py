"""`stagerun export`: a checkpoint, or an adapter merged into its base, becomes a Hugging Face folder."""

import sys

import transformers

from stagerun.common.errors import JobError
from stagerun.models.weights.export.rounding import Rounding
from stagerun.runtime.saved_model import SavedModel, write_merged_adapter
from stagerun.spec.job import unflatten
from stagerun.spec.origin import ADAPTER_CONFIG
from stagerun.storage import retries
from stagerun.storage.lookup import storage_of
from stagerun.storage.places import Place, place
from stagerun.storage.transaction import MANIFEST
from stagerun.store.best import Best
from stagerun.store.checkpoints.format import Checkpoint
from stagerun.store.folder import RunFolder


def export(path: str, out: str, model: str | None, dtype: str | None, merge: bool) -> None:
    transformers.logging.disable_progress_bar()
    retries.keep_trying_for(retries.STARTUP_SECONDS)
    given, folder = place(path), place(out).resolve()
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise JobError(f"{folder} already exists. Name a new or empty folder.")
    if (given / ADAPTER_CONFIG).is_file():
        if not merge:
            raise JobError(f"{given} is an adapter already. To merge it into its base, add --merge.")
        job = unflatten({"model.name": str(given.resolve()), "model.export_dtype": dtype or "auto"})
        with storage_of(folder).transaction(folder) as transaction:
            _announce(write_merged_adapter(job, model, transaction.scratch))
        return print(f"The merged model is in {folder}")
    checkpoint = _first_whole(given)
    try:
        step, saved = checkpoint.state().step, SavedModel(checkpoint, model, dtype)
        with storage_of(folder).transaction(folder) as transaction:
            if saved.tuning.adapter and not merge:
                saved.save_adapter(transaction.scratch)
            else:
                _announce(saved.save_model(transaction.scratch))
    except FileNotFoundError:
        if storage_of(given).is_committed(checkpoint.path):
            raise
        raise JobError(
            f"{checkpoint.path} was removed during the export, as a running job removes old checkpoints. "
            "Run the same command again."
        ) from None
    print(f"The model of step {step} is in {folder}")


def _announce(rounding: Rounding | None) -> None:
    if rounding:
        print(rounding.describe())


def _first_whole(path: Place) -> Checkpoint:
    """Of a run folder: the best, if the run keeps one, and then from the newest back."""
    run = RunFolder(path)
    if (path / MANIFEST).exists():
        candidates = [Checkpoint(path)]
    else:
        candidates = (Checkpoint.all_in(run.checkpoints) or Checkpoint.all_in(path))[::-1]
        record = run.read_record()
        if record and (best := Best.kept_in(run, record)) and best.step:
            print(f"Step {best.step} has the best {best.goal.metric}.")
            candidates.insert(0, Checkpoint(run.checkpoint(best.step)))
    for checkpoint in candidates:
        if not (damage := checkpoint.damage()):
            return checkpoint
        print(f"Warning: {checkpoint.path} is damaged: {damage}.", file=sys.stderr)
    raise JobError(
        f"There is no whole checkpoint at {path}. Name a run folder, its checkpoints/step-N, or an adapter."
    )
