"""A step of on-policy distillation: sample completions, have the teacher score them, and learn from that."""

from typing import Any

from stagerun.data.pack.batches import Batch
from stagerun.data.samples import split
from stagerun.runtime.metric_names import Metric, metrics_of
from stagerun.runtime.task_runner import Losses
from stagerun.tasks.rl.advantages import Rollout
from stagerun.tasks.rl.rollouts import RolloutHooks
from stagerun.train.run import Policy


class OnPolicyHooks(RolloutHooks):
    def learn(self, batch: Batch, step: int, lr: float, policy: Policy) -> dict[str, Any]:
        with self.timed("generating"):
            rollouts = self.sample(split(batch.packs[0]), step, policy)
        self.keep(rollouts, step, ())
        with self.timed("learning"):
            learnt = super().learn(Batch(self.packs(rollouts, policy), batch.position), step, lr, policy)
        return learnt | self.step_metrics(rollouts, self.length_metrics(rollouts))

    def evaluate(self, step: int, policy: Policy) -> list[Metric]:
        rollouts = self.sample_held_out(step, policy)
        self.show(rollouts, step)
        sets = self.by_set(rollouts)
        losses = {name: self._losses(own, step, policy) for name, own in sets.items()}
        losses[""], sets[""] = Losses.joined(list(losses.values())), rollouts
        return [
            it.of_set(name)
            for name, own in sets.items()
            for it in metrics_of("the task's", losses[name].metrics(self.run.mesh)) + self.length_metrics(own)
        ]

    def known_evaluation_metrics(self) -> list[Metric]:
        known = metrics_of("the task's", dict.fromkeys(("loss", "kl"))) + self.length_metrics([])
        return [it.of_set(name) for name in ("", *self.run.held_out.sets()) for it in known]

    def _losses(self, rollouts: list[Rollout], step: int, policy: Policy) -> Losses:
        size = self.run.job.rl.prompts * self.run.job.rl.samples
        parts = (self.packs(rollouts[at : at + size], policy) for at in range(0, len(rollouts), size))
        batches = (Batch(self.prepare(packs, policy), None) for packs in parts)  # type: ignore[arg-type]
        return policy.train_step.evaluate(self.run.held_out, batches, step, captures=False)
