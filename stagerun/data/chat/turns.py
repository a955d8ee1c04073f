"""How a template opens and ends the assistant's turn, learned by rendering a few small chats."""

import re
from dataclasses import dataclass
from typing import Any, Self

from stagerun.data.chat.messages import Chat, Message
from stagerun.data.chat.rendering import Rendering, render
from stagerun.data.chat.template import Template, TemplateRefusal, any_of
from stagerun.data.samples import common_length

_SYSTEM = {"role": "system", "content": "System"}
_QUESTION = {"role": "user", "content": "Question"}
_ASSISTANT = {"role": "assistant", "content": "Reply"}
_ANSWER = {"role": "tool", "content": "Answer", "name": "look", "tool_call_id": "call00001"}
_CALL = {"type": "function", "id": "call00001", "function": {"name": "look", "arguments": {"at": "it"}}}
_CALLS = {"role": "assistant", "content": "", "tool_calls": [_CALL]}
_SCHEMA = {"type": "object", "properties": {"at": {"type": "string", "description": "What"}}, "required": []}
_TOOLS = [{"type": "function", "function": {"name": "look", "description": "Looks", "parameters": _SCHEMA}}]
_THOUGHT = {"reasoning_content": "Thought", "thinking": "Thought"}


@dataclass(frozen=True)
class Turns:
    header: str
    """The generation prompt, as far as every assistant turn begins with it."""
    terminators: re.Pattern[str]
    """Matches the tokens that end an assistant turn."""
    stops: frozenset[str]
    """The terminators on which generation must stop. That is all but those that also occur inside a turn."""
    after_reply: str | None
    after_call: str | None
    """The stop tokens of a chat's last turn, without a tool call and with one."""
    control_tokens: frozenset[str]
    """The added tokens that frame the messages."""
    added: re.Pattern[str]
    """Matches any added token."""

    @classmethod
    def of(cls, template: Template, model_stops: frozenset[int]) -> Self:
        tokenizer = template.tokenizer
        added = any_of(filter(str.strip, tokenizer.get_added_vocab()))
        known = set(filter(None, tokenizer.convert_ids_to_tokens(sorted(model_stops))))
        known &= tokenizer.get_added_vocab().keys()
        probes = _Probes(template)
        last, earlier = probes.after(_ASSISTANT), probes.after(_ASSISTANT, _QUESTION)
        inside = set(added.findall("\n".join(probes.insides())))
        terminators = known | _turn_terminators(last, earlier, added, known, inside)
        answered = probes.after(_CALLS, _ANSWER)
        token = _call_terminator(probes.after(_CALLS), answered, added, inside)
        if token and not any_of(terminators).search(answered):
            terminators.add(token)
        pattern = any_of(terminators)
        after_reply = next(iter(pattern.findall(last) + pattern.findall(earlier)), None)
        after_call = next(iter(pattern.findall(answered)), after_reply)
        stops = known | (terminators - inside) | set(filter(None, [after_reply]))
        whole = probes.render(_ASSISTANT, _QUESTION)
        frame = added.findall(whole.text) if whole else []
        return cls(
            probes.header(), pattern, frozenset(stops), after_reply, after_call, frozenset(frame), added
        )


def _turn_terminators(
    last: str, earlier: str, added: re.Pattern[str], known: set[str], inside: set[str]
) -> set[str]:
    """`last` follows a chat's last assistant turn, and `earlier` one that a user's turn follows."""
    closing, between = added.findall(last), added.findall(earlier)
    # Best is a token on which the model already stops, and then one that no turn has inside.
    ranked = sorted(closing, key=lambda token: (token not in known, token in inside))
    for token in ranked:
        if between[: closing.index(token) + 1] == closing[: closing.index(token) + 1]:
            return {token}
    # A template such as GLM's ends no turn, and then this is the token that opens the next.
    following = between[:1] if added.match(earlier.lstrip()) else []
    return {*ranked[:1], *following}


def _call_terminator(last: str, answered: str, added: re.Pattern[str], inside: set[str]) -> str | None:
    """A token of its own that closes the calls, or else the one that opens the tool's answer."""
    shared = common_length(last, answered)
    closing = [match for match in added.finditer(answered) if match.end() <= shared]
    following = [match for match in added.finditer(answered) if match.end() > shared]
    end = following[0].start() if following else shared
    if (
        closing
        and closing[-1][0] not in inside
        and not answered[closing[-1].end() : min(shared, end)].strip()
    ):
        return closing[-1][0]
    return following[0][0] if following and not answered[shared:end].strip() else None


class _Probes:
    def __init__(self, template: Template) -> None:
        self._template = template

    def render(self, *messages: Message, prompt: bool = False) -> Rendering | None:
        """After a question. None if the template refuses that."""
        tools: Any = _TOOLS if any("tool_calls" in message for message in messages) else None
        for opening in ([_QUESTION], [_SYSTEM, _QUESTION]):
            chat = Chat([*opening, *messages], [len(opening)], tools)
            try:
                return render(self._template, chat, prompt)
            except TemplateRefusal:
                continue
        return None

    def after(self, turn: Message, *following: Message) -> str:
        """The text between an assistant message's last piece and the next message's first."""
        rendering = self.render(turn, *following)
        if not rendering or not (own := _positions(rendering, 0)):
            return ""
        later = [position for position in _positions(rendering, 1) if position >= own[-1]]
        return rendering.text[own[-1] : later[0] if later else None]

    def insides(self) -> list[str]:
        """The text within assistant messages that have several pieces."""
        texts = []
        for turn in (
            _ASSISTANT | _THOUGHT,
            _CALLS | _THOUGHT,
            _CALLS | _ASSISTANT,
            _CALLS | {"tool_calls": [_CALL] * 2},
        ):
            if (rendering := self.render(turn)) and (own := _positions(rendering, 0)):
                texts.append(rendering.text[own[0] : own[-1]])
        return texts

    def header(self) -> str:
        bare, prompted, replied = self.render(), self.render(prompt=True), self.render(_ASSISTANT, _QUESTION)
        if not (bare and prompted and replied):
            return ""
        start = shared_length(bare.text, prompted.text)
        return prompted.text[start : shared_length(prompted.text, replied.text)]


def _positions(rendering: Rendering, offset: int) -> list[int]:
    index = rendering.chat.labelled[0] + offset
    return [mark.position for mark in rendering.marks if mark.piece.message == index]


def shared_length(one: str, other: str) -> int:
    """How far two texts agree, short of a tag in which they part."""
    if other.startswith(one):
        return len(one)
    shared = one[: common_length(one, other)]
    tag = re.search(r"<[^<>\s]{0,40}\Z", shared[-41:])
    return len(shared) - len(tag[0]) if tag else len(shared)
