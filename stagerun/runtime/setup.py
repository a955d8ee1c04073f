"""What training and inference need before their first batch.

Every check that needs no weights runs first, so that a bad job fails early.
"""

import copy
import datetime
from dataclasses import dataclass, replace
from typing import Any

from stagerun.data.encode import encoder
from stagerun.data.read.files import at_commits
from stagerun.errors import JobError, require_version
from stagerun.filesystem.digests import short_hash
from stagerun.hub import Commits
from stagerun.models.cut.rank_model import RankModel
from stagerun.models.kernels import code_cache
from stagerun.models.quantization.holding import Holder
from stagerun.models.weights.opening import open_source
from stagerun.parallel.mesh import Mesh
from stagerun.parallel.pipeline.runner import Pipeline
from stagerun.parallel.planner.layout import why_backward_stays_whole
from stagerun.runtime import hardware
from stagerun.runtime.backends.base import AnyFeed, ModelBackend, UserCode
from stagerun.runtime.backends.custom_model import CustomBackend
from stagerun.runtime.backends.planning import Placement
from stagerun.runtime.backends.transformers_model import TransformersBackend
from stagerun.runtime.initial_model import with_initial_model
from stagerun.runtime.resume import History
from stagerun.spec.job import Job, Kind
from stagerun.spec.reference_model import reference_job
from stagerun.spec.schema import grammar_of
from stagerun.store.folder import RunFolder
from stagerun.store.record import MODEL_RULES, RunRecord
from stagerun.telemetry.activation_writer import ActivationWriter
from stagerun.telemetry.attempt_log import AttemptLog
from stagerun.telemetry.console import Console
from stagerun.user_code import SERVICES, find, require_service


@dataclass
class Setup:
    job: Job
    mesh: Mesh
    kind: Kind
    code: UserCode

    def __post_init__(self) -> None:
        job, training = self.job, self.kind == "train"
        self.console = Console(self.mesh.leads)
        if any(self.mesh.gather(self.mesh.comm_device != self.mesh.device)):
            self.console.say("Some ranks share a GPU, or have none, so tensors travel through host memory.")
        code_cache.keep_in(job.data.cache_folder())
        if job.train.deterministic:
            hardware.use_deterministic_kernels()
        if job.infer.schema and job.draws_replies(self.kind):
            # The workers may lack the library that checked it before the queue.
            grammar_of(job.infer.schema)
        named: dict[str, Any] = {
            name: find(f"code.{name}", path)
            for name, path in job.code
            if path and not getattr(self.code, name)
        }
        code = replace(self.code, **named)
        kind = CustomBackend if code.model else TransformersBackend
        # Only the lock's holder looks, so that all ranks act on one view.
        self._earlier = earlier = self.mesh.from_leader(RunFolder(job.out).earlier_run)
        recorded = earlier.commits if earlier else {}
        self._commits = commits = Commits(recorded, self.mesh.from_leader, prefer_cached=recorded is None)
        self.console.say(f"Opening {job.model.name or job.code.model}, and the data.")
        pinned = job.model_copy(update={"data": at_commits(job.data, commits, training)})
        pinned = with_initial_model(pinned, bool(earlier), self.mesh, self.console)
        rules = earlier.model_rules if earlier else MODEL_RULES
        require_version(rules, MODEL_RULES, f"The model of the run in {job.out}")
        self.backend: ModelBackend = kind(pinned, self.mesh, training, self.console, code, commits, rules)
        self.task = self.backend.task
        self._reference_digest = self._check_reference() if job.has_another_reference(self.kind) else ""
        self.activation_writer = ActivationWriter(job, self.mesh, self.console)
        self.attempt_log = AttemptLog(job, self.mesh, self.console)
        self.tracker: Any = None
        self.eval_metric: Any = None
        if training and job.report.tracker in SERVICES:
            require_service(job.report.tracker)
        elif training and job.report.tracker:
            self.tracker = find("report.tracker", job.report.tracker)
        if training and job.train.eval_metric:
            self.eval_metric = find("train.eval_metric", job.train.eval_metric)

    def open(self) -> tuple[AnyFeed, AnyFeed | None, History]:
        """The job's rows, those that it evaluates on, and what its folder holds of it so far."""
        folder, mesh, earlier = RunFolder(self.job.out), self.mesh, self._earlier
        mesh.from_leader(folder.remove_drafts)
        began = earlier.began if earlier else mesh.from_leader(datetime.date.today)
        tokenizing = earlier.tokenizing if earlier else encoder.VERSION
        require_version(tokenizing, encoder.VERSION, f"The tokenizing of the run in {folder.path}")
        feed, held_out = self.backend.feeds(began, tokenizing)
        digests = {"model": self.backend.digest, "data": feed.digest(self.kind == "train")}
        if len(set(mesh.gather(digests["data"]))) > 1:
            raise JobError(
                f"The ranks see different rows in {self.job.code.data or self.job.data.path or 'data.mix'}."
            )
        if len(set(mesh.gather(digests["model"]))) > 1:
            raise JobError(f"The ranks see different models in {self.job.model.name}.")
        if weights := self.backend.pin_weights():
            digests["weights"] = weights
        if self.job.task_name(self.kind) == "dpo":
            digests["reference"] = self._reference_digest
        record = RunRecord.of(self.job, self.kind).model_copy(update={"digests": digests, "began": began})
        record.commits = self._commits.used
        record.tokenizing, record.model_rules = tokenizing, self.backend.model_rules
        if earlier:
            earlier.require_same(record, folder.path)
            record.id, record.best_from = earlier.id, earlier.best_from
        return feed, held_out, History(folder, record, earlier, mesh, self.console)

    def load(
        self, placement: Placement, feed: AnyFeed, resuming: bool = False, steps: int | None = None
    ) -> tuple[RankModel, Pipeline]:
        layout = placement.layout
        schedule, obstacle = layout.schedule, why_backward_stays_whole(self.backend.job, layout)
        self.mesh.arrange(layout.order)
        if self.kind == "train" and self.mesh.pipeline_size > 1:
            reason = f" ({layout.reason})" if layout.reason else ""
            self.console.say(f"Schedule: {schedule.name}{reason}")
        if schedule.splits_backward and obstacle:
            self.console.say(
                f"Warning: with {obstacle}, {schedule.name} cannot split its backward passes, so it gains "
                "nothing over interleaved_1f1b, and may be slower."
            )
        hardware.return_freed_memory()
        rank_model = self.backend.build(layout, feed, resuming, steps)
        self.mesh.barrier()
        compresses = self.job.parallel.compress == "int8"
        return rank_model, Pipeline(
            rank_model, self.mesh, schedule, not obstacle, layout.through_host, compresses
        )

    def for_reference(self) -> "Setup":
        """For scoring with DPO's reference model, on the same ranks."""
        job, other = reference_job(self.backend.job), copy.copy(self)
        stages = job.parallel.model_copy(update={"pp": self.mesh.pipeline_size})
        other.job, other.kind = job.model_copy(update={"parallel": stages}), "infer"
        rules = self.backend.model_rules
        other.backend = TransformersBackend(
            other.job, self.mesh, False, self.console, UserCode(), self._commits, rules
        )
        other.backend.pin_weights()
        return other

    def _check_reference(self) -> str:
        """Returns its digest."""
        assert isinstance(self.backend, TransformersBackend)
        reference = open_source(reference_job(self.backend.job), self._commits)
        if reference.tokenizer.get_vocab() != self.backend.source.tokenizer.get_vocab():
            raise JobError(
                f"train.reference: {self.job.train.reference} has other tokens than {self.job.model.name}. "
                "Choose a model with the same tokenizer."
            )
        return short_hash([reference.digest, reference.repo.commit])

    def tune_allocator(self, placement: Placement, rank_model: RankModel) -> None:
        """Once all is loaded."""
        recomputes = self.job.parallel.recompute or placement.layout.savings_of(self.mesh.stage).recomputed
        unpacks = any(isinstance(module, Holder) for module in rank_model.modules())
        hardware.keep_freed_memory(bool(rank_model.sharded or recomputes), placement.is_tight, unpacks)
