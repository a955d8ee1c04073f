"""JSON objects: one on each line, spread over lines, or in an array. None is ever read whole."""

import json
import re
from collections.abc import Iterator
from typing import Any

from stagerun.data.read.formats.base import MOST_CHARACTERS, MOST_NESTING, FilePosition, Input, RawRow

_PIECE = 2**16
_GAP = re.compile(r"[\s\ufeff]*")


class _Number(float):
    """A JSON number that reads as it was typed: 1.50 stays 1.50 in a prompt."""

    def __init__(self, typed: str) -> None:
        self.typed = typed

    def __str__(self) -> str:
        return self.typed


DECODER = json.JSONDecoder(parse_float=_Number)


class _Window:
    """The text that is yet to be parsed."""

    def __init__(self, source: Input, start: FilePosition) -> None:
        self._source = source
        self._pieces = source.pieces(start, _PIECE)
        self._text, self._at = "", 0
        self.mark = start

    def peek(self) -> str:
        """The next character that is not space, or nothing at the end."""
        while True:
            gap = _GAP.match(self._text, self._at)
            self._pass(gap.end() if gap else self._at)
            if self._at < len(self._text) or not self._extend():
                return self._text[self._at : self._at + 1]

    def take(self, character: str) -> bool:
        found = self.peek() == character
        self._pass(self._at + found)
        return found

    def record(self) -> RawRow:
        first = self.peek()
        line, fault = self.mark.line + 1, self._source.fault
        if first != "{":
            found = (
                repr(self._text[self._at : self._at + 30].splitlines()[0]) if first else "the end of the file"
            )
            raise fault(line, f'malformed JSON: expected a row such as {{"text": "..."}}, and found {found}.')
        too_deep = fault(line, f"a row is nested over {MOST_NESTING} levels deep. Flatten it.")
        try:
            cells, end = self._decode(line)
        except RecursionError:
            raise too_deep from None
        except ValueError:
            raise fault(line, "a number has thousands of digits. Put quotes around it.") from None
        typed = self._text[self._at : end]
        if len(typed) > MOST_CHARACTERS:
            raise self._source.too_large(line)
        if typed.count("[") + typed.count("{") > MOST_NESTING and _depth(cells) > MOST_NESTING:
            raise too_deep
        self._pass(end)
        return RawRow(cells, line, self.mark)

    def _decode(self, line: int) -> tuple[dict[str, Any], int]:
        while True:
            try:
                return DECODER.raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                # A fault that has the end of its line in view is no matter of missing text.
                in_view = "\n" in self._text[error.pos :]
                if not in_view and len(self._text) - self._at > MOST_CHARACTERS:
                    raise self._source.too_large(line) from None
                at_line = line + self._text.count("\n", self._at, error.pos)
                if in_view or not self._extend():
                    where = f" on line {at_line}" if at_line > line else f" at column {error.colno}"
                    raise self._source.fault(
                        line, f"malformed JSON{where}: {error.msg.removesuffix(' at')}."
                    ) from None

    def _extend(self) -> bool:
        """Doubles the window, so that parsing a long row again and again costs only twice its length."""
        rest = self._text[self._at :]
        pieces, added = [rest], 0
        for piece, _ in self._pieces:
            pieces.append(piece)
            if (added := added + len(piece)) >= len(rest):
                break
        self._text, self._at = "".join(pieces), 0
        return added > 0

    def _pass(self, end: int) -> None:
        passed, self._at = self._text[self._at : end], end
        self.mark = FilePosition(self.mark.offset + len(passed.encode()), self.mark.line + passed.count("\n"))


def _depth(value: Any) -> int:
    depth, level = 0, [value]
    while level := [item for item in level if isinstance(item, dict | list)]:
        depth += 1
        level = [child for item in level for child in (item.values() if isinstance(item, dict) else item)]
    return depth


def read(source: Input) -> Iterator[RawRow]:
    window = _Window(source, FilePosition())
    in_array = window.take("[")
    if source.start.offset:
        del window
        window = _Window(source, source.start)
    elif in_array and window.peek() != "]":
        yield window.record()
    while in_array and window.take(","):
        yield window.record()
    if in_array and (not window.take("]") or window.peek()):
        raise source.fault(
            window.mark.line + 1, "malformed JSON: expected a comma, or one ] that ends the file."
        )
    while window.peek():
        yield window.record()
