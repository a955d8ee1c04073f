"""A step of reinforcement learning: sample completions of its prompts, score them, and learn from them."""

import statistics
from typing import Any

from stagerun.common.errors import JobError
from stagerun.data.pack.batches import Batch
from stagerun.data.samples import split
from stagerun.episodes.client import tool_server
from stagerun.runtime.metric_names import Metric, metrics_of
from stagerun.runtime.task_runner import NotFinite
from stagerun.spec.episodes import GET_REWARD
from stagerun.tasks.rl.advantages import (
    Rollout,
    advantages,
    group_metrics,
    has_signal,
    in_groups,
    reward_metrics,
)
from stagerun.tasks.rl.grpo import Grpo
from stagerun.tasks.rl.rollouts import RolloutHooks
from stagerun.tasks.rl.scoring import Scorer
from stagerun.train.run import Policy, Run

_STEPS_WITHOUT_SIGNAL = 5


class GrpoHooks(RolloutHooks):
    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._keys, self._scorer = run.job.rl, Scorer(run, Grpo(run.job).rewards())
        self._steps_without_signal = 0
        spec = Grpo(run.job).episodes()
        if spec and not run.job.rl.rewards and GET_REWARD not in tool_server(spec).methods:
            raise JobError(f"rl.environment has no method {GET_REWARD}. Add one, or set rl.rewards.")

    @property
    def draws_rows(self) -> bool:
        return bool(self._keys.refills)

    def learn(self, batch: Batch, step: int, lr: float, policy: Policy) -> dict[str, Any]:
        keys = self._keys
        sampled, rollouts, logged = self._fill_step(batch, step, policy)
        for group in in_groups(rollouts):
            for own, advantage in zip(
                group, advantages([it.reward for it in group], keys.divide_by_std), strict=True
            ):
                own.advantage = advantage
        self.keep(rollouts, step)
        self._warn_without_signal(rollouts)
        counted = [it for it in rollouts if not (keys.drop_cut_off and it.is_cut_off)]
        passed_over = sum(sum(it.mask) for it in counted if not (it.advantage or keys.kl))
        with self.timed("learning"):
            packs = self.packs([it for it in counted if it.advantage or keys.kl], policy, passed_over)
            learnt = self._update(Batch(self.prepare(packs, policy), batch.position), step, lr, policy)
        metrics = [*self._metrics(sampled), *group_metrics(in_groups(sampled)), *logged]
        if keys.refills:
            metrics += metrics_of(
                "stagerun's", {"replaced_groups": (len(sampled) - len(rollouts)) // keys.samples}
            )
        return learnt | self.step_metrics(sampled, metrics)

    def evaluate(self, step: int, policy: Policy) -> list[Metric]:
        rollouts = self.sample_held_out(step, policy)
        logged = self._scorer.score(rollouts, self.run.held_out, step)
        self.show(rollouts, step)
        return self._held_out_metrics(self.by_set(rollouts) | {"": rollouts}) + logged

    def known_evaluation_metrics(self) -> list[Metric]:
        return self._held_out_metrics({name: [] for name in ("", *self.run.held_out.sets())})

    def close(self) -> None:
        self._scorer.close()

    def _fill_step(
        self, batch: Batch, step: int, policy: Policy
    ) -> tuple[list[Rollout], list[Rollout], list[Metric]]:
        """All that it has sampled, those to learn from, and what the rewards logged of the first rows."""
        sampled, kept, logged = list[Rollout](), list[Rollout](), list[Metric]()
        self.drawn = batch
        for refill in range(self._keys.refills + 1):
            with self.timed("generating"):
                new = self.sample(split(self.drawn.packs[0]), step, policy, refill)
            with self.timed("scoring"):
                own = self._scorer.score(new, self.run.feed, step - 1)
            sampled, logged, groups = sampled + new, logged or own, in_groups(new)
            if refill == self._keys.refills or not (lacking := sum(not has_signal(it) for it in groups)):
                break
            kept += [it for group in filter(has_signal, groups) for it in group]
            self.drawn = self.run.feed.after(self.drawn, lacking)
        return sampled, kept + new, logged

    def _update(self, batch: Batch, step: int, lr: float, policy: Policy) -> dict[str, Any]:
        """The means over rl.updates updates."""
        lines = [policy.train_step.step(batch, step, lr)]
        try:
            while len(lines) < self._keys.updates:
                lines.append(policy.train_step.step(batch, step, lr))
        except NotFinite as fault:
            # The weights have changed already, so the step can be neither undone nor skipped.
            self.run.console.say(
                f"Warning: step {step} ends after update {len(lines)}. The next {fault.what} is not finite."
            )
        return {name: statistics.fmean(it[name] for it in lines) for name in lines[0]}

    def _metrics(self, rollouts: list[Rollout]) -> list[Metric]:
        return [*reward_metrics(rollouts, self._scorer.names), *self.length_metrics(rollouts)]

    def _held_out_metrics(self, sets: dict[str, list[Rollout]]) -> list[Metric]:
        return [it.of_set(name) for name in sorted(sets) for it in self._metrics(sets[name])]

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
