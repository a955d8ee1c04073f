"""One episode, as a generator: it yields what it waits for, and is sent that when it has come."""

import re
from collections.abc import Callable, Generator
from dataclasses import dataclass, replace
from typing import Any

from stagerun.common.errors import JobError
from stagerun.data.chat.messages import Chat, Message
from stagerun.data.encode.encoder import Encoder
from stagerun.episodes.between_turns import tokens_between, within_limit
from stagerun.episodes.client import Crash, ToolProcess, ToolServer
from stagerun.episodes.tools import Result
from stagerun.generation.messages import MessageParser
from stagerun.generation.request import Completion, Episode, Request
from stagerun.models.seeds import seed_for
from stagerun.rewards.questions import Question, QuestionReader

Wait = Request | ToolProcess
"""A turn to sample, for which it is sent the completion. Or a process, whose answer it then takes itself."""
_MALFORMED = Result.of_error("The tool call is malformed, and could not be read.")


@dataclass(frozen=True)
class Rules:
    """What all of a job's episodes have in common."""

    server: ToolServer
    encoder: Encoder
    parser: MessageParser
    max_turns: int
    turn_tokens: int | None
    warn: Callable[[str], None]


class RunningEpisode:
    def __init__(self, rules: Rules, request: Request, question: Question, reader: QuestionReader) -> None:
        """`request` is for one sample, with the limit on the whole episode's tokens."""
        assert question.chat
        self._rules, self._request, self._chat = rules, request, question.chat
        self._row, self._shape, self._spec = question.row, reader.shape, rules.server.spec
        self._process: ToolProcess | None = None
        self._tokens, self._mask, self._messages = list[int](), list[int](), list[Message]()
        self._turns = self._calls = self._errors = 0
        self.has_ended = False
        """Once set, it samples nothing more, though it may still wait for its reward."""

    def run(self, max_length: int) -> Generator[Wait, Any, Completion]:
        """The completion's text is that of the last turn. A JobError is the fault of the user's code."""
        if self._spec.environment:
            yield from self._reset(max_length)
        last = yield from self._take_turns(max_length)
        self.has_ended, environment = True, None
        if self._spec.environment and not last.error and last.finish != "crash":
            environment = yield from self._ask_environment("finish")
        counts, chat = (self._turns, self._calls, self._errors), self._chat.messages + self._messages
        episode = Episode(self._request.prompt, self._request.images, self._mask, chat, *counts, environment)
        return last if last.error else last._replace(tokens=self._tokens, episode=episode)

    def close(self) -> None:
        if self._process:
            self._process.close()
            self._process = None

    def _reset(self, max_length: int) -> Generator[Wait, Any, None]:
        request, seed = self._request, seed_for("reset", self._request.sampling.seed, self._request.row)
        if not (text := (yield from self._ask_environment("reset", dict(self._row.cells), seed, calls=2))):
            return
        if within_limit(self._rules.encoder, text, self._spec.result_tokens) != text:
            raise JobError(f"reset gave over {self._spec.result_tokens:,} tokens. Raise rl.tool_tokens.")
        self._chat = _with_text_added(self._chat, text)
        encoded = self._rules.encoder.encode_chat(self._row, self._chat, self._shape)
        if len(encoded.tokens) >= max_length:
            raise JobError(
                f"with the text of reset, the prompt has {len(encoded.tokens):,} tokens, and no room is left."
            )
        self._request = request._replace(prompt=encoded.tokens.tolist(), images=encoded.images.images)

    def _take_turns(self, max_length: int) -> Generator[Wait, Any, Completion]:
        rules, whole, entropy = self._rules, self._request, 0.0
        allowed = whole.sampling.max_tokens(len(whole.prompt))
        room = min(allowed, max_length - len(whole.prompt))
        while True:
            most = min(room - len(self._tokens), rules.turn_tokens or room)
            sampling = whole.sampling._replace(max_new_tokens=most, max_length=0)
            request = whole._replace(prompt=whole.prompt + self._tokens, sampling=sampling, pauses=True)
            if (turn := (yield request)).error:
                return turn
            self._add(turn.tokens, is_sampled=True)
            self._turns, entropy = self._turns + 1, entropy + turn.entropy
            message = self._parsed(request, turn)
            has_calls = "tool_calls" in message
            is_malformed = bool(self._chat.tools) and not has_calls and rules.parser.has_call(request, turn)
            # A reward must not take a call's arguments for the answer.
            text = message["content"] if has_calls else "" if is_malformed else turn.text
            turn = turn._replace(entropy=entropy, text=text)
            try:
                new = yield from self._answer(message, is_malformed)
            except Crash:
                return turn._replace(finish="crash")
            if not new:
                return turn
            if self._turns == rules.max_turns:
                return turn._replace(finish="turns")
            end_token = turn.tokens[-1] if turn.finish == "eos" else None
            between = tokens_between(rules.encoder, self._chat, new, end_token)
            if len(self._tokens) + len(between) >= room:
                return turn._replace(finish="length" if room == allowed else "context")
            self._add(between, is_sampled=False)
            self._messages += new

    def _add(self, tokens: list[int], is_sampled: bool) -> None:
        self._tokens += tokens
        self._mask += [int(is_sampled)] * len(tokens)

    def _parsed(self, request: Request, turn: Completion) -> Message:
        message = self._rules.parser.message(request, turn, self._chat.tools)
        assert message
        if not self._chat.tools and "tool_calls" in message:
            message = {"role": "assistant", "content": turn.text}
        for number, call in enumerate(message.get("tool_calls", ()), self._calls):
            call["id"] = _call_id(number)
        self._messages.append(message)
        return message

    def _answer(self, message: Message, is_malformed: bool) -> Generator[Wait, Any, list[Message]]:
        """The messages that follow it. With none, the episode is over."""
        request, encoder, most = self._request, self._rules.encoder, self._spec.result_tokens
        seed = seed_for("turn", request.sampling.seed, request.row, request.first_sample, self._turns)
        if calls := [it["function"] for it in message.get("tool_calls", ())]:
            results = yield from self._call(calls, seed)
        elif is_malformed:
            calls, results = [{"name": "unknown"}], [_MALFORMED]
        elif "respond" in self._rules.server.methods:
            text = yield from self._ask_environment("respond", message, seed)
            return [] if text is None else [{"role": "user", "content": within_limit(encoder, text, most)}]
        else:
            return []
        new = []
        for call, result in zip(calls, results, strict=True):
            # The name is the model's own text, and templates print it as it is.
            name, content = re.sub(r"\W", "_", call["name"])[:64], within_limit(encoder, result.text, most)
            new.append(
                {"role": "tool", "name": name, "tool_call_id": _call_id(self._calls), "content": content}
            )
            self._calls, self._errors = self._calls + 1, self._errors + (result.trace is not None)
            if result.trace:
                self._rules.warn(result.trace)
        return new

    def _call(self, calls: list[dict[str, Any]], seed: int) -> Generator[Wait, Any, list[Result]]:
        """After a crash, plain tools go on in a new process. An environment's state is lost with it."""
        offered = [it["function"]["name"] for it in self._chat.tools or ()]
        try:
            return (yield from self._ask("call", calls, offered, seed, calls=len(calls)))
        except Crash as crash:
            self.close()
            self._rules.warn(f"A tool {crash}.")
            if not self._spec.environment:
                return [Result.of_error(f"The tool {crash}.")] * len(calls)
            self._calls, self._errors = self._calls + len(calls), self._errors + len(calls)
            raise

    def _ask_environment(self, method: str, *args: Any, calls: int = 1) -> Generator[Wait, Any, Any]:
        try:
            return (yield from self._ask(method, *args, calls=calls))
        except Crash as crash:
            raise JobError(f"{method} {crash}.") from None

    def _ask(self, method: str, *args: Any, calls: int) -> Generator[Wait, Any, Any]:
        self._process = process = self._process or ToolProcess(self._rules.server)
        process.ask(method, *args, calls=calls)
        yield process
        return process.answer()


def _call_id(number: int) -> str:
    """Mistral's templates require nine letters or digits."""
    return f"call{number % 10**5:05d}"


def _with_text_added(chat: Chat, text: str) -> Chat:
    """To the last message, as in TRL."""
    *earlier, last = chat.messages
    content = last.get("content") or ""
    content = content + text if isinstance(content, str) else [*content, {"type": "text", "text": text}]
    return replace(chat, messages=[*earlier, last | {"content": content}])
