"""KTO's rows: a prompt, a completion and a label. A preference pair counts as two such rows."""

from collections.abc import Callable
from dataclasses import dataclass, fields, replace

from stagerun.common.errors import JobError
from stagerun.data.chat.messages import Chat
from stagerun.data.read import cells
from stagerun.data.read.extras import NO_EXTRAS, ExtraColumns
from stagerun.data.read.rows import Reader, Row
from stagerun.data.read.shapes import Content, Shape, Texts
from stagerun.data.row_format import RowFormat
from stagerun.data.samples import Pack, Sample
from stagerun.spec.job import Data
from stagerun.tasks.kto.task import DESIRABLE
from stagerun.tasks.preference.packing import is_pair, sides
from stagerun.tasks.preference.row_format import PairFormat
from stagerun.tasks.preference.rows import PairShape, has_pairs


@dataclass(frozen=True)
class RatedShape(Shape):
    """A row whose label judges what the model said after the user's last message."""

    def read(self, row: Row) -> Content:
        for label in self.extras.fields_of(row).values():
            if label not in (0, 1):
                raise JobError(f"{row.place}: the label must be true or false, or 1 or 0, and is {label:g}.")
        content = super().read(row)
        if isinstance(content, Texts) and not content.prompt:
            raise JobError(f"{row.place}: kto needs a prompt and its completion, or a chat. See data.prompt.")
        if isinstance(content, Chat):
            asked = max((at for at, it in enumerate(content.messages) if it["role"] == "user"), default=-1)
            return replace(content, labelled=[at for at in content.labelled if at > asked])
        return content


class KtoFormat(PairFormat):
    usable_row = "usable completion"

    def open(self, files: list[str], data: Data, extras: ExtraColumns = NO_EXTRAS) -> tuple[Reader, Shape]:
        if has_pairs(files, data):
            return super().open(files, data, extras)
        first = Reader(files, data, []).first()
        # kto_tag is LLaMA-Factory's name for it.
        is_tagged = data.label == "label" and cells.optional(first, "kto_tag") is not None
        column = "kto_tag" if is_tagged else data.label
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
