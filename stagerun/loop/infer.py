"""The inference loop."""

import time

from stagerun.data.batches import prepared_ahead
from stagerun.data.corpus import Corpus
from stagerun.data.shapes import open_rows
from stagerun.loop import garbage
from stagerun.loop.setup import Setup
from stagerun.loop.tasks import Scores
from stagerun.loop.watchdog import Watchdog
from stagerun.pipeline.runner import Pipeline
from stagerun.store.results import write_scores


def score(setup: Setup, watchdog: Watchdog) -> None:
    feed, _, history = setup.open()
    job, mesh, folder, corpus = setup.job, setup.mesh, history.folder, feed.rows
    assert isinstance(corpus, Corpus)
    if history.earlier:
        return setup.console.say(f"This job has already finished. The results are in {folder.results}")
    stage, _ = setup.load(setup.cut(feed))
    pipeline = Pipeline(stage, mesh, job.parallel.schedule)
    if mesh.leads:
        folder.write_record(history.record)
        folder.write_config(job)
    scores = []
    start, done, total = time.perf_counter(), 0, corpus.tally.tokens
    coming = feed.batches(pipeline.packs_per_round)
    with prepared_ahead(coming) as batches, garbage.collected_in_step() as collect_garbage:
        for number, batch in enumerate(batches, 1):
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
        rows = open_rows(corpus.files, job.data)[0].rows()
        write_scores(folder.results, rows, scores, lambda row: corpus.fit.why_left_out(corpus[row]))
    mesh.barrier()
    setup.console.say(f"Done. The results are in {folder.results}")
