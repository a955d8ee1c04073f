"""Finds the text that the assistant writes in a rendered chat.

A turn starts where its generation prompt ends, and runs through the first terminator after its own text. A
template may rewrite earlier turns, so a shorter chat is compared with the whole only from its last mark on.
"""

import bisect
import itertools
from collections import defaultdict
from typing import NamedTuple

from stagerun.data.chat.markers import Mark
from stagerun.data.chat.rendering import Rendering
from stagerun.data.chat.template import TemplateRefusal
from stagerun.data.chat.turns import Turns, shared_length


class Span(NamedTuple):
    message: int
    start: int
    end: int
    terminator: str | None


class SpanFinder:
    def __init__(self, rendering: Rendering, turns: Turns) -> None:
        self._rendering = rendering
        self._turns = turns
        self._text = rendering.text
        self._marks = rendering.marks
        self._own: dict[int, list[int]] = defaultdict(list)
        """For each message, its places in `_marks`."""
        self._positions: dict[int, list[int]] = defaultdict(list)
        for place, mark in enumerate(self._marks):
            self._positions[mark.number].append(mark.position)
            if mark.piece.kind != "answer":
                self._own[mark.piece.message].append(place)

    def spans(self) -> list[Span]:
        spans: list[Span] = []
        has_dropped_text = {piece.message for piece in self._rendering.dropped}
        for index in self._rendering.chat.labelled:
            earliest = spans[-1].end if spans else 0
            if self._own[index]:
                spans += self._spans_of(index, earliest)
            # What is left of a turn whose text the template drops would teach the model to say nothing.
            elif index not in has_dropped_text:
                spans += self._span_without_marks(index, earliest)
        return spans

    def _spans_of(self, index: int, earliest: int) -> list[Span]:
        """It has several where the template puts a tool's answer inside the assistant's turn."""
        spans: list[Span] = []
        for _, group in itertools.groupby(enumerate(self._own[index]), lambda it: it[1] - it[0]):
            places = [place for _, place in group]
            first, last = self._marks[places[0]], self._marks[places[-1]]
            start = None if spans else self._start(index, earliest, first.position)
            text_end = last.position
            if self._text.startswith(closing := last.piece.closing.rstrip(), text_end):
                text_end += len(closing)
            span = self._ended(index, first.position if start is None else start, text_end, places[-1] + 1)
            spans.append(span)
        return spans

    def _span_without_marks(self, index: int, earliest: int) -> list[Span]:
        """For a turn that is empty, or holds only tags or a number."""
        place = bisect.bisect_left(self._marks, earliest, key=lambda mark: mark.position)
        while place < len(self._marks) and self._marks[place].piece.message < index:
            place += 1
        start = self._start(index, earliest, self._position(place))
        return [] if start is None else [self._ended(index, start, start, place)]

    def _start(self, index: int, earliest: int, latest: int) -> int | None:
        start, whole = self._end_of_beginning(index, True, latest)
        header = self._turns.header
        if header and not (whole and start >= earliest):
            found = self._text.find(header, max(earliest - len(header), start - len(header) + 1, 0), latest)
            if found >= 0 and found + len(header) > earliest:
                return found + len(header)
        return min(start, latest) if start >= max(earliest, 1) else None

    def _ended(self, index: int, start: int, text_end: int, next_place: int) -> Span:
        limit = self._position(next_place)
        if terminator := self._turns.terminators.search(self._text, text_end, limit):
            return Span(index, start, terminator.end(), terminator[0])
        if next_place < len(self._marks) and self._marks[next_place].piece.kind == "answer":
            # The answer is in this very message, so only a token can tell where it begins.
            ends = [token.end() for token in self._turns.added.finditer(self._text, text_end, limit)]
            return Span(index, start, max(ends, default=text_end), None)
        end, _ = self._end_of_beginning(index + 1, False, text_end)
        return Span(index, start, max(text_end, min(end, limit)), None)

    def _position(self, place: int) -> int:
        return self._marks[place].position if place < len(self._marks) else len(self._text)

    def _end_of_beginning(self, count: int, prompt: bool, latest: int) -> tuple[int, bool]:
        """How far the first `count` messages reach in the text, and whether all of their end is there."""
        try:
            text, marks = self._rendering.beginning(count, prompt)
        except TemplateRefusal:
            return 0, False
        there, here = self._last_shared(marks, latest)
        tail = text[there:]
        shared = shared_length(tail, self._text[here : here + len(tail)])
        return here + shared, shared == len(tail)

    def _last_shared(self, marks: list[Mark], latest: int) -> tuple[int, int]:
        """The position of a shorter chat's last mark, there and in the whole."""
        for mark in reversed(marks):
            if positions := [at for at in self._positions[mark.number] if at <= latest]:
                return mark.position, positions[-1]
        return 0, 0
