"""A step of reinforcement learning: sample completions of its prompts, score them, and learn from them."""

import dataclasses
import time
from typing import Any

from stagerun.common.errors import AgreedError
from stagerun.data.pack.batches import Batch, Feed
from stagerun.data.samples import Pack, Sample, split
from stagerun.generation.request import NotFiniteOutput, Request, with_distinct_samples
from stagerun.models.seeds import seed_for
from stagerun.runtime.metric_names import Metric, MetricNames
from stagerun.runtime.task_runner import NotFinite
from stagerun.store.completions import EvalCompletion
from stagerun.store.rollouts import rewind_rollouts, write_rollouts
from stagerun.tasks.rl.advantages import Rollout, advantages, group_metrics, rollout_metrics
from stagerun.tasks.rl.grpo import Grpo
from stagerun.tasks.rl.packing import packed, rollout
from stagerun.tasks.rl.scoring import Scorer
from stagerun.train.completions import keep_and_show
from stagerun.train.hooks import TrainHooks
from stagerun.train.run import Policy, Run

_STEPS_WITHOUT_SIGNAL = 5


class GrpoHooks(TrainHooks):
    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._keys, self._tokenizer = run.job.rl, run.backend.source.tokenizer
        self._scorer, self._metric_names = Scorer(run, Grpo(run.job).rewards()), MetricNames()
        self._steps_without_signal = 0

    def learn(self, batch: Batch, step: int, lr: float, policy: Policy) -> dict[str, Any]:
        run, size, began = self.run, self._keys.samples, time.perf_counter()
        prompts = split(batch.packs[0])
        rollouts, entropy = self._sample(prompts, size, step, policy, run.feed)
        sampled = time.perf_counter()
        logged = self._scorer.score(rollouts, run.feed, step - 1)
        groups = [rollouts[start : start + size] for start in range(0, len(rollouts), size)]
        for group in groups:
            values = advantages([it.reward for it in group], self._keys.divide_by_std)
            for own, advantage in zip(group, values, strict=True):
                own.advantage = advantage
        if run.mesh.leads:
            write_rollouts(run.folder, step, map(self._line, rollouts), self._keys.keep_rollouts)
        named = [*rollout_metrics(rollouts, self._scorer.names), *group_metrics(groups), *logged]
        metrics = self._metric_names.values(named) | {"entropy": entropy}
        metrics["tokens"] = batch.token_count + sum(len(it.token_ids) for it in rollouts)
        metrics |= {"generating_seconds": sampled - began, "scoring_seconds": time.perf_counter() - sampled}
        self._warn_without_signal(rollouts)
        packs, scored = self._packs(prompts, groups, policy.model.shares_prefixes), time.perf_counter()
        learnt = super().learn(Batch(packs, batch.position), step, lr, policy)
        return learnt | metrics | {"learning_seconds": time.perf_counter() - scored}

    def evaluate(self, step: int, policy: Policy) -> list[Metric]:
        """One completion of each held-out row, with the same random numbers at every evaluation."""
        feed = self.run.held_out
        prompts = sorted(
            (it for batch in feed.batches(1) for it in split(batch.packs[0])), key=lambda it: it.row
        )
        try:
            rollouts, entropy = self._sample(prompts, 1, 0, policy, feed)
        except NotFinite as fault:
            rows = feed.name_rows(fault.rows)
            raise AgreedError(f"At step {step}, the model's output is not finite on {rows}.") from None
        logged = self._scorer.score(rollouts, feed, step)
        if self.run.mesh.leads:
            keep_and_show([self._as_reply(it) for it in rollouts], step, self.run)
        return self._held_out_metrics(rollouts, [*logged, Metric("entropy", "stagerun's entropy", entropy)])

    def known_evaluation_metrics(self) -> list[Metric]:
        return self._held_out_metrics([], [])

    def rewind(self, step: int) -> None:
        rewind_rollouts(self.run.folder, step)

    def close(self) -> None:
        self._scorer.close()

    def _sample(
        self, prompts: list[Sample], samples: int, step: int, policy: Policy, feed: Feed
    ) -> tuple[list[Rollout], float]:
        """With the mean entropy of their tokens."""
        seed = seed_for("rollouts", policy.sampling.seed, step)
        sampling = policy.sampling._replace(seed=seed, samples=samples, entropy=True)
        if feed is self.run.held_out and self._keys.eval_temperature is not None:
            sampling = sampling._replace(temperature=self._keys.eval_temperature)
        requests = list(
            with_distinct_samples(
                Request(it.tokens.tolist(), sampling, it.row, images=it.images) for it in prompts
            )
        )
        rollouts, broken, entropy = [], [], 0.0
        for request, group in zip(requests, policy.generate(requests), strict=True):
            error = next((it.error for it in group if it.error), None)
            if isinstance(error, NotFiniteOutput):
                broken.append(request.row)
            elif error:
                raise AgreedError(f"{feed.name_rows([request.row])}: {error}")
            for sample, it in enumerate(group):
                rollouts.append(Rollout(request.row, sample, request.prompt, it.tokens, it.text, it.finish))
                entropy += it.entropy
        if broken:
            raise NotFinite("generation", list(dict.fromkeys(broken)))
        return rollouts, entropy / sum(len(it.token_ids) for it in rollouts)

    def _packs(self, prompts: list[Sample], groups: list[list[Rollout]], shares_prefixes: bool) -> list[Pack]:
        keys, job, samples, passed_over = self._keys, self.run.job, [], 0
        for prompt, group in zip(prompts, groups, strict=True):
            counted = [it for it in group if not (keys.drop_cut_off and it.is_cut_off)]
            learnt = [it for it in counted if it.advantage or keys.kl]
            passed_over += sum(len(it.token_ids) for it in counted) - sum(len(it.token_ids) for it in learnt)
            samples.append(
                [rollout(it.row, it.prompt_ids, it.token_ids, it.advantage, prompt.images) for it in learnt]
            )
        return packed(samples, job.data.micro_tokens, job.train.microbatches, shares_prefixes, passed_over)

    def _held_out_metrics(self, rollouts: list[Rollout], others: list[Metric]) -> list[Metric]:
        functions, names = self._scorer.names, list(self.run.held_out.sets())
        metrics = rollout_metrics(rollouts, functions) + others
        for index, name in enumerate(names):
            own = [it for it in rollouts if it.row % len(names) == index]
            if name and (own or not rollouts):
                metrics += [it.of_set(name) for it in rollout_metrics(own, functions)]
        return metrics

    def _warn_without_signal(self, rollouts: list[Rollout]) -> None:
        say, drops = self.run.console.say, self._keys.drop_cut_off
        if all(it.reward is None for it in rollouts) and not self._steps_without_signal:
            say("Warning: no reward function gave any reply of this step a number.")
        learns = any(it.advantage and not (drops and it.is_cut_off) for it in rollouts)
        self._steps_without_signal = 0 if learns else self._steps_without_signal + 1
        if self._steps_without_signal == _STEPS_WITHOUT_SIGNAL:
            dropped = ", or were dropped for being cut off" if drops else ""
            say(
                f"Warning: for {_STEPS_WITHOUT_SIGNAL} steps, all replies to a row had the same reward"
                f"{dropped}, so the rewards taught nothing. Read them in rollouts/."
            )

    def _line(self, own: Rollout) -> dict[str, Any]:
        return {it.name: getattr(own, it.name) for it in dataclasses.fields(own)} | self._origin(
            own, self.run.feed
        )

    def _as_reply(self, own: Rollout) -> EvalCompletion:
        each = {"reward_reward" if name == "reward" else name: it for name, it in own.rewards.items()}
        scores = {"reward": own.reward} | (each if len(each) > 1 else {})
        return EvalCompletion(
            **self._origin(own, self.run.held_out),
            reference="",
            generated=own.generated,
            finish=own.finish,
            scores={name: it for name, it in scores.items() if it is not None},
        )

    def _origin(self, own: Rollout, feed: Feed) -> dict[str, Any]:
        file, line = feed.rows.place(own.row)
        return {"file": file, "line": line, "prompt": self._tokenizer.decode(own.prompt_ids)}
