"""What the readers share: where they stand in a file, its lines, and the limits on a row."""

import io
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO, Any, NamedTuple

from stagerun.common.errors import JobError

MOST_CHARACTERS = 2**24
MOST_NESTING = 100
_MOST_BLANK_LINES = 100_000
_CHARACTERS_AS_A_LINE = 64
_BLANK = re.compile(r'[\s\ufeff,;|"]*')


class FilePosition(NamedTuple):
    offset: int = 0
    """Bytes in a file of text, and rows in a columnar one."""
    line: int = 0
    """The lines before it."""


class RawRow(NamedTuple):
    cells: dict[str, Any]
    line: int
    after: FilePosition


@dataclass(frozen=True)
class Input:
    name: str
    stream: IO[bytes]
    start: FilePosition
    headers: list[set[str]]
    """The job can use a header that has all the names of any one of these sets."""
    quotes: bool
    skipped: Counter[str]
    columns: tuple[str, ...] = ()
    """The names for a table that has no header."""
    most_blank_lines: int = _MOST_BLANK_LINES

    def fault(self, line: int, cause: str) -> JobError:
        return JobError(f"{self.name}, line {line}: {cause}")

    def too_large(self, line: int) -> JobError:
        return self.fault(line, f"a row has over {MOST_CHARACTERS:,} characters. Divide it into several.")

    def pieces(self, start: FilePosition, size: int) -> Iterator[tuple[str, FilePosition]]:
        """Lines with their endings, cut after `size` characters, each with the place that follows it."""
        self.stream.seek(start.offset)
        # Undecodable bytes are let through only so that the line that holds them can be named.
        text = io.TextIOWrapper(self.stream, "utf-8", "surrogateescape", newline="")
        offset, line = start
        # A small archive can hold gigabytes of nothing. Each character of content allows one more blank line.
        blanks_allowed = self.most_blank_lines
        try:
            while piece := text.readline(size):
                try:
                    offset += len(piece.encode())
                except UnicodeEncodeError:
                    raise self.fault(line + 1, "this is not UTF-8 text. Save the file as UTF-8.") from None
                if "\0" in piece:
                    raise self.fault(line + 1, "this is UTF-16 or binary. Save the file as UTF-8 text.")
                if _BLANK.fullmatch(piece):
                    blanks_allowed -= 1 + len(piece) // _CHARACTERS_AS_A_LINE
                else:
                    blanks_allowed += len(piece)
                if blanks_allowed < 0:
                    raise self.fault(line + 1, "up to here, the file is nearly all blank. Remove the blanks.")
                line += piece.endswith(("\n", "\r"))
                yield piece, FilePosition(offset, line)
        finally:
            if not self.stream.closed:
                text.detach()

    def lines(self, start: FilePosition) -> Iterator[tuple[str, FilePosition]]:
        """Whole lines. The position after each has that line's number."""
        for number, (piece, after) in enumerate(self.pieces(start, MOST_CHARACTERS + 1), start.line + 1):
            if len(piece) > MOST_CHARACTERS:
                raise self.too_large(number)
            # Files that were joined with `cat` have byte-order marks in the middle too.
            yield piece.removeprefix("\ufeff"), FilePosition(after.offset, number)


def plain(name: str) -> str:
    """Letter case and stray spaces do not count in a column's name."""
    return name.strip().lower()


def roots(path: str) -> list[str]:
    """The columns that a path such as body.messages[0] could start in, the longest first."""
    return [path, *(path[:end] for end in range(len(path) - 1, 0, -1) if path[end] in ".[")]
