"""Finds where a template puts each piece of a chat.

The chat is rendered a second time, with a numbered marker before and after each piece of its text. If that
gives the real text once the markers are taken out, they tell where each piece stands, and which are missing.
"""

import itertools
import json
import re
from typing import Any, Literal, NamedTuple

from stagerun.data.chat.messages import REASONING_FIELDS, Message

# Digits pass unchanged through a template's filters, such as tojson and upper.
_PREFIX = "90417352"
_MARKER = re.compile(_PREFIX + r"(\d{8})")

Kind = Literal["text", "reasoning", "call", "arguments", "answer"]


class Piece(NamedTuple):
    message: int
    kind: Kind
    """A call is a function's name. An answer is a tool's, stored in the assistant's own message."""
    text: str
    closing: str
    """The tags that follow it, if it is the last piece of its string."""


class Mark(NamedTuple):
    number: int
    """Piece n begins at 2n, and ends at 2n + 1."""
    piece: Piece
    position: int


class Markers:
    def __init__(self, messages: list[Message], tags: re.Pattern[str]) -> None:
        self.pieces: list[Piece] = []
        self._tags = tags
        self.messages = [self._message(message, index) for index, message in enumerate(messages)]

    def take_out(self, marked: str) -> tuple[str, list[Mark]]:
        """The text without its markers, and where in it they stood."""
        parts = _MARKER.split(marked)
        marks, position, calls = [], 0, set()
        for before, digits in zip(parts[::2], parts[1::2], strict=False):
            position += len(before)
            number = int(digits)
            # A template may repeat a function's name in the header of its answer.
            if number // 2 < len(self.pieces) and number not in calls:
                marks.append(Mark(number, self.pieces[number // 2], position))
                if marks[-1].piece.kind == "call":
                    calls.add(number)
        return "".join(parts[::2]), marks

    def search(self, text: str, messages: int) -> list[Mark]:
        """For a template that markers disturb: looks for the pieces of the first `messages` in order."""
        marks, message, earliest, latest = [], 0, 0, 0
        for number, piece in enumerate(self.pieces):
            if piece.message >= messages:
                break
            if piece.message != message:
                message, earliest = piece.message, latest
            spellings = (piece.text, json.dumps(piece.text, ensure_ascii=False)[1:-1])
            # Within a message, a template may choose another order.
            for start, spelling in itertools.product((latest, earliest), spellings):
                if (at := _find_word(text, spelling, start)) >= 0:
                    marks += [Mark(2 * number, piece, at), Mark(2 * number + 1, piece, at + len(spelling))]
                    latest = max(latest, at + len(spelling))
                    break
        return sorted(marks, key=lambda mark: mark.position)

    def _message(self, message: Message, index: int) -> Message:
        marked = dict(message)
        reasonings: dict[str, str] = {}
        for name in REASONING_FIELDS:
            if isinstance(reasoning := message.get(name), str):
                # Data sets repeat it under several names, of which a template reads one.
                if reasoning not in reasonings:
                    reasonings[reasoning] = self._string(reasoning, index, "reasoning")
                marked[name] = reasonings[reasoning]
        content = message.get("content")
        if isinstance(content, list):
            marked["content"] = [self._part(part, index) for part in content]
        elif content is not None:
            marked["content"] = self._data(content, index, "text")
        if message.get("tool_calls"):
            marked["tool_calls"] = [self._call(call, index) for call in message["tool_calls"]]
        else:
            marked = self._field(marked, "function_calls", index, "arguments")
        if isinstance(answers := message.get("tool_responses"), list):
            marked["tool_responses"] = [self._field(it, "response", index, "answer") for it in answers]
        return marked

    def _part(self, part: Any, index: int) -> Any:
        if not isinstance(part, dict) or "type" not in part:
            return self._data(part, index, "text")
        for name in REASONING_FIELDS:
            part = self._field(part, name, index, "reasoning")
        if "text" in part or part["type"] in REASONING_FIELDS:
            name = "text" if "text" in part else "value"
            return self._field(part, name, index, "reasoning" if part["type"] in REASONING_FIELDS else "text")
        return part

    def _call(self, call: Message, index: int) -> Message:
        if isinstance(call.get("function"), dict):
            return call | {"function": self._call(call["function"], index)}
        call = self._field(call, "name", index, "call")
        # Arguments in a string stay whole, since a template may parse them.
        if isinstance(call.get("arguments"), dict):
            return self._field(call, "arguments", index, "arguments")
        return call

    def _field(self, holder: Any, name: str, index: int, kind: Kind) -> Any:
        if isinstance(holder, dict) and name in holder:
            return holder | {name: self._data(holder[name], index, kind)}
        return holder

    def _data(self, value: Any, index: int, kind: Kind) -> Any:
        if isinstance(value, str):
            return self._string(value, index, kind)
        if isinstance(value, list):
            return [self._data(item, index, kind) for item in value]
        if not isinstance(value, dict):
            return value
        count = len(self.pieces)
        marked = {
            key: item if key == "type" else self._data(item, index, kind) for key, item in value.items()
        }
        if len(self.pieces) > count or not value:
            return marked
        # It holds no text, so only a key can tell where it stands. An end marker keeps the keys' order.
        first = next(iter(value))
        self.pieces.append(Piece(index, kind, str(first), ""))
        return {
            f"{key}{_marker(2 * count + 1)}" if key == first else key: item for key, item in value.items()
        }

    def _string(self, text: str, index: int, kind: Kind) -> str:
        """Tags and outer white space stay outside the markers, since templates cut and trim there."""
        tags = [*self._tags.findall(text), ""]
        segments = self._tags.split(text)
        thinks_until = tags.index("</think>") if "</think>" in tags else -1
        last = max((at for at, segment in enumerate(segments) if segment.strip()), default=0)
        parts = []
        for at, (segment, tag) in enumerate(zip(segments, tags, strict=True)):
            if body := segment.strip():
                before, _, after = segment.partition(body)
                closing = ""
                if at == last:
                    closing = after + "".join(map(str.__add__, tags[at:], segments[at + 1 :]))
                number = 2 * len(self.pieces)
                self.pieces.append(Piece(index, "reasoning" if at <= thinks_until else kind, body, closing))
                segment = before + _marker(number) + body + _marker(number + 1) + after
            parts += [segment, tag]
        return "".join(parts)


def _marker(number: int) -> str:
    return f"{_PREFIX}{number:08d}"


def _find_word(text: str, word: str, start: int) -> int:
    """Prefers a place that is not inside a longer word, as "a" is in "assistant"."""
    first = at = text.find(word, start)
    while at >= 0:
        if not (text[max(0, at - 1) : at].isalnum() or text[at + len(word) : at + len(word) + 1].isalnum()):
            return at
        at = text.find(word, at + 1)
    return first
