"""The inference loop."""

import time

from stagerun.data.batches import batches
from stagerun.data.rows import read_rows
from stagerun.loop import garbage
from stagerun.loop.setup import Setup
from stagerun.loop.tasks import Scores
from stagerun.pipeline.mesh import Mesh
from stagerun.pipeline.runner import Pipeline
from stagerun.spec.job import Job
from stagerun.store.folder import RunFolder
from stagerun.store.results import write_scores


def score(job: Job, mesh: Mesh) -> None:
    setup = Setup(job, mesh, training=False)
    corpus = setup.corpus(job.data.path).with_labels()
    stage, _ = setup.load(setup.cut(corpus))
    pipeline = Pipeline(stage, mesh, job.parallel.schedule)
    folder = RunFolder(job.out)
    if mesh.leads:
        folder.create(job)
    scores = []
    start, done = time.perf_counter(), 0
    with garbage.collected_in_step() as collect_garbage:
        for number, batch in enumerate(batches(corpus, job.data, pipeline.packs_per_round), 1):
            task = Scores()
            pipeline.infer(batch.packs, task)
            gathered = task.collect(mesh)
            scores += gathered if mesh.leads else []
            done += batch.token_count
            rate = done / (time.perf_counter() - start)
            left = corpus.token_count - done
            text = f"scored {done:,}/{corpus.token_count:,} tokens  {rate:,.0f} tokens/s"
            setup.console.progress(text, left / rate, keep=not left)
            collect_garbage(number)
    if mesh.leads:
        write_scores(folder.results, read_rows(job.data.path), scores, corpus.left_out)
    mesh.barrier()
    setup.console.say(f"Done. The results are in {folder.results}")
