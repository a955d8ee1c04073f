"""KTO's rows: a prompt, a completion and a label. A preference pair counts as two such rows."""

from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from typing import Any

from stagerun.common.errors import JobError
from stagerun.data.chat.messages import Chat
from stagerun.data.pack.batches import Feed
from stagerun.data.pack.hooks import Packing
from stagerun.data.pack.packer import Packer
from stagerun.data.read import cells
from stagerun.data.read.extras import NO_EXTRAS, ExtraColumns
from stagerun.data.read.rows import Reader, Row
from stagerun.data.read.shapes import Content, Shape, Texts, ignored_by
from stagerun.data.row_format import RowFormat
from stagerun.data.samples import Pack, Sample
from stagerun.data.selectors import first_fit
from stagerun.spec.job import Data
from stagerun.tasks.kto.task import DESIRABLE
from stagerun.tasks.preference.packing import is_pair, sides
from stagerun.tasks.preference.row_format import PairFormat
from stagerun.tasks.preference.rows import PairShape, first_row, side_columns

_LABELS = ("true", "false", "1", "0", "1.0", "0.0")


@dataclass(frozen=True)
class RatedShape(Shape):
    """A row whose label judges what the model said after the user's last message."""

    def read(self, row: Row) -> Content:
        [column] = self.extras.fields
        if str(label := cells.cell(row, column, "data.label")).strip().lower() not in _LABELS:
            raise JobError(f"{row.place}: the label must be true or false, or 1 or 0, and is {label!r:.80}.")
        content = super().read(row)
        if isinstance(content, Texts) and not content.prompt:
            raise JobError(f"{row.place}: kto needs a prompt and its completion, or a chat. See data.prompt.")
        if isinstance(content, Chat):
            asked = max((at for at, it in enumerate(content.messages) if it["role"] == "user"), default=-1)
            return replace(content, labelled=[at for at in content.labelled if at > asked])
        return content


@dataclass(frozen=True)
class MixedFeed(Feed):
    """Good and bad completions often differ in length, so the tightest packs would sort them by label."""

    def packer_at(self, epoch: int, state: dict[str, Any] | None = None) -> Packer:
        in_order = replace(self, packing=Packing(selector=first_fit)) if self.packing == Packing() else self
        return Feed.packer_at(in_order, epoch, state)


class KtoFormat(PairFormat):
    feed = MixedFeed
    usable_row = "usable completion"

    def open(self, files: list[str], data: Data, extras: ExtraColumns = NO_EXTRAS) -> tuple[Reader, Shape]:
        first = first_row(files, data)
        # kto_tag is LLaMA-Factory's name for it.
        is_tagged = data.label == "label" and cells.optional(first, "kto_tag") is not None
        column = "kto_tag" if is_tagged else data.label
        if _holds_pair(first, data, column):
            return super().open(files, data, extras)
        cells.cell(first, column, "data.label")
        extras = replace(extras, fields=(column,), task_fields=(column,))
        reader, shape = RowFormat.open(self, files, data, extras)
        return reader, RatedShape(**{it.name: getattr(shape, it.name) for it in fields(shape)})

    def documents(self, sample: Sample) -> list[Sample]:
        if is_pair(sample):
            return [
                replace(side, fields={DESIRABLE: 1.0 - index}) for index, side in enumerate(sides(sample))
            ]
        [label] = sample.fields.values()
        return [replace(sample, fields={DESIRABLE: label})]

    def contents(self, pack: Pack) -> Pack:
        return pack

    def check_set(self, path: str, reader: Reader, shape: Shape) -> None:
        if isinstance(shape, PairShape):
            super().check_set(path, reader, shape)

    def show(self, sample: Sample, text_of: Callable[[Sample], str]) -> str:
        return "\n".join(
            f"{'Desirable' if it.fields[DESIRABLE] else 'Undesirable'}:\n{text_of(it)}"
            for it in self.documents(sample)
        )


def _holds_pair(row: Row, data: Data, label: str) -> bool:
    """Keys decide. Without any, a row that is both a pair and rated is refused."""
    if data.chosen or data.rejected:
        return True
    if data.completion or data.messages or not (columns := side_columns(row)):
        return False
    if label in ignored_by(data) or str(cells.optional(row, label)).strip().lower() not in _LABELS:
        return True
    if not cells.is_empty(cells.optional(row, columns[1])):
        raise JobError(
            f"{row.place}: this row has a pair, in {columns[0]!r} and {columns[1]!r}, and also a {label!r}. "
            f"To learn from the pairs, set data.ignore={label}. To learn from the labels, set "
            f"data.completion or data.messages, and data.ignore={columns[1]}."
        )
    return False
