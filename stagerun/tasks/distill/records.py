"""The soft labels of a training job: from its own teacher's pass, and from those in distill.teacher_pass."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from stagerun.common.errors import AgreedError, JobError
from stagerun.data.samples import Pack
from stagerun.runtime.backends.base import LoadedModel
from stagerun.runtime.resume import History
from stagerun.spec.key_rules import split_list
from stagerun.storage.places import Place
from stagerun.store.folder import RunFolder
from stagerun.store.teacher_pass import Shard, TeacherPass, read_shard, shard_names, write_shard
from stagerun.tasks.distill.stored import about_pass, check_passes, require_serves, size_of_pass
from stagerun.train.reference import outputs_of
from stagerun.train.run import Run


@dataclass(frozen=True, eq=False)
class Taught(Pack):
    soft_labels: np.ndarray

    @property
    def targets(self) -> np.ndarray:
        return np.hstack([self.tokens[self.labelled, None], self.soft_labels], dtype=np.float32)


class SoftLabels:
    """It is the `Records` of the teacher's pass. Making it reads every stored record once, to check it."""

    def __init__(self, run: Run, _: History) -> None:
        self._run, self._keys, self._pass = run, run.job.distill, TeacherPass()
        self._folder, self._given = run.folder.teacher_pass, split_list(self._keys.teacher_pass)
        teacher = run.backend.reference_source
        self._about = teacher and about_pass(teacher, run.job, self._keys.quantize)
        run.watchdog.allow_long("Checking the teacher's pass")
        self._open_given()
        self._open_own()

    def __contains__(self, digest: bytes) -> bool:
        return digest in self._pass

    def announce(self, missing: Mapping[bytes, int]) -> None:
        run, keys = self._run, self._keys
        if not keys.teacher:
            raise JobError(
                f"distill.teacher_pass lacks {len(missing):,} of this job's rows. It was made from other "
                "tokens, or is unfinished or damaged. Make it with this job's data keys and with "
                f"distill.student={run.job.model.name}, and for any held-out rows too. "
                "Or set distill.teacher, to compute what it lacks."
            )
        labels = sum(missing.values())
        run.console.say(
            f"The teacher scores {len(missing):,} rows, with {labels:,} labelled tokens. That takes "
            f"{size_of_pass(run.job, labels, run.backend.source)} in {self._folder}"
        )

    def score(
        self, packs: Sequence[Pack], wanted: Sequence[Sequence[bytes | None]], model: LoadedModel
    ) -> None:
        """Each replica's last stage writes what it has computed, so no soft label crosses a link."""
        assert self._about
        found, is_finite = dict[bytes, np.ndarray](), True
        for number, outputs in outputs_of(packs, model).items():
            pack = packs[number]
            parts = np.split(outputs, np.cumsum(pack.labels_of_documents)[:-1])
            found |= {digest: it for digest, it in zip(wanted[number], parts, strict=True) if digest}
            is_finite &= bool(np.isfinite(outputs).all())
        shards = [write_shard(self._folder, self._about, found)] if found and is_finite else []
        everyones = self._run.mesh.gather((shards, is_finite))
        if not all(is_finite for _, is_finite in everyones):
            raise JobError(
                "The teacher's output is not finite. Try model.precision=fp32, or no distill.quantize."
            )
        self._pass.add(self._folder, (it for own, _ in everyones for it in own))

    def annotated(self, packs: Sequence[Pack], model: LoadedModel) -> list[Pack]:
        """Only the rank that runs a pack's head reads its soft labels."""
        mesh, packs, fault = self._run.mesh, list(packs), ""
        own = range(mesh.data_replica, len(packs), mesh.data_replicas) if model.rank_model.is_last else ()
        try:
            found = iter(self._pass.read([it for at in own for it in packs[at].digests()], self._keys.top_k))
            for at in (it for it in own if len(packs[it])):
                labels = np.concatenate(list(itertools.islice(found, len(packs[at].lengths))))
                packs[at] = Taught.of(packs[at], soft_labels=labels)
        except (JobError, FileNotFoundError) as error:
            fault = str(error)
        if any(failed for [failed] in mesh.gather_numbers([bool(fault)])):
            raise AgreedError(next(filter(None, mesh.gather(fault))))
        return packs

    def _open_given(self) -> None:
        run, first = self._run, self._about
        run.on_leader(lambda: check_passes(run.job, self._given))
        for name in self._given:
            shards = list(filter(None, self._checked(folder := RunFolder(name).teacher_pass).values()))
            for about in dict.fromkeys(it.header.about for it in shards):
                require_serves(about, name, run.job)
                if about.tokenizer != run.backend.source.tokens_digest:
                    raise JobError(
                        f"distill.teacher_pass: {name} was made with {about.teacher}, which has another "
                        f"tokenizer than {run.job.model.name}."
                    )
                if about.digest != (first := first or about).digest:
                    raise JobError(
                        f"distill.teacher_pass: {name} was made with {about.teacher}, and this job's "
                        f"teacher is {first.teacher}. Give all the rows one teacher, quantized alike."
                    )
                run.console.say(f"{name} has the pass of {about.teacher}, with {about.top_k} tokens a label.")
            self._pass.add(folder, shards)

    def _open_own(self) -> None:
        """What other keys or another teacher have left is deleted."""
        if not (about := self._about):
            return
        found = self._checked(self._folder)
        usable = {name: it for name, it in found.items() if it and it.header.about.gives_same_labels(about)}
        if damaged := sum(not it or len(it.digests) < it.header.records for it in found.values()):
            self._run.console.say(f"Warning: {damaged:,} of the files in {self._folder} are damaged.")
        for name in found.keys() - usable.keys() if self._run.mesh.leads else ():
            self._run.folder.storage.remove(self._folder / name)
        self._pass.add(self._folder, usable.values())

    def _checked(self, folder: Place) -> dict[str, Shard | None]:
        """The ranks divide the files among themselves."""
        mesh = self._run.mesh
        names = mesh.from_leader(lambda: shard_names(folder))
        shares = mesh.gather({name: read_shard(folder / name) for name in names[mesh.rank :: mesh.size]})
        return dict(sorted(it for share in shares for it in share.items()))
