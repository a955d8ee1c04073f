"""Turns a step's prompts into what it trains on: draws the replies, has them scored, and packs them."""

import dataclasses
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from stagerun.common.errors import AgreedError, JobError
from stagerun.data.corpus import Corpus
from stagerun.data.pack.batches import Batch, Feed
from stagerun.data.read.rows import Row
from stagerun.data.samples import Pack, Sample, split
from stagerun.generation.request import NotFiniteOutput, Request, with_distinct_samples
from stagerun.models.cut.rank_model import RankModel
from stagerun.models.cut.transformers_model import TransformersRankModel
from stagerun.models.seeds import seed_for
from stagerun.runtime.backends.transformers_model import TransformersBackend
from stagerun.runtime.generation import Generator
from stagerun.runtime.metric_names import Metric, MetricNames, mean
from stagerun.runtime.setup import Setup
from stagerun.runtime.task_runner import NotFinite
from stagerun.runtime.watchdog import Watchdog
from stagerun.store.folder import RunFolder
from stagerun.store.replies import Reply
from stagerun.store.rollouts import write_rollouts
from stagerun.tasks.rl.advantages import Rollout, advantages, group_metrics, reply_metrics, total
from stagerun.tasks.rl.answers import require_answers
from stagerun.tasks.rl.packing import packed, rollout
from stagerun.tasks.rl.questions import Questions
from stagerun.tasks.rl.reward_protocol import Answer, Scores
from stagerun.tasks.rl.rewards import Rewards

Figures = dict[str, Any]
_STEPS_WITHOUT_SIGNAL = 5


class Policy(NamedTuple):
    """The live model, and what generating from it needs."""

    model: RankModel
    generator: Generator
    stop_if_signalled: Callable[[], None]


class RolloutMaker:
    """Its methods are collectives. Only the leading rank has the rows' columns, and scores."""

    def __init__(
        self, setup: Setup, feed: Feed, held_out: Feed | None, steps: int, watchdog: Watchdog
    ) -> None:
        assert isinstance(setup.backend, TransformersBackend)
        self._setup, self._keys, self._watchdog = setup, setup.job.rl, watchdog
        self._tokenizer, self._held_out, self._steps = setup.backend.source.tokenizer, held_out, steps
        self._feed, self._steps_without_signal = feed, 0
        self._metric_names = MetricNames()
        self._functions = setup.mesh.from_leader(self._open)

    def for_step(self, prompts: Batch, step: int, policy: Policy) -> tuple[Batch, Figures]:
        keys, job, began = self._keys, self._setup.job, time.perf_counter()
        asked = split(prompts.packs[0])
        replies, entropy = self._draw(asked, keys.samples, step, policy, self._feed)
        drawn = time.perf_counter()
        logged = self._score(replies, self._feed, step - 1)
        groups = [replies[start : start + keys.samples] for start in range(0, len(replies), keys.samples)]
        for group in groups:
            worths = advantages([it.reward for it in group], keys.divide_by_std)
            for reply, advantage in zip(group, worths, strict=True):
                reply.advantage = advantage
        if self._setup.mesh.leads:
            write_rollouts(RunFolder(job.out), step, map(self._line, replies), keys.keep_rollouts)
        metrics = [*reply_metrics(replies, self._functions), *group_metrics(groups), *logged]
        figures = self._metric_names.values(metrics) | {"entropy": entropy}
        figures["tokens"] = prompts.token_count + sum(len(it.token_ids) for it in replies)
        figures |= {"generating_seconds": drawn - began, "scoring_seconds": time.perf_counter() - drawn}
        self._warn_without_signal(replies)
        return Batch(self._packs(groups, policy.model), prompts.position), figures

    def evaluate(self, step: int, policy: Policy) -> tuple[list[Metric], list[Reply]]:
        """A reply to each held-out row, with the same random numbers at every evaluation."""
        feed = self._held_out
        assert feed
        asked = sorted(_prompts_in(feed), key=lambda it: it.row)
        try:
            replies, entropy = self._draw(asked, 1, 0, policy, feed)
        except NotFinite as fault:
            rows = feed.name_rows(fault.rows)
            raise AgreedError(f"At step {step}, the model's output is not finite on {rows}.") from None
        logged = self._score(replies, feed, step)
        others = [*logged, Metric("entropy", "stagerun's entropy", entropy)]
        return self.held_out_metrics(replies, others), [self._as_reply(it, feed) for it in replies]

    def held_out_metrics(self, replies: list[Rollout], others: list[Metric]) -> list[Metric]:
        """With no replies, it gives their names."""
        assert self._held_out
        metrics, names = reply_metrics(replies, self._functions) + others, list(self._held_out.sets())
        for index, name in enumerate(names):
            own = [it for it in replies if it.row % len(names) == index]
            if name and (own or not replies):
                metrics += [it.of_set(name) for it in reply_metrics(own, self._functions)]
        return metrics

    def close(self) -> None:
        if self._setup.mesh.leads:
            self._rewards.close()

    def _open(self) -> list[str]:
        """Returns the names of the reward functions."""
        job, feeds = self._setup.job, {"training": self._feed, "held-out": self._held_out}
        self._questions, columns = dict[int, Questions](), {}
        for kind, feed in feeds.items():
            if feed:
                self._questions[id(feed)] = Questions(feed, self._tokenizer, job.data.cache_folder())
                columns[kind] = list(self._questions[id(feed)].columns)
        if "final_number" in self._keys.reward_paths:
            # All of them, since the check before the queue reads only the first rows.
            rows = self._rows_in_use([feed for feed in feeds.values() if feed])
            require_answers(rows, self._keys.answer, bool(job.data.mix))
        self._rewards = Rewards(job, columns, self._watchdog)
        return self._rewards.names

    def _rows_in_use(self, feeds: list[Feed]) -> Iterator[Row]:
        for feed in feeds:
            sets = feed.sets()
            for index, own in enumerate(sets.values()):
                assert isinstance(own.rows, Corpus)
                for number in own.rows.rows().tolist():
                    yield self._questions[id(feed)][number * len(sets) + index].row

    def _draw(
        self, asked: list[Sample], samples: int, step: int, policy: Policy, feed: Feed
    ) -> tuple[list[Rollout], float]:
        usual = policy.generator.sampling
        sampling = usual._replace(seed=seed_for("rollouts", usual.seed, step), samples=samples, entropy=True)
        requests = list(with_distinct_samples(Request(it.tokens.tolist(), sampling, it.row) for it in asked))
        groups = policy.generator.generate(requests, policy.stop_if_signalled)
        rollouts, broken, entropy = [], [], 0.0
        for request, group in zip(requests, groups, strict=True):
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

    def _score(self, replies: list[Rollout], feed: Feed, steps_done: int) -> list[Metric]:
        """Gives each reply its rewards, and returns the metrics that the functions logged."""

        def on_leader() -> dict[str, Scores] | JobError:
            """An error is returned, so that all ranks can save before they fail."""
            questions = {row: self._questions[id(feed)][row] for row in {it.row for it in replies}}
            answers = [Answer(questions[it.row], it.generated, it.token_ids) for it in replies]
            try:
                return self._rewards.score(answers, {"global_step": steps_done, "max_steps": self._steps})
            except JobError as error:
                return error

        self._watchdog.allow_long("Scoring the replies")
        outcome = self._setup.mesh.from_leader(on_leader)
        if isinstance(outcome, JobError):
            raise AgreedError(str(outcome))
        self._watchdog.allow_step(f"Step {steps_done + 1}")
        extras: dict[str, list[Any]] = {}
        for function, scores in outcome.items():
            for name, values in scores.extras.items():
                if extras.setdefault(name, values) != values:
                    extras[f"{name}_{function}"] = values
        for index, reply in enumerate(replies):
            reply.rewards = {name: scores.values[index] for name, scores in outcome.items()}
            reply.reward = total(reply.rewards.values(), self._keys.reward_weights)
            reply.extra = {name: it[index] for name, it in extras.items()}
        return [
            Metric(f"logged_{name}", f"what the reward function {function} logs as {name}", mean(values))
            for function, scores in outcome.items()
            for name, values in scores.metrics.items()
        ]

    def _packs(self, groups: list[list[Rollout]], model: RankModel) -> list[Pack]:
        assert isinstance(model, TransformersRankModel)
        keys, job, samples, passed_over = self._keys, self._setup.job, [], 0
        for group in groups:
            counted = [it for it in group if not (keys.drop_cut_off and it.is_cut_off)]
            learnt = [it for it in counted if it.advantage or keys.kl]
            passed_over += sum(len(it.token_ids) for it in counted) - sum(len(it.token_ids) for it in learnt)
            samples.append([rollout(it.row, it.prompt_ids, it.token_ids, it.advantage) for it in learnt])
        shares = model.skeleton.route.shares_prefixes
        return packed(samples, job.data.micro_tokens, job.train.microbatches, shares, passed_over)

    def _warn_without_signal(self, replies: list[Rollout]) -> None:
        if all(it.reward is None for it in replies) and not self._steps_without_signal:
            self._setup.console.say("Warning: no reward function gave any reply of this step a number.")
        learns = any(it.advantage and not (self._keys.drop_cut_off and it.is_cut_off) for it in replies)
        self._steps_without_signal = 0 if learns else self._steps_without_signal + 1
        if self._steps_without_signal == _STEPS_WITHOUT_SIGNAL:
            dropped = ", or were dropped for being cut off" if self._keys.drop_cut_off else ""
            self._setup.console.say(
                f"Warning: for {_STEPS_WITHOUT_SIGNAL} steps, all replies to a row had the same reward"
                f"{dropped}, so the rewards taught nothing. Read them in rollouts/."
            )

    def _line(self, reply: Rollout) -> dict[str, Any]:
        file, line = self._feed.rows.place(reply.row)
        place = {"file": file, "line": line, "prompt": self._tokenizer.decode(reply.prompt_ids)}
        return {it.name: getattr(reply, it.name) for it in dataclasses.fields(reply)} | place

    def _as_reply(self, reply: Rollout, feed: Feed) -> Reply:
        file, line = feed.rows.place(reply.row)
        own = {"reward_reward" if name == "reward" else name: it for name, it in reply.rewards.items()}
        scores = {"reward": reply.reward} | (own if len(own) > 1 else {})
        return Reply(
            file=file,
            line=line,
            prompt=self._tokenizer.decode(reply.prompt_ids),
            reference="",
            generated=reply.generated,
            finish=reply.finish,
            scores={name: it for name, it in scores.items() if it is not None},
        )


def _prompts_in(feed: Feed) -> list[Sample]:
    return [prompt for batch in feed.batches(1) for prompt in split(batch.packs[0])]
