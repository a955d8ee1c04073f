"""What training and inference need before their first batch.

Every check that needs no weights runs first, so that a bad job fails early.
"""

import datetime
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

from stagerun.common.errors import JobError
from stagerun.data.read.files import at_commits
from stagerun.models.adapters.targets import adapted_in
from stagerun.models.kernels import code_cache
from stagerun.parallel.mesh import Mesh
from stagerun.preflight.data import with_task_of_data
from stagerun.runtime import hardware, identity
from stagerun.runtime.backends.base import AnyFeed, ModelBackend, UserCode
from stagerun.runtime.backends.custom_model import CustomBackend
from stagerun.runtime.backends.transformers_model import TransformersBackend
from stagerun.runtime.default_keys import chosen_keys, describe_chosen, feed_with, with_keys
from stagerun.runtime.initial_model import with_initial_model
from stagerun.runtime.resume import History
from stagerun.spec.job import Job, Kind
from stagerun.spec.model_format import pinned_by, with_model_format
from stagerun.spec.resuming import describe_kept, keys_with_values, with_kept_keys
from stagerun.spec.schema import grammar_of
from stagerun.storage.hub import Commits
from stagerun.store.checkpoints.format import WEIGHTS, Checkpoint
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
        else:
            self.job = with_task_of_data(self.job, self.kind, self.given, lambda _: True)
        job, training = self.job, self.kind == "train"
        if any(self.mesh.gather(self.mesh.comm_device != self.mesh.device)):
            self.console.say("Some ranks share a GPU, or have none, so tensors travel through host memory.")
        code_cache.keep_in(job.data.cache_folder())
        if job.train.deterministic:
            hardware.use_deterministic_kernels()
        if job.infer.schema and job.samples_completions(self.kind):
            # The workers may lack the library that checked it before the queue.
            grammar_of(job.infer.schema)
        named: dict[str, Any] = {
            name: find(f"code.{name}", path)
            for name, path in job.code
            if path and not getattr(self.code, name)
        }
        code = replace(self.code, **named)
        backend = CustomBackend if code.model else TransformersBackend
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
        self.backend: ModelBackend = backend(
            pinned, self.mesh, self.kind, self.console, code, commits, began_with
        )
        self.task = self.backend.task
        self._reference_digests = self.backend.reference_digests()
        self.activation_writer = ActivationWriter(job, self.mesh, self.console)
        self.attempt_log = AttemptLog(job, self.mesh, self.console)
        self.tracker: Any = None
        if training and job.report.tracker in SERVICES:
            require_service(job.report.tracker)
        elif training and job.report.tracker:
            self.tracker = find("report.tracker", job.report.tracker)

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
        if weights := self.backend.weights_digest():
            digests["weights"] = weights
        return digests

    def _code_digests(self) -> dict[str, str]:
        """Of the user's code that can change a result. A data provider's rows have a digest of their own."""
        return {
            f"{key}:{path.rpartition(':')[2]}": digest
            for key, path, _ in self.job.named_code(self.kind)
            if key not in ("code.data", "report.tracker") and ":" in path and (digest := source_digest(path))
        }
