"""The inference loop."""

import time

from stagerun.data.batches import prepared_ahead
from stagerun.loop import garbage
from stagerun.loop.setup import Setup
from stagerun.loop.tasks import Microbatches, Results
from stagerun.loop.watchdog import Watchdog
from stagerun.store.results import write_results


def infer(setup: Setup, watchdog: Watchdog) -> None:
    feed, _, history = setup.open()
    mesh, folder, unit = setup.mesh, history.folder, setup.subject.unit
    if history.earlier:
        setup.console.say(f"This job has already finished. The results are in {folder.results}")
        if setup.job.code.model:
            setup.console.say(
                "Warning: if the weights of code.model have changed since, choose another --out."
            )
        return history.announce_ignored()
    share, pipeline = setup.load(setup.subject.layout(feed), feed)
    if mesh.leads:
        folder.write_record(history.record)
        folder.write_config(setup.job)
    found = []
    start, done, total = time.perf_counter(), 0, feed.size
    coming = feed.batches(pipeline.packs_per_round)
    with prepared_ahead(coming) as batches, garbage.collected_in_step() as collect_garbage:
        for number, batch in enumerate(batches, 1):
            watchdog.allow_step(f"Batch {number}")
            microbatches = Microbatches(batch, feed.contents, setup.subject.inputs)
            results = Results(setup.task, microbatches)
            pipeline.infer(microbatches.works(), results)
            gathered = results.collect(mesh)
            found += gathered if mesh.leads else []
            done += batch.token_count
            rate = done / (time.perf_counter() - start)
            text = f"{done:,}/{total:,} {unit}  {rate:,.0f} {unit}/s"
            setup.console.progress(text, max(0, total - done) / rate, keep=done == total)
            collect_garbage(number)
    watchdog.allow_long("Writing the results")
    if mesh.leads:
        write_results(folder.results, feed.inputs(), found, feed.why_left_out)
    mesh.barrier()
    if share.is_last and mesh.replica == 0:
        setup.task.finalize(folder.path)
    mesh.barrier()
    setup.console.say(f"Done. The results are in {folder.results}")
