"""Ends a run: goes back to its best step, exports that, and records that the run has finished."""

from collections.abc import Iterator

from stagerun.common.errors import JobError
from stagerun.runtime import hardware
from stagerun.spec.keys.train import Goal, Train
from stagerun.store.best import Best
from stagerun.store.checkpoints.format import Checkpoint
from stagerun.store.folder import RunFolder, read_lines
from stagerun.store.record import RunRecord
from stagerun.train.run import Policy, Run


def export_best(run: Run, policy: Policy, record: RunRecord, best: Best | None, step: int) -> int:
    """Returns the step that was exported. It is a collective."""
    mesh, folder, train_step = run.mesh, run.folder, policy.train_step
    run.watchdog.allow_long("The export")
    train_step.make_room_for_export()
    hardware.return_freed_memory()
    if mesh.leads:
        for remark in _closing_remarks(run.job.train, best, folder, record, step, run.steps):
            run.console.say(remark)
    if best and best.step not in (0, step):
        step, checkpoint = best.step, Checkpoint(folder.checkpoint(best.step))
        for damage in filter(None, mesh.gather(checkpoint.damage(mesh.rank, mesh.size))):
            raise JobError(
                f"{checkpoint.path} is the best, and is damaged: {damage}. To export the best of the other "
                "checkpoints, remove it, and run the same command."
            )
        train_step.load_weights(checkpoint)
    if mesh.leads and not run.job.model.lora.merge and folder.merged.is_dir():
        folder.storage.remove(folder.merged)
        run.console.say(f"Notice: {folder.merged} was of an earlier export, and is removed.")
    if mesh.leads:
        folder.seal_logs()
    run.backend.export(policy.model, train_step.own_weights(), folder)
    return step


def _closing_remarks(
    keys: Train, best: Best | None, folder: RunFolder, record: RunRecord, step: int, total: int
) -> Iterator[str]:
    """About which step is exported, where that may come as a surprise."""
    if not best:
        lines = [it for it in read_lines(folder.metrics) if record.is_scored_as_now(it["step"])]
        lowest = Best.among(lines, Goal.of("eval_loss"))
        if lowest.step not in (0, step):
            yield (
                f"Notice: eval_loss was lowest at step {lowest.step}, with {lowest.value:.4f}, and the "
                f"export is of step {step}. train.best=eval_loss keeps the best."
            )
        return
    name = best.goal.metric
    if step < total:
        yield f"Finishing early, at step {step} of {total}: {name} has not improved since step {best.step}."
    if not best.step:
        yield f"Warning: no evaluation gave a finite {name}, so the last step is exported."
        return
    yield f"Exporting step {best.step}, which has the best {name}: {best.value:.4f}."
    if best.at_start is not None and best.beats(best.at_start, best.value):
        yield f"Warning: {name} was better before the first step: {best.at_start:.4f}."
