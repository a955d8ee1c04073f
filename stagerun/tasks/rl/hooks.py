"""A step of reinforcement learning: sample completions of its prompts, score them, and learn from them."""

from typing import Any

from stagerun.data.pack.batches import Batch
from stagerun.data.samples import split
from stagerun.runtime.metric_names import Metric
from stagerun.tasks.rl.advantages import Rollout, advantages, group_metrics, in_groups, rollout_metrics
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

    def learn(self, batch: Batch, step: int, lr: float, policy: Policy) -> dict[str, Any]:
        keys = self._keys
        with self.timed("generating"):
            rollouts = self.sample(split(batch.packs[0]), step, policy)
        with self.timed("scoring"):
            logged = self._scorer.score(rollouts, self.run.feed, step - 1)
        for group in (groups := in_groups(rollouts)):
            for own, advantage in zip(
                group, advantages([it.reward for it in group], keys.divide_by_std), strict=True
            ):
                own.advantage = advantage
        self.keep(rollouts, step)
        self._warn_without_signal(rollouts)
        counted = [it for it in rollouts if not (keys.drop_cut_off and it.is_cut_off)]
        passed_over = sum(len(it.token_ids) for it in counted if not (it.advantage or keys.kl))
        with self.timed("learning"):
            packs = self.packs([it for it in counted if it.advantage or keys.kl], policy, passed_over)
            learnt = super().learn(Batch(packs, batch.position), step, lr, policy)
        metrics = [*rollout_metrics(rollouts, self._scorer.names), *group_metrics(groups), *logged]
        return learnt | self.step_metrics(rollouts, metrics)

    def evaluate(self, step: int, policy: Policy) -> list[Metric]:
        rollouts = self.sample_held_out(step, policy)
        logged = self._scorer.score(rollouts, self.run.held_out, step)
        self.show(rollouts, step)
        return self._held_out_metrics(self.by_set(rollouts) | {"": rollouts}) + logged

    def known_evaluation_metrics(self) -> list[Metric]:
        return self._held_out_metrics({name: [] for name in ("", *self.run.held_out.sets())})

    def close(self) -> None:
        self._scorer.close()

    def _held_out_metrics(self, sets: dict[str, list[Rollout]]) -> list[Metric]:
        functions = self._scorer.names
        return [it.of_set(name) for name in sorted(sets) for it in rollout_metrics(sets[name], functions)]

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
