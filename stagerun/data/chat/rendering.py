"""Renders a chat as it was given or, where the template fails on that, with the fewest repairs."""

import itertools
import json
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

from stagerun.data.chat.markers import Mark, Markers, Piece
from stagerun.data.chat.messages import Chat, Omission
from stagerun.data.chat.repairs import REPAIRS
from stagerun.data.chat.template import Template, TemplateRefusal
from stagerun.data.read.formats.base import plain


@dataclass
class Rendering:
    template: Template
    chat: Chat
    prompt: bool
    """Whether it ends in the generation prompt."""
    repairs: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        messages = self.chat.messages
        self.text = self.template.text(self.chat, messages, self.prompt)
        self._markers = Markers(messages, self.template.tags)
        try:
            text, self.marks = self._markers.take_out(
                self.template.text(self.chat, self._markers.messages, self.prompt)
            )
            self._markers_hold = text == self.text
        except TemplateRefusal:
            self._markers_hold = False
        if not self._markers_hold:
            self.marks = self._markers.search(self.text, len(messages))

    def beginning(self, count: int, prompt: bool) -> tuple[str, list[Mark]]:
        """The text and the marks of a chat that has only the first `count` messages."""
        if self._markers_hold:
            return self._markers.take_out(
                self.template.text(self.chat, self._markers.messages[:count], prompt)
            )
        text = self.template.text(self.chat, self.chat.messages[:count], prompt)
        return text, self._markers.search(text, count)

    @cached_property
    def dropped(self) -> list[Piece]:
        shown = {mark.number // 2 for mark in self.marks}
        return [piece for number, piece in enumerate(self._markers.pieces) if number not in shown]

    @cached_property
    def faults(self) -> int:
        """How many things a repair might fix. Templates drop reasoning on purpose."""
        missing = {(piece.message, piece.kind) for piece in self.dropped if piece.kind != "reasoning"}
        return len(missing) + sum(garbled in self.text for garbled in self._garbled_forms())

    def omissions(self) -> Iterator[Omission]:
        """What the template leaves out, in words for the user."""
        chat, advice = self.chat, "Set data.chat_template to one that keeps it."
        for piece in self.dropped:
            message, is_labelled = chat.messages[piece.message], piece.message in chat.labelled
            if piece.kind in ("call", "arguments"):
                text, name = f"a tool call. {advice}", "tool_calls"
            elif piece.kind == "reasoning" and is_labelled and piece.message == len(chat.messages) - 1:
                text, name = f"the reasoning of the last reply. {advice}", "reasoning"
            elif piece.kind == "reasoning" and is_labelled:
                text = (
                    "the reasoning of an earlier reply. To train on it, add a row that ends with that reply."
                )
                name = None
            elif piece.kind == "reasoning":
                continue
            else:
                role = message["role"]
                text = (
                    f"text of a reply. {advice}" if is_labelled else f"text of {role:.40} messages. {advice}"
                )
                # Templates shorten earlier turns on purpose, and many take either a text or a call.
                is_earlier = role == "assistant" and piece.message < len(chat.messages) - 1
                name = None if is_earlier or message.get("tool_calls") else plain(role)
            # A search may miss a piece that the template has rewritten.
            yield Omission(f"the chat template drops {text}", name if self._markers_hold else None)
        if self._drops_tools():
            yield Omission(
                "the chat template drops the tools. Set data.chat_template to one that renders them.", "tools"
            )
        unread = [name for name in chat.arguments if not self.template.reads(name)]
        if unread:
            name = min(unread)[:40]
            yield Omission(
                f"the chat template does not use {name!r}. Check its spelling in chat_template_kwargs.", None
            )

    def _drops_tools(self) -> bool:
        if not self.chat.tools:
            # OLMo 3 has them as text, in a message.
            own = (it.get("functions") for it in self.chat.messages)
            return any(it.strip() not in self.text for it in own if isinstance(it, str) and it != "[]")
        try:
            return self.text == self.template.text(
                replace(self.chat, tools=None), self.chat.messages, self.prompt
            )
        except TemplateRefusal:
            return False

    def _garbled_forms(self) -> Iterator[str]:
        """What a template prints when it takes a list for a string, or JSON text for an object."""
        for message in self.chat.messages:
            content = message.get("content")
            if isinstance(content, list | dict) and repr(content) != json.dumps(content, default=str):
                yield repr(content)
            for call in message.get("tool_calls") or ():
                function = call["function"] if isinstance(call.get("function"), dict) else call
                arguments = function.get("arguments")
                if isinstance(arguments, str) and arguments.lstrip().startswith("{"):
                    yield json.dumps(arguments, ensure_ascii=False)


def render(template: Template, chat: Chat, prompt: bool = False) -> Rendering:
    best: Rendering | None = None
    refusals = []
    for repairs, variant in _variants(chat):
        try:
            rendering = Rendering(template, variant, prompt, repairs)
        except TemplateRefusal as refusal:
            refusals.append(refusal)
            continue
        if not rendering.faults:
            return rendering
        if best is None or rendering.faults < best.faults:
            best = rendering
    if best is None:
        raise refusals[0]
    return best


def _variants(chat: Chat) -> Iterator[tuple[tuple[str, ...], Chat]]:
    """The chat as it is, and then with ever more repairs."""
    yield (), chat
    useful = [name for name, repair in REPAIRS.items() if repair(chat) != chat]
    for count in range(1, len(useful) + 1):
        for names in itertools.combinations(useful, count):
            variant = chat
            for name in names:
                variant = REPAIRS[name](variant)
            yield names, variant
