"""Estimates the KL divergence of a step, against which KTO measures each completion's gain or loss.

The estimate takes each prompt with the completion of another row of the same step.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from stagerun.data.corpus import Corpus
from stagerun.data.samples import EMPTY, Pack, Sample, join, split
from stagerun.tasks.base import REFERENCE
from stagerun.tasks.kto.task import KL
from stagerun.train.hooks import TrainHooks
from stagerun.train.reference import document_sums, token_logprobs
from stagerun.train.run import Policy, Run

# The paper advises that the weighted desirable examples are 1 to 4/3 times the undesirable ones.
_MOST_IMBALANCE = 1.5


class KtoHooks(TrainHooks):
    needs_whole_steps = True

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        sets = [it.rows for it in run.feed.sets().values()]
        self._has_warned = False
        self._limit = min(it.fit.limit for it in sets)
        if all(isinstance(it, Corpus) for it in sets):
            self._warn_of_imbalance(sets)

    def reference_packs(self, packs: Sequence[Pack]) -> Sequence[Pack]:
        return [*packs, *self._mismatched_packs(packs)]

    def prepare(self, packs: Sequence[Pack], policy: Policy) -> list[Pack]:
        kl = self._estimate_kl(self._mismatched_packs(packs), policy)
        return [
            replace(it, fields={**it.fields, KL: np.full(len(it.lengths), kl)})
            for it in super().prepare(packs, policy)
        ]

    def _estimate_kl(self, mismatched: list[Pack], policy: Policy) -> float:
        if not mismatched:
            if not self._has_warned:
                self._has_warned = True
                self.run.console.say(
                    "Warning: a batch has only one prompt, so its KL estimate is 0. If that is common, raise "
                    "train.microbatches, or shuffle the data."
                )
            return 0.0
        packs = super().prepare(mismatched, policy)
        ratios = [
            document_sums(pack, own) - pack.fields[REFERENCE]
            for pack, own in zip(packs, token_logprobs(packs, policy.model, self.run.mesh), strict=True)
            if len(pack)
        ]
        return np.concatenate(ratios).mean().clip(min=0)

    def _mismatched_packs(self, packs: Sequence[Pack]) -> list[Pack]:
        # Sorted, so that the estimate does not depend on how the rows were packed.
        documents = sorted((it for pack in packs for it in split(pack)), key=lambda it: it.row)
        budget, room, chosen = self.run.job.data.micro_tokens, 0, list[list[Sample]]()
        for sample in _mismatched(documents, min(budget, self._limit)):
            if len(sample) > room:
                chosen.append([])
                room = budget
            chosen[-1].append(sample)
            room -= len(sample)
        # Each count of packs has a schedule with buffers of its own, so only a few counts may occur.
        return [*map(join, chosen), *[EMPTY] * (-len(chosen) % len(packs))]

    def _warn_of_imbalance(self, sets: list[Corpus]) -> None:
        keys, counts = self.run.job.train, np.zeros(2, int)
        for corpus in sets:
            rows, labels = corpus.rows(), corpus.stored.fields
            # A pair has no label, and gives one completion of each kind.
            counts += len(rows) if labels is None else np.bincount(labels[rows].astype(int), minlength=2)
        bad, good = counts * (keys.undesirable_weight, keys.desirable_weight)
        if not counts.all():
            kind = "desirable" if counts[1] else "undesirable"
            self.run.console.say(f"Warning: all completions are {kind}. KTO learns best from both kinds.")
        elif max(bad / good, good / bad) > _MOST_IMBALANCE:
            key = "undesirable" if bad < good else "desirable"
            weight = getattr(keys, f"{key}_weight") * max(bad / good, good / bad)
            self.run.console.say(
                f"Warning: {counts[1]:,} completions are desirable, and {counts[0]:,} are not. "
                f"train.{key}_weight={float(f'{weight:.2g}'):g} would balance them."
            )


def _mismatched(documents: list[Sample], limit: int) -> Iterator[Sample]:
    """Each prompt with the completion of another. None is used twice, so neither label is favoured."""
    by_prompt = defaultdict(list)
    for document in documents:
        by_prompt[document.identities[: document.labelled.argmax()].tobytes()].append(document)
    ordered = [(prompt, it) for prompt, own in by_prompt.items() for it in own]
    shift = max(map(len, by_prompt.values()))
    for index, (prompt, own) in enumerate(ordered):
        other_prompt, other = ordered[index - shift]
        if other_prompt != prompt:
            start, other_start = own.labelled.argmax(), other.labelled.argmax()
            tokens = np.append(own.tokens[:start], other.tokens[other_start:])
            labelled = np.append(own.labelled[:start], other.labelled[other_start:])
            mismatched = Sample(tokens, labelled, own.row, images=own.part(0, int(start)).images)
            # It must fit wherever the row itself does.
            yield mismatched.part(0, max(limit, len(own)))
