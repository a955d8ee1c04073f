"""Gives rollouts their rewards on every rank. Only the leading rank has the rows' columns, and scores."""

from stagerun.data.pack.batches import Feed
from stagerun.generation.messages import MessageParser
from stagerun.rewards.client import Rewards, extras_of
from stagerun.rewards.protocol import Scores, answer_of
from stagerun.rewards.questions import Questions
from stagerun.runtime.metric_names import Metric, mean
from stagerun.spec.rewards import RewardSpec
from stagerun.tasks.rl.advantages import Rollout
from stagerun.train.run import Run


class Scorer:
    """Its methods are collectives."""

    def __init__(self, run: Run, spec: RewardSpec) -> None:
        self._run, self._spec = run, spec
        self.names = run.mesh.from_leader(self._open)
        """Of the reward functions."""

    def score(self, rollouts: list[Rollout], feed: Feed, steps_done: int) -> list[Metric]:
        """Sets each rollout's rewards, and returns the metrics that the functions logged."""
        run = self._run
        run.watchdog.allow_long("Scoring the completions")
        outcome = run.on_leader(lambda: self._call(rollouts, feed, steps_done))
        run.watchdog.allow_step(f"Step {steps_done + 1}")
        extras = extras_of(outcome)
        for index, own in enumerate(rollouts):
            own.rewards = {name: scores.values[index] for name, scores in outcome.items()}
            own.reward = self._spec.total(own.rewards.values())
            own.extra = {name: it[index] for name, it in extras.items()}
        return [
            Metric(f"logged_{name}", f"what the reward function {function} logs as {name}", mean(values))
            for function, scores in outcome.items()
            for name, values in (scores.parts | scores.metrics).items()
        ]

    def close(self) -> None:
        if self._run.mesh.leads:
            self._rewards.close()

    def _open(self) -> list[str]:
        run = self._run
        feeds = {kind: it for kind, it in (("training", run.feed), ("held-out", run.held_out)) if it}
        # The check before the queue reads only the first rows.
        run.feed.format.check_feeds(feeds.values())
        tokenizer, folder = run.backend.source.tokenizer, run.job.data.cache_folder()
        self._parser = MessageParser(tokenizer, run.job.rl.response_template, False)
        self._questions = {id(it): Questions(it, tokenizer, folder) for it in feeds.values()}
        columns = {kind: list(self._questions[id(it)].columns) for kind, it in feeds.items()}
        self._rewards = Rewards(run.job, self._spec, columns, run.watchdog)
        return self._rewards.names

    def _call(self, rollouts: list[Rollout], feed: Feed, steps_done: int) -> dict[str, Scores]:
        questions = {row: self._questions[id(feed)][row] for row in {it.row for it in rollouts}}
        answers = [answer_of(questions[it.row], it.request, it.completion, self._parser) for it in rollouts]
        for own, answer in zip(rollouts, answers, strict=True):
            if isinstance(prompt := answer.question.prompt, list):
                own.messages = [*prompt, *(answer.messages or answer.completion)]
        return self._rewards.score(answers, {"global_step": steps_done, "max_steps": self._run.steps})
