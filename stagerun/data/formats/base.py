"""What the readers share: where they stand in a file, its lines, and the limits on a row."""

import io
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO, Any, NamedTuple

from stagerun.errors import JobError

MOST_CHARACTERS = 2**24
MOST_NESTING = 100


class Mark(NamedTuple):
    offset: int = 0
    """Bytes in a file of text, and rows in a columnar one."""
    line: int = 0
    """The lines before it."""


class Record(NamedTuple):
    cells: dict[str, Any]
    line: int
    after: Mark


@dataclass(frozen=True)
class Input:
    name: str
    stream: IO[bytes]
    start: Mark
    headers: list[set[str]]
    """The job can use a header that has all the names of any one of these sets."""
    quotes: bool
    skipped: Counter[str]

    @property
    def is_local(self) -> bool:
        """A file that can be mapped."""
        return isinstance(self.stream, io.BufferedReader)

    def fault(self, line: int, cause: str) -> JobError:
        return JobError(f"{self.name}, line {line}: {cause}")

    def too_large(self, line: int) -> JobError:
        return self.fault(line, f"a row has over {MOST_CHARACTERS:,} characters. Divide it into several.")

    def pieces(self, start: Mark, size: int) -> Iterator[tuple[str, Mark]]:
        """Lines with their endings, cut after `size` characters, each with the place that follows it."""
        self.stream.seek(start.offset)
        # Undecodable bytes are let through only so that the line that holds them can be named.
        text = io.TextIOWrapper(self.stream, "utf-8", "surrogateescape", newline="")
        offset, line = start
        try:
            while piece := text.readline(size):
                try:
                    offset += len(piece.encode())
                except UnicodeEncodeError:
                    raise self.fault(line + 1, "this is not UTF-8 text. Save the file as UTF-8.") from None
                if "\0" in piece:
                    raise self.fault(line + 1, "this is UTF-16 or binary. Save the file as UTF-8 text.")
                line += piece.endswith(("\n", "\r"))
                yield piece, Mark(offset, line)
        finally:
            if not self.stream.closed:
                text.detach()

    def lines(self, start: Mark) -> Iterator[tuple[str, Mark]]:
        """The mark's line is also the number of the line that it follows."""
        for number, (piece, after) in enumerate(self.pieces(start, MOST_CHARACTERS + 1), start.line + 1):
            if len(piece) > MOST_CHARACTERS:
                raise self.too_large(number)
            # Files that were joined with `cat` have byte-order marks in the middle too.
            yield piece.removeprefix("\ufeff"), Mark(after.offset, number)


def plain(name: str) -> str:
    """Letter case and stray spaces do not count in a column's name."""
    return name.strip().lower()
