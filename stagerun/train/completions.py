"""Generates completions of held-out rows during training, to show them and to score them."""

import itertools
import math
import os
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from stagerun.common.errors import AgreedError, JobError
from stagerun.data.corpus import Corpus
from stagerun.data.images.image import Images, with_runs_counted, within
from stagerun.data.samples import Sample
from stagerun.episodes.loop import Episodes
from stagerun.generation.detokenizer import Detokenizer
from stagerun.generation.messages import MessageParser
from stagerun.generation.request import Completion, EnvironmentFailure, Request
from stagerun.rewards.builtin import BuiltinRewards
from stagerun.rewards.client import Rewards
from stagerun.rewards.protocol import Answer, answer_of
from stagerun.rewards.questions import Questions
from stagerun.runtime.metric_names import Metric, mean
from stagerun.store.completions import EvalCompletion, write_completions
from stagerun.telemetry.console import printable
from stagerun.train.run import Policy, Run

_CHARACTERS_SHOWN = 300


class _Prompt(NamedTuple):
    set_name: str
    row: int
    tokens: np.ndarray
    reference: np.ndarray
    images: Images
    is_scored: bool


class CompletionEvaluator:
    def __init__(self, run: Run) -> None:
        held_out = run.held_out
        self._run, self._source = run, run.backend.source
        self._format, self._episodes = held_out.format, Episodes.of(run.backend, held_out)
        self._corpora = {name: it.rows for name, it in held_out.sets().items() if isinstance(it.rows, Corpus)}
        # The sets take turns, so that the first few completions show them all.
        turns = itertools.zip_longest(*map(self._prompts_of, self._corpora))
        prompts = enumerate(filter(None, itertools.chain.from_iterable(turns)))
        self._prompts = [it for number, it in prompts if it.is_scored or number < run.job.train.eval_samples]
        if not self._prompts:
            raise JobError(
                "No held-out row has a prompt to complete, within the limit for a row. See data.overlong."
            )
        self._parser = MessageParser(self._source.tokenizer, run.job.rl.response_template, False)
        self._metric: Rewards | None = None
        run.on_leader(self._open_metric)

    def close(self) -> None:
        if self._metric:
            self._metric.close()

    def evaluate(self, step: int, policy: Policy) -> list[Metric]:
        """The means of the user's metric. It is a collective."""
        requests = [
            Request(it.tokens.tolist(), policy.sampling, self._number(it), stream=place, images=it.images)
            for place, it in enumerate(self._prompts)
        ]
        completions = [completion for [completion] in policy.generate(requests, self._episodes)]
        for request, it in zip(requests, completions, strict=True):
            if isinstance(it.error, EnvironmentFailure):
                raise AgreedError(f"{self._run.held_out.name_rows([request.row])}: {it.error}")
        self._run.watchdog.allow_long(f"Scoring the completions of step {step}")
        return self._run.on_leader(lambda: self._metrics(completions, step))

    def _open_metric(self) -> None:
        run = self._run
        if spec := run.job.rewards("train"):
            BuiltinRewards(run.job, spec).check_rows(run.held_out.rows_in_use())
            self._questions = Questions(run.held_out, self._source.tokenizer, run.job.data.cache_folder())
            self._metric = Rewards(run.job, spec, {"held-out": list(self._questions.columns)}, run.watchdog)

    def _prompts_of(self, name: str) -> list[_Prompt]:
        corpus, keys = self._corpora[name], self._run.job.train
        scored = (keys.eval_metric_rows or len(corpus.rows())) if keys.eval_metric else 0
        # A prompt must leave room for a completion.
        limit = min(corpus.fit.limit, (self._source.max_positions or math.inf) - 1)
        samples = (self._format.documents(corpus[int(row)])[0] for row in corpus.rows())
        parts = ((sample.row, *_prompt_and_reference(sample, bool(self._episodes))) for sample in samples)
        usable = (it for it in parts if 0 < len(it[1]) <= limit)
        first = itertools.islice(usable, max(scored, keys.eval_samples))
        prompts = [_Prompt(name, *it, number < scored) for number, it in enumerate(first)]
        if not keys.eval_metric_rows and len(prompts) < scored:
            self._run.console.say(
                f"Warning: train.eval_metric leaves out {scored - len(prompts):,} of {scored:,} held-out "
                f"rows, which have no completion, or a prompt over the limit of {limit:,} tokens."
            )
        return prompts

    def _metrics(self, completions: list[Completion], step: int) -> list[Metric]:
        tokenizer, replies, values = self._source.tokenizer, [], defaultdict(list)
        detokenizer, scores = Detokenizer(tokenizer), iter(self._scores(completions, step))
        for prompt, completion in zip(self._prompts, completions, strict=True):
            file, line = self._corpora[prompt.set_name].place(prompt.row)
            opens_message = detokenizer.opens_message(prompt.tokens.tolist())
            reply = EvalCompletion(
                file=file,
                line=line,
                prompt=tokenizer.decode(prompt.tokens),
                reference=detokenizer.text(prompt.reference.tolist(), opens_message),
                generated=completion.text,
                finish=completion.finish or str(completion.error),
            )
            replies.append(reply)
            reply.scores = next(scores) if prompt.is_scored else {}
            for name, score in reply.scores.items():
                for set_name in dict.fromkeys(("", prompt.set_name)):
                    values[name, set_name].append(score)
        keep_and_show(replies, step, self._run)
        return [
            Metric(name, f"train.eval_metric's {name}", mean(own)).of_set(set_name)
            for (name, set_name), own in values.items()
        ]

    def _scores(self, completions: list[Completion], step: int) -> list[dict[str, float]]:
        """For each completion that is scored."""
        if not self._metric:
            return []
        pairs = zip(self._prompts, completions, strict=True)
        answers = [self._answer(prompt, completion) for prompt, completion in pairs if prompt.is_scored]
        state = {"global_step": step, "max_steps": self._run.steps}
        [(function, scores)] = self._metric.score(answers, state).items()
        named = [(function, scores.values), *scores.parts.items()]
        return [{name: it for name, own in named if (it := own[n]) is not None} for n in range(len(answers))]

    def _answer(self, prompt: _Prompt, completion: Completion) -> Answer:
        question = self._questions[self._number(prompt)]
        if not question.chat:
            text = self._source.tokenizer.decode(prompt.tokens, skip_special_tokens=True)
            question = question._replace(prompt=text)
        return answer_of(question, Request(prompt.tokens.tolist()), completion, self._parser)

    def _number(self, prompt: _Prompt) -> int:
        """As a mix counts its rows."""
        names = list(self._corpora)
        return prompt.row * len(names) + names.index(prompt.set_name)


def keep_and_show(replies: list[EvalCompletion], step: int, run: Run) -> None:
    write_completions(run.folder, step, replies)
    for reply in replies[: run.job.train.eval_samples]:
        run.console.say("\n".join(_shown(reply, step)))


def _prompt_and_reference(sample: Sample, is_episode: bool) -> tuple[np.ndarray, np.ndarray, Images]:
    """Splits a row before its last run of labelled tokens, or an episode's first. A plain text is halved."""
    labelled = sample.labelled
    starts = np.flatnonzero(labelled[1:] & ~labelled[:-1]) + 1
    if not len(starts):
        return sample.tokens[:0], sample.tokens[:0], ()
    start = starts[0] if is_episode else starts[-1] if starts[-1] > 1 else len(sample) // 2
    return sample.tokens[:start], sample.tokens[start:][labelled[start:]], within(sample.images, 0, start)


def _shown(reply: EvalCompletion, step: int) -> Iterator[str]:
    def cut(text: str, keeps_end: bool = False) -> str:
        if len(text) > _CHARACTERS_SHOWN:
            text = f"…{text[-_CHARACTERS_SHOWN:]}" if keeps_end else f"{text[:_CHARACTERS_SHOWN]}…"
        return printable(text).replace("\n", "\\n")

    scores = "".join(f", {name} {score:.4g}" for name, score in reply.scores.items())
    yield f"A reply at step {step}, to {os.path.basename(reply.file)}, line {reply.line}{scores}:"
    yield f"  prompt:   {cut(with_runs_counted(reply.prompt), keeps_end=True)}"
    if reply.reference:
        yield f"  expected: {cut(reply.reference)}"
    yield f"  reply:    {cut(reply.generated)}"
