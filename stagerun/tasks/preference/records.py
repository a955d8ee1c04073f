"""The reference model's log-probability of each document, which is computed ahead of training."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from stagerun.common.errors import JobError
from stagerun.data.samples import Pack
from stagerun.runtime.backends.base import LoadedModel
from stagerun.runtime.resume import History
from stagerun.storage.digests import short_hash
from stagerun.store.reference import Logprobs, append_logprobs, open_logprobs
from stagerun.tasks.base import REFERENCE
from stagerun.train.reference import document_sums, token_logprobs
from stagerun.train.run import Run


class SummedLogprobs:
    """It is the `Records` of the reference's pass. Every rank holds them all."""

    def __init__(self, run: Run, history: History) -> None:
        reference = run.job.task("train").reference()
        assert reference
        self._run, self._documents, self._unit = run, reference.documents, reference.unit
        model = _model_digest(run, history)
        is_unchanged = bool(history.earlier and not history.precision_change)
        self._known = run.mesh.from_leader(
            lambda: open_logprobs(run.folder.reference, model, self._documents, is_unchanged)
        )

    def __contains__(self, digest: bytes) -> bool:
        return digest in self._known

    def announce(self, missing: Mapping[bytes, int]) -> None:
        self._run.console.say(
            f"Computing the reference's log-probabilities of {len(missing):,} {self._unit}."
        )

    def score(
        self, packs: Sequence[Pack], wanted: Sequence[Sequence[bytes | None]], model: LoadedModel
    ) -> None:
        run, new = self._run, Logprobs()
        for pack, digests, own in zip(packs, wanted, token_logprobs(packs, model, run.mesh), strict=True):
            sums = document_sums(pack, own).reshape(-1, self._documents).tolist()
            new |= {digest: tuple(record) for digest, record in zip(digests, sums, strict=True) if digest}
        # A stored NaN would outlast the fix of its cause.
        if run.job.train.nonfinite == "stop" and not math.isfinite(sum(map(sum, new.values()))):
            raise JobError(
                f"The reference model's log-probabilities are not finite, in a round of {len(packs)} packs. "
                "Try model.precision=fp32. To pass over such steps, set train.nonfinite=skip."
            )
        if run.mesh.leads:
            append_logprobs(run.folder.reference, new)
        self._known |= new

    def annotated(self, packs: Sequence[Pack], _: LoadedModel) -> list[Pack]:
        sums = (np.ravel([self._known[digest] for digest in it.digests(self._documents)]) for it in packs)
        return [
            replace(pack, fields={**pack.fields, REFERENCE: own}) if len(pack) else pack
            for pack, own in zip(packs, sums, strict=True)
        ]


def _model_digest(run: Run, history: History) -> str:
    """A job that fails before its first step has no claim on the folder, so the file says whose it is."""
    record, keys = history.record, run.backend.job.model
    weights = [record.digests.get(name) for name in ("model", "weights", "reference_weights")]
    plain = [record.resolved.quantized, keys.unfreeze] if keys.quantize != "none" else None
    tokens = [keys.new_tokens, keys.new_special_tokens]
    return short_hash([weights, record.resolved.precision, keys.quantize, plain, tokens, keys.init])
