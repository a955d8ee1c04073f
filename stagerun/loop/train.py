"""The training loop."""

import itertools

from stagerun.data.batches import Batch, batches
from stagerun.data.corpus import Corpus
from stagerun.loop import garbage
from stagerun.loop.meter import Meter
from stagerun.loop.optimizer import Optimizer, learning_rate
from stagerun.loop.setup import Setup
from stagerun.loop.tasks import MeanLoss
from stagerun.models.export import Exporter
from stagerun.pipeline.gradients import global_norm, sum_gradients
from stagerun.pipeline.mesh import Mesh
from stagerun.pipeline.runner import Pipeline
from stagerun.spec.job import Job
from stagerun.store.folder import RunFolder
from stagerun.store.model import export_model


class Trainer:
    def __init__(self, job: Job, mesh: Mesh) -> None:
        self.job, self.mesh = job, mesh
        self.folder = RunFolder(job.out)
        setup = Setup(job, mesh, training=True)
        self.console = setup.console
        self.corpus = setup.corpus(job.data.path).with_labels()
        self.held_out = setup.corpus(job.data.eval_path).with_labels() if job.data.eval_path else None
        self.exporter = Exporter(setup.source, job.model)
        self.stage, masters = setup.load(setup.cut(self.corpus))
        self.pipeline = Pipeline(self.stage, mesh, job.parallel.schedule)
        self.optimizer = Optimizer(self.stage, masters, job.train)

    def run(self) -> None:
        job, train = self.job, self.job.train
        seed = train.seed if job.data.shuffle else None
        total = train.steps or sum(
            1 for _ in batches(self.corpus, job.data, train.microbatches, seed, train.epochs)
        )
        stream = batches(self.corpus, job.data, train.microbatches, seed, epochs=None)
        if self.mesh.leads:
            self.folder.create(job)
        meter = Meter(self.mesh, self.folder, self.console, total)
        with garbage.collected_in_step() as collect_garbage:
            for step, batch in enumerate(itertools.islice(stream, total), 1):
                figures = self.step(batch, step, learning_rate(train, step, total))
                if self.held_out and (step == total or (train.eval_every and step % train.eval_every == 0)):
                    figures["eval_loss"] = self.evaluate(self.held_out)
                meter.record(step, batch.token_count, figures)
                collect_garbage(step)
        export_model(self.exporter, self.stage, self.optimizer.masters, self.mesh, self.folder.model)
        self.console.say(
            f"Done. The model is in {self.folder.model}, and the metrics in {self.folder.metrics}"
        )

    def step(self, batch: Batch, step: int, lr: float) -> dict[str, float]:
        loss = MeanLoss(batch.label_count)
        self.pipeline.train(batch.packs, loss, dropout_key=(self.job.train.seed, step))
        gradients = sum_gradients(self.stage, self.mesh)
        norm = global_norm(gradients, self.stage, self.mesh)
        self.optimizer.step(gradients, norm, lr)
        return {"loss": loss.total(self.mesh), "grad_norm": norm, "lr": lr}

    def evaluate(self, corpus: Corpus) -> float:
        loss = MeanLoss(corpus.label_count)
        for batch in batches(corpus, self.job.data, self.pipeline.packs_per_round):
            self.pipeline.infer(batch.packs, loss)
        return loss.total(self.mesh)
