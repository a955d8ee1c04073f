"""Packs a step's sampled completions, so that those of a group share their prompt."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from stagerun.data.images.image import Images
from stagerun.data.prefixes import REPEAT_COST
from stagerun.data.samples import EMPTY, Pack, Sample, join, split
from stagerun.spec.job import Job

Group = Sequence[Sample]
"""Completions, each after the same prompt. Only their own tokens have labels."""


@dataclass(frozen=True, eq=False)
class Rollouts(Pack):
    tokens_passed_over: int = 0
    """Of the step's completions that need no pass, and still count in its mean. Its first pack has them."""
    sampling_logprobs: list[Any] = field(default_factory=list)
    """The loss keeps its first update's here, since those are of the weights that sampled."""

    @cached_property
    def advantages_of_labels(self) -> np.ndarray:
        return np.repeat(self.fields["advantage"], [it.labelled.sum() for it in split(self)])


def rollout(
    row: int,
    prompt: Sequence[int],
    completion: Sequence[int],
    advantage: float,
    images: Images = (),
    mask: Sequence[int] = (),
) -> Sample:
    """Without a `mask`, all of the completion was sampled."""
    tokens = np.array([*prompt, *completion], np.int64)
    labelled = np.array([0] * len(prompt) + list(mask or [1] * len(completion)), bool)
    return Sample(tokens, labelled, row, fields={"advantage": advantage}, images=images)


def packed(groups: Sequence[Group], budget: int, least: int, shares: bool, passed_over: int) -> list[Pack]:
    """Evenly, into `least` packs if there are so many groups. A group is divided only if it must be."""
    pieces = [piece for group in groups if group for piece in _divided(group, budget, shares)]
    costs = [_cost(piece, shares) for piece in pieces]
    count = max(min(least, len(pieces)), math.ceil(sum(min(it, budget) for it in costs) / budget))
    chosen: list[list[Sample]] = [[] for _ in range(count)]
    loads = [0.0] * count
    for index in sorted(range(len(pieces)), key=costs.__getitem__, reverse=True):
        place = loads.index(min(loads))
        # A completion that is over the budget by itself has a pack of its own.
        if loads[place] and loads[place] + costs[index] > budget:
            place = len(loads)
            chosen.append([])
            loads.append(0.0)
        chosen[place] += pieces[index]
        loads[place] += costs[index]
    packs = [Rollouts.of(join(samples)) for samples in chosen]
    return [replace(packs[0], tokens_passed_over=passed_over), *packs[1:]] if packs else [EMPTY]


def with_largest_step(job: Job, longest_prompt: int) -> Job:
    """For the planner: the job with the packs that it has if every completion reaches its limit."""
    keys, budget, least = job.rl, job.data.micro_tokens, job.train.microbatches
    completion = job.infer.max_new_tokens
    repeat = completion + REPEAT_COST * longest_prompt
    together = min(keys.samples, 1 + int(max(0, budget - longest_prompt - completion) / repeat))
    pieces = keys.prompts * math.ceil(keys.samples / together)
    in_a_pack = max(1, int(budget / (longest_prompt + completion + (together - 1) * repeat)))
    packs = max(min(least, pieces), math.ceil(pieces / in_a_pack))
    # Whether the model can share prompts is not yet known.
    tokens = min(budget, math.ceil(pieces / packs) * keys.samples * (longest_prompt + completion))
    train = job.train.model_copy(update={"microbatches": packs})
    return job.model_copy(
        update={"train": train, "data": job.data.model_copy(update={"micro_tokens": tokens})}
    )


def _divided(group: Group, budget: int, shares: bool) -> list[list[Sample]]:
    pieces, load = [[group[0]]], float(len(group[0]))
    for completion in group[1:]:
        load += _cost_of_repeat(completion, shares)
        if load > budget:
            pieces.append([])
            load = len(completion)
        pieces[-1].append(completion)
    return pieces


def _cost(piece: Group, shares: bool) -> float:
    return len(piece[0]) + sum(_cost_of_repeat(completion, shares) for completion in piece[1:])


def _cost_of_repeat(completion: Sample, shares: bool) -> float:
    return len(completion) - (1 - REPEAT_COST) * _prompt_length(completion) if shares else len(completion)


def _prompt_length(completion: Sample) -> int:
    return int(np.argmax(completion.labelled))
