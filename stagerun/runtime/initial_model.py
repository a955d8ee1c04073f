"""A job that starts from a checkpoint first exports it into its own folder.

So it can resume once that checkpoint is gone, and an adapter that it trains has a base that peft opens.
"""

import hashlib
import json

from stagerun.common.errors import JobError, require_version
from stagerun.models.weights.export.exporter import Exporter
from stagerun.parallel.mesh import Mesh
from stagerun.runtime.saved_model import SavedModel
from stagerun.spec.job import Job
from stagerun.spec.origin import is_checkpoint
from stagerun.storage.lookup import storage_of
from stagerun.storage.places import Place, place
from stagerun.storage.transaction import MANIFEST, Transaction
from stagerun.store.checkpoints.format import Checkpoint
from stagerun.store.folder import RunFolder
from stagerun.store.model import exporting, write_model
from stagerun.telemetry.console import Console

VERSION = 1
_ORIGIN = ".origin.json"


def with_initial_model(job: Job, has_begun: bool, mesh: Mesh, console: Console) -> Job:
    """The job with that export as its model. It is a collective."""
    if not is_checkpoint(job.model.name):
        return job
    checkpoint, folder = Checkpoint(place(job.model.name)), RunFolder(job.out).initial_model
    if digest := mesh.from_leader(lambda: _digest_to_export(checkpoint, folder, has_begun)):
        console.say(f"Exporting {checkpoint.path} to {folder}, to start from.")
        for damage in filter(None, mesh.gather(checkpoint.damage(mesh.rank, mesh.size))):
            raise JobError(f"{checkpoint.path} is damaged: {damage}.")
        # What is there came from another checkpoint, and must never be mixed with this one.
        mesh.from_leader(lambda: storage_of(folder).remove(folder))
        with exporting(folder, mesh) as transaction:
            _export(checkpoint, transaction, mesh)
            if mesh.leads:
                origin = json.dumps({"version": VERSION, "manifest": digest})
                (transaction.scratch / _ORIGIN).write_text(origin)
    return job.model_copy(update={"model": job.model.model_copy(update={"name": str(folder)})})


def _digest_to_export(checkpoint: Checkpoint, folder: Place, has_begun: bool) -> str | None:
    """The checkpoint's digest, or None if its export is there already."""
    try:
        origin = json.loads((folder / _ORIGIN).read_bytes())
    except (FileNotFoundError, ValueError):
        # A job that was killed while it removed the folder may have left a tombstone.
        origin = {}
    require_version(origin.get("version", VERSION), VERSION, folder)
    if origin and not checkpoint.path.exists():
        return None
    digest = hashlib.sha256((checkpoint.path / MANIFEST).read_bytes()).hexdigest()
    if origin and has_begun and origin["manifest"] != digest:
        raise JobError(
            f"{folder.parent} holds another run: it began from another checkpoint than {checkpoint.path}. "
            "Undo that to carry on, or choose another --out."
        )
    return None if origin.get("manifest") == digest else digest


def _export(checkpoint: Checkpoint, transaction: Transaction, mesh: Mesh) -> None:
    saved = SavedModel(checkpoint)
    if saved.tuning.adapter:
        if mesh.leads:
            saved.save_adapter(transaction.scratch)
        return
    # The values stay in fp32, so that nothing is rounded. The config gives later exports the usual dtype.
    declared = saved.exporter.dtype
    saved.exporter = Exporter(saved.source, saved.job.model.model_copy(update={"export_dtype": "fp32"}))
    tensors = saved.tensors(mesh.rank, mesh.size)
    write_model(saved.exporter, tensors, mesh, transaction, mesh.rank, mesh.size, declared)
