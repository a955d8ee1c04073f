"""Gives the stored completions their rewards, on the leading rank.

It runs once all of them are stored, so a function that fails loses none. Each chunk's rewards go to a log,
from which a stopped job carries on. At the end they join results.jsonl, which is replaced atomically.
"""

import contextlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from stagerun.common.environment import PAYLOAD
from stagerun.data.pack.batches import Feed
from stagerun.generation.messages import MessageParser
from stagerun.rewards.client import Rewards, extras_of
from stagerun.rewards.protocol import Answer
from stagerun.rewards.questions import Question, QuestionReader
from stagerun.runtime.watchdog import Watchdog
from stagerun.spec.job import Job
from stagerun.spec.rewards import RewardSpec, is_reward_model
from stagerun.storage.digests import short_hash
from stagerun.store.folder import RunFolder, read_lines
from stagerun.store.record import RunRecord
from stagerun.store.results.lines import Result, samples_of, write_lines
from stagerun.store.results.summary import RewardSummary, read_summary, write_summary
from stagerun.user_code.payload import PREFIX

_COMPLETIONS_AT_ONCE = 256
_FIELDS = ("reward", "rewards", "extra")


def has_current_rewards(spec: RewardSpec, record: RunRecord, folder: RunFolder) -> bool:
    summary = read_summary(folder.summary)
    return bool(summary and summary.digest == _digest(spec, record))


class Scorer:
    """Making one starts the functions, so that a wrong name or argument fails before any generation."""

    def __init__(
        self, job: Job, spec: RewardSpec, record: RunRecord, feed: Feed, tokenizer: Any, watchdog: Watchdog
    ) -> None:
        self._spec, self._folder, self._digest = spec, RunFolder(job.out), _digest(spec, record)
        self._questions, self._tokenizer = QuestionReader(feed, tokenizer), tokenizer
        self._parser = MessageParser(tokenizer)
        self._keep = job.infer.keep
        self._log = self._folder.storage.log(self._folder.scores)
        columns = dict.fromkeys(name for row in self._questions.rows() for name in row.cells)
        self._rewards = Rewards(job, spec, {"": list(columns)}, watchdog)

    def close(self) -> None:
        self._rewards.close()

    def run(self) -> Iterator[int]:
        """After each chunk, it gives the number of rows that have their rewards."""
        folder, done = self._folder, self._recover()
        # If this job fails, an earlier one's figures must not pass for its own.
        folder.storage.remove(folder.summary)
        for results, answers in self._chunks(done):
            fields = iter(self._fields(answers))
            for result in results:
                own = [next(fields) if "generated" in it else {} for it in samples_of(result)]
                self._log.append(f"{json.dumps(own)}\n".encode())
            self._log.flush(wait=False)
            yield (done := done + len(results))
        self._log.flush()
        # Once there is a summary, these count as being of its rewards.
        folder.storage.remove(folder.parquet)
        if self._keep != "none":
            folder.storage.remove(folder.kept(self._keep))
        write_lines(folder.results, self._with_rewards())
        write_summary(
            folder.summary, RewardSummary.of(read_lines(folder.results), self._rewards.names, self._digest)
        )
        self._log.seal()
        folder.storage.remove(folder.scores)

    def _recover(self) -> int:
        """The rows that an earlier job has scored in the same way. The log has a line for each."""
        header, rows = f"{json.dumps(self._digest)}\n".encode(), 0
        with self._log.open() as file, contextlib.suppress(ValueError):
            size = len(header) if file.readline() == header else 0
            while size and (line := file.readline()).endswith(b"\n") and json.loads(line):
                size, rows = size + len(line), rows + 1
        self._log.truncate(size)
        if not size:
            self._log.append(header)
        return rows

    def _chunks(self, start: int) -> Iterator[tuple[list[Result], list[Answer]]]:
        """A row's samples stay together, for a function that compares them."""
        results, answers = list[Result](), list[Answer]()
        for result, row in zip(read_lines(self._folder.results), self._questions.rows(), strict=True):
            if result["row"] < start:
                continue
            results.append(result)
            if samples := [it for it in samples_of(result) if "generated" in it]:
                question = self._questions.question(row)
                answers += [self._answer(question, it) for it in samples]
            if len(answers) >= _COMPLETIONS_AT_ONCE:
                yield results, answers
                results, answers = [], []
        yield results, answers

    def _answer(self, question: Question, sample: Result) -> Answer:
        answer, message = (
            Answer(question, sample["generated"], self._ids(sample), sample["tokens"]),
            sample.get("message"),
        )
        if "messages" in sample:
            answer = answer._replace(has_crashed=sample["finish"] == "crash")
            return answer.with_chat(sample["messages"], sample.get("environment"))
        chat, parser = question.chat, self._parser
        if not (message and chat and not chat.continues and parser.parses_for_rewards(chat.tools)):
            return answer
        # As in training, a model whose template has no reasoning keeps its <think> tags in the content.
        is_guessed = "reasoning_content" in message and not parser.knows_reasoning
        return answer if is_guessed else answer._replace(messages=[message])

    def _ids(self, sample: Result) -> list[int]:
        return sample.get("token_ids") or self._tokenizer.encode(
            sample["generated"], add_special_tokens=False
        )

    def _fields(self, answers: list[Answer]) -> Iterator[Result]:
        outcome = self._rewards.score(answers, {"global_step": 0, "max_steps": 0}) if answers else {}
        extras = extras_of(outcome)
        for index in range(len(answers)):
            rewards = {name: scores.values[index] for name, scores in outcome.items()}
            fields: Result = {"reward": self._spec.total(rewards.values()), "rewards": rewards}
            yield fields | ({"extra": {name: it[index] for name, it in extras.items()}} if extras else {})

    def _with_rewards(self) -> Iterator[Result]:
        scored: Iterator[Any] = read_lines(self._folder.scores)
        next(scored)
        for result, own in zip(read_lines(self._folder.results), scored, strict=True):
            for sample, fields in zip(samples_of(result), own, strict=True):
                for name in _FIELDS:
                    sample.pop(name, None)
                sample |= fields
            yield result


def _digest(spec: RewardSpec, record: RunRecord) -> str:
    code = {name: it for name, it in record.resolved.code.items() if name.startswith(f"{spec.key}:")}
    folders = (Path(it) for it in spec.paths if is_reward_model(it))
    files = [
        (it.name, it.stat().st_size, it.stat().st_mtime) for own in folders for it in sorted(own.glob("*"))
    ]
    # A function that was sent from Python has no file, so each submission counts as another.
    payload = os.environ.get(PAYLOAD) if any(it.startswith(PREFIX) for it in spec.paths) else None
    return short_hash([spec.paths, spec.weights, spec.answer, spec.regex, code, files, payload])
