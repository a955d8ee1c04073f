"""infer.keep: training rows, made of the completions that scored best and worst."""

import itertools
from collections.abc import Iterator
from typing import Any

from stagerun.rewards.questions import Question, QuestionReader
from stagerun.spec.job import Infer
from stagerun.store.folder import RunFolder, read_lines
from stagerun.store.results.lines import Result, samples_of, write_lines


def write_kept_rows(folder: RunFolder, questions: QuestionReader, keys: Infer) -> int:
    return write_lines(folder.kept(keys.keep), _rows(folder, questions, keys))


def _rows(folder: RunFolder, questions: QuestionReader, keys: Infer) -> Iterator[dict[str, Any]]:
    for result, row in zip(read_lines(folder.results), questions.rows(), strict=True):
        scored = [it for it in samples_of(result) if it.get("reward") is not None and _can_be_taught(it)]
        # Training adds an end token, so a completion that was cut off would teach the model to stop there.
        whole = [it for it in scored if it["finish"] in ("eos", "stop")]
        best = max(whole, key=lambda it: it["reward"], default=None)
        if not best or (keys.min_reward is not None and best["reward"] < keys.min_reward):
            continue
        question = questions.question(row)
        kept = _row(question, best)
        if keys.keep == "best":
            yield kept | {"reward": best["reward"], "input": result["input"]}
            continue
        worst = min(scored, key=lambda it: it["reward"])
        other = _row(question, worst)
        if (
            worst["reward"] < best["reward"]
            and other["completion"] != kept["completion"]
            and other["prompt"] == kept["prompt"]
        ):
            kept["chosen"], kept["rejected"] = kept.pop("completion"), other["completion"]
            yield kept | {
                "chosen_reward": best["reward"],
                "rejected_reward": worst["reward"],
                "input": result["input"],
            }


def _can_be_taught(sample: Result) -> bool:
    """A template cannot write a tool's answer to a call that was malformed."""
    pairs = itertools.pairwise(sample.get("messages", ()))
    if any(
        (it["role"], after["role"]) == ("assistant", "tool") and "tool_calls" not in it for it, after in pairs
    ):
        return False
    return bool(sample["generated"].strip() or sample.get("tool_calls"))


def _row(question: Question, sample: Result) -> dict[str, Any]:
    if "messages" not in sample:
        return question.with_completion(_completion(question, sample))
    count = len(question.prompt)
    return question.with_completion(sample["messages"][count:]) | {"prompt": sample["messages"][:count]}


def _completion(question: Question, sample: Result) -> Any:
    if not question.chat:
        return sample["generated"]
    # The text of a prefilled message goes on exactly where the prefill ends.
    parsed = None if question.chat.continues else sample.get("message")
    return [parsed or {"role": "assistant", "content": sample["generated"]}]
