"""The inference loop."""

import time

from stagerun.data.rows import read_rows
from stagerun.loop import garbage
from stagerun.loop.resume import History
from stagerun.loop.setup import Setup
from stagerun.loop.tasks import Scores
from stagerun.loop.watchdog import Watchdog
from stagerun.pipeline.mesh import Mesh
from stagerun.pipeline.runner import Pipeline
from stagerun.spec.job import Job
from stagerun.store.folder import RunFolder
from stagerun.store.record import Record
from stagerun.store.results import write_scores


def score(job: Job, mesh: Mesh, watchdog: Watchdog) -> None:
    setup = Setup(job, mesh, training=False)
    feed, _ = setup.feeds()
    folder = RunFolder(job.out)
    record = Record.of(job, "infer", model=setup.source.digest, data=feed.digest)
    if History(folder, record, mesh, setup.console).earlier:
        return setup.console.say(f"This job has already finished. The results are in {folder.results}")
    stage, _ = setup.load(setup.cut(feed))
    pipeline = Pipeline(stage, mesh, job.parallel.schedule)
    if mesh.leads:
        folder.write_record(record)
        folder.write_config(job)
    scores = []
    start, done, total = time.perf_counter(), 0, feed.tally.tokens
    with garbage.collected_in_step() as collect_garbage:
        for number, batch in enumerate(feed.batches(pipeline.packs_per_round), 1):
            watchdog.allow_step(f"Batch {number}")
            task = Scores()
            pipeline.infer(batch.packs, task)
            gathered = task.collect(mesh)
            scores += gathered if mesh.leads else []
            done += batch.token_count
            rate = done / (time.perf_counter() - start)
            text = f"scored {done:,}/{total:,} tokens  {rate:,.0f} tokens/s"
            setup.console.progress(text, (total - done) / rate, keep=done == total)
            collect_garbage(number)
    watchdog.allow_long("Writing the results")
    if mesh.leads:
        write_scores(folder.results, read_rows(job.data.path), scores, feed.tally.left_out)
    mesh.barrier()
    setup.console.say(f"Done. The results are in {folder.results}")
