"""CSV and TSV. Every cell is text, as typed.

The header is the first row that has the columns which the job uses, and the separator is the one that makes
it so. That passes over titles, and needs no guess from the cells.
"""

import contextlib
import csv
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from stagerun.common.errors import listed
from stagerun.data.read.formats.base import MOST_CHARACTERS, FilePosition, Input, RawRow, plain, roots

_SEPARATORS = ",;\t|"
# A file with one column has no separator, and any comma in it is text.
_NO_SEPARATOR = "\0"
_HEADER_WITHIN_LINES = 50
# A spreadsheet may save all of these, empty ones included.
_SPREADSHEET_ROWS = 2**20
_SWALLOWED = "rows whose quotes enclose tabs and line breaks (if those are stray, set data.quotes=false)"


@dataclass(frozen=True)
class _Header:
    names: list[str]
    separator: str
    after: FilePosition
    line: str


def _parse(source: Input, lines: Iterable[str], separator: str) -> Iterator[list[str]]:
    quoting: Any = csv.QUOTE_MINIMAL if source.quotes else csv.QUOTE_NONE
    return csv.reader(lines, delimiter=separator, quoting=quoting, strict=True)


def _readings(source: Input) -> Iterator[_Header]:
    """Each way of taking one of the first lines as the header."""
    for line, after in itertools.islice(source.lines(FilePosition()), _HEADER_WITHIN_LINES):
        for separator in [separator for separator in _SEPARATORS if separator in line] + [_NO_SEPARATOR]:
            with contextlib.suppress(csv.Error):
                # A header has no use for the spaces around its names, or around its quotes.
                names = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
                yield _Header([name.strip() for name in names], separator, after, line)


def _find_header(source: Input) -> _Header | None:
    readings: list[_Header] = []
    for header in _readings(source):
        if matches := [wanted for wanted in source.headers if _has_all(header, wanted)]:
            _check_header(source, header, matches[0], readings)
            return header
        readings += [header] if any(header.names) else []
    # No line will do. The likeliest header lets the message about the missing column list the others.
    return next((header for header in readings if all(header.names[:2]) and header.names[1:]), None) or next(
        iter(readings), None
    )


def _has_all(header: _Header, wanted: set[str]) -> bool:
    names = set(map(plain, header.names))
    return all(names.intersection(roots(column)) for column in wanted)


def _given_header(source: Input) -> _Header | None:
    """The separator is the one that gives most of the first rows a cell for each name."""
    names, first = list(source.columns), itertools.islice(source.lines(FilePosition()), _HEADER_WITHIN_LINES)
    lines = [line for line, _ in first]
    if not any(map(str.strip, lines)):
        return None

    def rows_that_fit(separator: str) -> int:
        count = 0
        # The lines may end inside a quoted cell.
        with contextlib.suppress(csv.Error):
            for cells in _parse(source, lines, separator):
                count += len(cells) >= len(names) and not any(map(str.strip, cells[len(names) :]))
        return count

    # A tab is the least likely to be text, so it wins a tie. With no row that fits, reading names the fault.
    present = [separator for separator in "\t,;|" if any(separator in line for line in lines)]
    separator = max(present, key=rows_that_fit) if present and len(names) > 1 else _NO_SEPARATOR
    return _Header(names, separator, FilePosition(), lines[0][len(lines[0].rstrip("\r\n")) :])


def _check_header(source: Input, header: _Header, wanted: set[str], earlier: list[_Header]) -> None:
    line, names = header.after.line, header.names
    for name in wanted:
        if len(same := [other for other in names if plain(other) == name]) > len(set(same)):
            raise source.fault(line, f"two columns are named {same[0]!r}. Rename one.")
    # One word can turn up in any cell. A title, unlike a header, does not fill every column.
    for other in earlier if len(wanted) == 1 and len(names) > 1 else ():
        if other.separator == header.separator and len(other.names) == len(names) and all(other.names):
            raise source.fault(
                other.after.line,
                f"there is no column {min(wanted)!r} among {listed(other.names)}. Name yours with a key "
                f"such as data.text. If the header is line {line}, remove the lines above it.",
            )


def read(source: Input) -> Iterator[RawRow]:
    csv.field_size_limit(MOST_CHARACTERS)
    source = replace(source, most_blank_lines=_SPREADSHEET_ROWS)
    if (header := _given_header(source) if source.columns else _find_header(source)) is None:
        return
    after = source.start if source.start.offset else header.after
    source.skipped["lines passed over above the header"] += (
        0 if source.start.offset or source.columns else header.after.line - 1
    )
    names, namer = header.names, "data.columns" if source.columns else "the header"
    spaced = f"{header.separator} " in header.line

    def lines() -> Iterator[str]:
        nonlocal after
        for line, mark in source.lines(after):
            after = mark
            # Where the file's own lines end in CRLF, so do those inside its cells.
            yield line[:-2] + "\n" if header.line.endswith("\r\n") and line.endswith("\r\n") else line

    number = after.line + 1
    try:
        for cells in _parse(source, lines(), header.separator):
            if not any(map(str.strip, cells)):
                source.skipped["empty rows passed over"] += 1
            elif len(names) > 1 and [cell.strip() for cell in cells] == header.names:
                source.skipped["repeated headers passed over"] += 1
            elif source.columns and len(names) > 1 and list(map(plain, cells)) == list(map(plain, names)):
                source.skipped["headers passed over"] += 1
            elif any(map(str.strip, cells[len(names) :])):
                raise source.fault(
                    number,
                    f"the row has {len(cells)} cells, and {namer} {len(names)}. "
                    + ("Name every column, and put" if source.columns else "Put")
                    + f" quotes around a cell that holds {header.separator!r}.",
                )
            else:
                if header.separator == "\t" and any("\t" in cell and "\n" in cell for cell in cells):
                    source.skipped[_SWALLOWED] += 1
                if spaced and all(cell.startswith(" ") for cell in cells[1:]):
                    source.skipped["rows with a space after each separator, which stays in the text"] += 1
                row = itertools.zip_longest(names, cells[: len(names)])
                yield RawRow({name: cell for name, cell in row if name or cell}, number, after)
            number = after.line + 1
    except csv.Error as error:
        if "field limit" in str(error):
            raise source.too_large(number) from None
        raise source.fault(
            number,
            f"a cell's quotes do not match ({error}). Double each quote inside a quoted cell, "
            "or set data.quotes=false if quotes are plain text in this file.",
        ) from None
