"""What training and inference need before their first batch.

Every check that needs no weights runs first, so that a bad job fails early.
"""

import copy
import datetime
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

from stagerun.common.errors import JobError
from stagerun.data.read.files import at_commits
from stagerun.models.adapters.targets import adapted_in
from stagerun.models.cut.rank_model import RankModel
from stagerun.models.kernels import code_cache
from stagerun.models.quantization.holding import Holder
from stagerun.models.weights.opening import open_source
from stagerun.parallel.mesh import Mesh
from stagerun.parallel.pipeline.runner import Pipeline
from stagerun.planner.layout import why_backward_stays_whole
from stagerun.runtime import hardware, identity
from stagerun.runtime.backends.base import AnyFeed, ModelBackend, UserCode
from stagerun.runtime.backends.custom_model import CustomBackend
from stagerun.runtime.backends.planning import Placement
from stagerun.runtime.backends.transformers_model import TransformersBackend
from stagerun.runtime.default_keys import chosen_keys, describe_chosen, feed_with, with_keys
from stagerun.runtime.initial_model import with_initial_model
from stagerun.runtime.resume import History
from stagerun.spec.job import KEYS, Job, Kind
from stagerun.spec.model_format import pinned_by, with_model_format
from stagerun.spec.reference_model import reference_job
from stagerun.spec.resuming import describe_kept, keys_with_values, with_kept_keys
from stagerun.spec.schema import grammar_of
from stagerun.storage.digests import short_hash
from stagerun.storage.hub import Commits
from stagerun.store.checkpoint import WEIGHTS, Checkpoint
from stagerun.store.folder import RunFolder
from stagerun.store.record import Resolved, RunRecord
from stagerun.telemetry.activation_writer import ActivationWriter
from stagerun.telemetry.attempt_log import AttemptLog
from stagerun.telemetry.console import Console
from stagerun.user_code.lookup import SERVICES, find, require_service, source_digest


@dataclass
class Setup:
    job: Job
    mesh: Mesh
    kind: Kind
    code: UserCode
    given: Collection[str] = ()
    """The keys that the command has set. A resumed run keeps its own values for the others."""

    def __post_init__(self) -> None:
        self.console = Console(self.mesh.leads)
        # Only the lock's holder looks, so that all ranks act on one view.
        self._earlier = earlier = self.mesh.from_leader(RunFolder(self.job.out).earlier_run)
        if earlier:
            asked, self.job = self.job, with_kept_keys(self.job, self.given, earlier.keys)
            if self.job != asked:
                self.console.say(describe_kept(asked, self.job))
        job, training = self.job, self.kind == "train"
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
        recorded = earlier.commits if earlier else {}
        self._commits = commits = Commits(recorded, self.mesh.from_leader, prefer_cached=recorded is None)
        self.console.say(f"Opening {job.model.name or job.code.model}, and the data.")
        if not (earlier or code.model):
            self.job = job = with_model_format(
                job, self.kind, self.given, pinned_by(commits), self.console.say
            )
        pinned = job.model_copy(update={"data": at_commits(job.data, commits, training)})
        pinned = with_initial_model(pinned, bool(earlier), self.mesh, self.console)
        began_with = self.mesh.from_leader(self._began_with)
        self.backend: ModelBackend = kind(
            pinned, self.mesh, training, self.console, code, commits, began_with
        )
        self.task = self.backend.task
        self._reference_digests = self._check_reference() if job.has_another_reference(self.kind) else {}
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
        feed, held_out = self.backend.feeds(began)
        if self.kind == "train":
            chosen = self._choose_keys(feed)
            feed, held_out = feed_with(feed, chosen), held_out and feed_with(held_out, chosen)
        record = RunRecord.of(self.job, self.kind)
        record.began, record.commits = began, self._commits.used
        record.digests, record.resolved = self._digests(feed, held_out), self.backend.resolved
        record.keys = record.resolved.filled(record.keys)
        record.resolved.code = mesh.from_leader(self._code_digests)
        if earlier:
            earlier.require_same(record, folder.path)
            record.id, record.scorings = earlier.id, earlier.scorings
            record.former_bests = earlier.former_bests
            if "input" in record.digests.keys() - earlier.digests.keys():
                if self.kind == "infer":
                    mesh.from_leader(lambda: identity.require_rows_of_results(feed, folder))
                elif "tokens" in earlier.unlike(record):
                    mesh.from_leader(lambda: identity.require_untouched(feed, folder))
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
        if self.job.train.reference not in (None, self.job.model.name):
            # It scores this job's tokens, so of its own format only NF4 applies.
            job = with_model_format(job, "infer", KEYS.keys() - {"model.quantize"}, pinned_by(self._commits))
        stages = job.parallel.model_copy(update={"pp": self.mesh.pipeline_size})
        other.job, other.kind = job.model_copy(update={"parallel": stages}), "infer"
        assert isinstance(self.backend, TransformersBackend)
        other.backend = TransformersBackend(
            other.job, self.mesh, False, self.console, UserCode(), self._commits, self.backend.began_with
        )
        if not self.job.train.reference:
            # It stands for the model as the run began, in which what trains was not quantized.
            other.backend.keep_plain(self.backend.kept_plain)
        other.backend.pin_weights()
        return other

    def _choose_keys(self, feed: AnyFeed) -> dict[str, Any]:
        """From here on the job has a value for each, which its run records and keeps."""
        has_value = keys_with_values(self.given, self._earlier.keys if self._earlier else ())
        if chosen := chosen_keys(self.backend.job, feed, has_value):
            self.console.say(describe_chosen(chosen))
            self.job, self.backend.job = with_keys(self.job, chosen), with_keys(self.backend.job, chosen)
            self.attempt_log.job = self.job
        return chosen

    def _began_with(self) -> Resolved:
        if not self._earlier:
            return Resolved()
        resolved = self._earlier.resolved
        if resolved.adapted is None and self.job.model.lora.rank:
            # If the record does not name the adapted modules, a checkpoint's tensors do.
            saved = reversed(Checkpoint.all_in(RunFolder(self.job.out).checkpoints))
            if whole := next((it for it in saved if not it.damage()), None):
                return resolved.model_copy(update={"adapted": adapted_in(whole.meta_tensors(WEIGHTS))})
        return resolved

    def _digests(self, feed: AnyFeed, held_out: AnyFeed | None) -> dict[str, str]:
        job, of_data = self.job, feed.digests(self.kind == "train")
        if held_out:
            own = held_out.digests(training=True)
            of_data["held_out"] = own.get("tokens") or own["samples"]
        if any(it != of_data for it in self.mesh.gather(of_data)):
            raise JobError(f"The ranks see different rows in {job.code.data or job.data.path or 'data.mix'}.")
        digests = {"model": self.backend.digest} | self._reference_digests | of_data
        if len(set(self.mesh.gather(digests["model"]))) > 1:
            raise JobError(f"The ranks see different models in {job.model.name}.")
        if weights := self.backend.pin_weights():
            digests["weights"] = weights
        return digests

    def _code_digests(self) -> dict[str, str]:
        """A data provider needs none, since its rows have one."""
        job = self.job
        named = [("code.model", job.code.model), ("code.task", job.code.task)]
        named += [(f"packing.{name}", path) for name, path in job.packing if name != "state"]
        if self.kind == "train":
            named.append(("train.eval_metric", job.train.eval_metric))
            named += [("rl.rewards", path) for path in job.rl.reward_paths]
        return {
            f"{key}:{path.rpartition(':')[2]}": digest
            for key, path in named
            if path and ":" in path and (digest := source_digest(path))
        }

    def _check_reference(self) -> dict[str, str]:
        """Returns its digests."""
        assert isinstance(self.backend, TransformersBackend)
        reference = open_source(reference_job(self.backend.job), self._commits)
        if reference.tokenizer.get_vocab() != self.backend.source.tokenizer.get_vocab():
            raise JobError(
                f"train.reference: {self.job.train.reference} has other tokens than {self.job.model.name}. "
                "Choose a model with the same tokenizer."
            )
        return {
            "reference": short_hash([reference.digest, reference.repo.commit]),
            "reference_weights": reference.weights_digest(self.backend.hash_files),
        }

    def tune_allocator(self, placement: Placement, rank_model: RankModel) -> None:
        """Once all is loaded."""
        recomputes = (
            self.job.parallel.recompute or placement.layout.memory_options_of(self.mesh.stage).recomputed
        )
        unpacks = any(isinstance(module, Holder) for module in rank_model.modules())
        hardware.keep_freed_memory(bool(rank_model.sharded or recomputes), placement.is_tight, unpacks)
