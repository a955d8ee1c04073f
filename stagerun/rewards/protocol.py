"""What goes between the leading rank and the process that runs the reward functions."""

import json
import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from stagerun.generation.messages import MessageParser
from stagerun.generation.request import Completion, Request
from stagerun.rewards.questions import Question
from stagerun.runtime.metric_names import LARGEST_VALUE


class Answer(NamedTuple):
    question: Question
    text: str
    ids: list[int]
    tokens: int
    """How many were sampled. A stored completion may lack their ids, and then has those of its text."""
    messages: list[dict[str, Any]] | None = None
    """For a chat, where they were parsed: all that follow its prompt."""
    environment: dict[str, Any] | None = None
    """As `Episode.environment`."""
    has_crashed: bool = False

    @property
    def completion(self) -> str | list[dict[str, Any]]:
        """In the form of its prompt, and not parsed."""
        is_chat = isinstance(self.question.prompt, list)
        return [{"role": "assistant", "content": self.text}] if is_chat else self.text

    def with_chat(self, chat: list[dict[str, Any]], environment: dict[str, Any] | None) -> "Answer":
        """For an episode. Its environment may have added to the prompt."""
        count = len(self.question.prompt)
        question = self.question._replace(prompt=chat[:count])
        return self._replace(question=question, messages=chat[count:], environment=environment or {})


def answer_of(question: Question, request: Request, completion: Completion, parser: MessageParser) -> Answer:
    answer = Answer(question, completion.text, completion.tokens, len(completion.tokens))
    if episode := completion.episode:
        answer = answer._replace(tokens=sum(episode.mask), has_crashed=completion.finish == "crash")
        return answer.with_chat(episode.messages, episode.environment)
    if not question.chat or question.chat.continues or not parser.parses_for_rewards(question.chat.tools):
        return answer
    message = parser.message(request, completion, question.chat.tools)
    return answer._replace(messages=[message] if message else None)


@dataclass
class Scores:
    """Of one function. The methods are those that TRL hands to it."""

    values: list[float | None] = field(default_factory=list)
    metrics: dict[str, list[float]] = field(default_factory=dict)
    extras: dict[str, list[Any]] = field(default_factory=dict)
    parts: dict[str, list[float | None]] = field(default_factory=dict)
    """The entries of the dicts that a function gave in place of numbers."""

    def log_metric(self, name: str, value: float) -> None:
        number = float(value)
        self.metrics.setdefault(str(name), []).append(
            number * math.inf if abs(number) > LARGEST_VALUE else number
        )

    def log_extra(self, column: str, values: list[Any]) -> None:
        self.extras.setdefault(str(column), []).extend(as_json(list(values)))


def as_json(value: Any) -> Any:
    return json.loads(json.dumps(value, default=lambda it: it.tolist() if hasattr(it, "tolist") else str(it)))


class Failure(NamedTuple):
    what: str
    """It goes on from the function's name."""
    reply: int | None = None
    """Its index, where that is known."""
