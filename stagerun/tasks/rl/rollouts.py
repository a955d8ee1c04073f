"""What the hooks of on-policy tasks share: sampling a step's completions, packing them, and storing them."""

import contextlib
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from stagerun.common.errors import AgreedError
from stagerun.data.pack.batches import Feed
from stagerun.data.samples import Pack, Sample, split
from stagerun.episodes.loop import Episodes
from stagerun.generation.request import NotFiniteOutput, Request, with_distinct_samples
from stagerun.models.seeds import seed_for
from stagerun.runtime.metric_names import Metric, MetricNames
from stagerun.runtime.task_runner import NotFinite
from stagerun.spec.episodes import EPISODE_COUNTS
from stagerun.store.completions import EvalCompletion
from stagerun.store.rollouts import rewind_rollouts, write_rollouts
from stagerun.tasks.rl.advantages import Rollout, in_groups, length_metrics
from stagerun.tasks.rl.packing import packed, rollout
from stagerun.train.completions import keep_and_show
from stagerun.train.hooks import TrainHooks
from stagerun.train.run import Policy, Run

_SCORES = ("reward", "rewards", "advantage", "extra")


class RolloutHooks(TrainHooks):
    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._metric_names, self._seconds = MetricNames(), dict[str, float]()
        self._episodes = {id(it): Episodes.of(run.backend, it) for it in (run.feed, run.held_out)}

    def sample(self, prompts: list[Sample], step: int, policy: Policy, refill: int = 0) -> list[Rollout]:
        """rl.samples for each prompt. Each refill of a step has random numbers and groups of its own."""
        keys = self.run.job.rl
        rollouts = self._sample(
            prompts, keys.samples, (step, refill) if refill else (step,), policy, self.run.feed
        )
        return [replace(it, group=it.group + refill * keys.prompts) for it in rollouts]

    def sample_held_out(self, step: int, policy: Policy) -> list[Rollout]:
        """One completion of each held-out row, with the same random numbers at every evaluation."""
        feed = self.run.held_out
        prompts = sorted(
            (it for batch in feed.batches(1) for it in split(batch.packs[0])), key=lambda it: it.row
        )
        try:
            return self._sample(prompts, 1, (0,), policy, feed)
        except NotFinite as fault:
            rows = feed.name_rows(fault.rows)
            raise AgreedError(f"At step {step}, the model's output is not finite on {rows}.") from None

    def packs(self, rollouts: Sequence[Rollout], policy: Policy, passed_over: int = 0) -> list[Pack]:
        job = self.run.job
        groups = [
            [
                rollout(
                    it.row,
                    it.prompt_ids,
                    it.completion.tokens,
                    it.advantage,
                    (it.completion.episode or it.request).images,
                    it.mask,
                )
                for it in group
            ]
            for group in in_groups(rollouts)
        ]
        return packed(
            groups, job.data.micro_tokens, job.train.microbatches, policy.model.shares_prefixes, passed_over
        )

    def by_set(self, held_out: Sequence[Rollout]) -> dict[str, list[Rollout]]:
        """For each set of a mix that has some. Any other data is one set, which has no name."""
        names = list(self.run.held_out.sets())
        found = {name: [it for it in held_out if it.row % len(names) == at] for at, name in enumerate(names)}
        return {name: own for name, own in found.items() if own}

    def keep(self, rollouts: Sequence[Rollout], step: int, scores: Sequence[str] = _SCORES) -> None:
        """`scores` are the fields that the task has filled."""
        run = self.run
        lines = (self._line(it) | {name: getattr(it, name) for name in scores} for it in rollouts)
        if run.mesh.leads:
            write_rollouts(run.folder, step, lines, run.job.rl.keep_rollouts)

    def show(self, held_out: Sequence[Rollout], step: int) -> None:
        if self.run.mesh.leads:
            keep_and_show([self._as_reply(it) for it in held_out], step, self.run)

    @contextlib.contextmanager
    def timed(self, phase: str) -> Iterator[None]:
        began, name = time.perf_counter(), f"{phase}_seconds"
        yield
        self._seconds[name] = self._seconds.get(name, 0) + time.perf_counter() - began

    def length_metrics(self, rollouts: Sequence[Rollout]) -> list[Metric]:
        return length_metrics(rollouts, any(self._episodes.values()))

    def step_metrics(self, rollouts: Sequence[Rollout], metrics: Sequence[Metric]) -> dict[str, Any]:
        """With the step's tokens, and the seconds of its phases."""
        prompts = sum(len(group[0].prompt_ids) for group in in_groups(rollouts))
        tokens, seconds, self._seconds = (
            prompts + sum(len(it.completion.tokens) for it in rollouts),
            self._seconds,
            {},
        )
        return self._metric_names.values(metrics) | {"tokens": tokens} | seconds

    def rewind(self, step: int) -> None:
        rewind_rollouts(self.run.folder, step)

    def _sample(
        self, prompts: list[Sample], samples: int, key: tuple[int, ...], policy: Policy, feed: Feed
    ) -> list[Rollout]:
        keys, seed = self.run.job.rl, seed_for("rollouts", policy.sampling.seed, *key)
        sampling = policy.sampling._replace(seed=seed, samples=samples, entropy=True)
        sampling = sampling._replace(
            suppress_tokens=(*sampling.suppress_tokens, *self._unknown_to_reference())
        )
        if feed is self.run.held_out and keys.eval_temperature is not None:
            sampling = sampling._replace(temperature=keys.eval_temperature)
        requests = list(
            with_distinct_samples(
                Request(it.tokens.tolist(), sampling, it.row, images=it.images) for it in prompts
            )
        )
        rollouts, broken = [], []
        for place, (request, group) in enumerate(
            zip(requests, policy.generate(requests, self._episodes[id(feed)]), strict=True)
        ):
            error = next((it.error for it in group if it.error), None)
            if isinstance(error, NotFiniteOutput):
                broken.append(request.row)
            elif error:
                raise AgreedError(f"{feed.name_rows([request.row])}: {error}")
            rollouts += [Rollout(request, sample, it, place) for sample, it in enumerate(group)]
        if broken:
            raise NotFinite("generation", list(dict.fromkeys(broken)))
        return rollouts

    def _unknown_to_reference(self) -> range:
        """The padding rows of the embedding table that a frozen model's table lacks."""
        own, other = self.run.backend.source, self.run.backend.reference_source
        return range(*(it.config.get_text_config().vocab_size for it in (other or own, own)))

    def _line(self, own: Rollout) -> dict[str, Any]:
        completion, episode = own.completion, own.completion.episode
        line: dict[str, Any] = {
            "row": own.row,
            "sample": own.sample,
            "prompt_ids": own.prompt_ids,
            "token_ids": completion.tokens,
        }
        line |= {"mask": own.mask, "generated": completion.text, "finish": completion.finish}
        line |= {"messages": episode.messages if episode else own.messages}
        line |= {name: getattr(episode, name) for name in EPISODE_COUNTS if episode}
        return line | self._origin(own, self.run.feed)

    def _as_reply(self, own: Rollout) -> EvalCompletion:
        each = {"reward_reward" if name == "reward" else name: it for name, it in own.rewards.items()}
        scores = {"reward": own.reward} | (each if len(each) > 1 else {})
        return EvalCompletion(
            **self._origin(own, self.run.held_out),
            reference="",
            generated=own.completion.text,
            finish=own.completion.finish,
            scores={name: it for name, it in scores.items() if it is not None},
        )

    def _origin(self, own: Rollout, feed: Feed) -> dict[str, Any]:
        file, line = feed.rows.place(own.row)
        return {
            "file": file,
            "line": line,
            "prompt": self.run.backend.source.tokenizer.decode(own.prompt_ids),
        }
