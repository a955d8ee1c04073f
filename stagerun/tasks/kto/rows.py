"""KTO's rows: a prompt, a completion and a label. A preference pair counts as two such rows."""

from collections.abc import Callable
from dataclasses import replace

from stagerun.common.errors import JobError
from stagerun.data.read.extras import NO_EXTRAS, ExtraColumns
from stagerun.data.read.rows import Reader, Row
from stagerun.data.read.shapes import Shape
from stagerun.data.row_format import RowFormat
from stagerun.data.samples import Pack, Sample
from stagerun.spec.job import Data
from stagerun.tasks.kto.task import DESIRABLE
from stagerun.tasks.preference.packing import is_pair, sides
from stagerun.tasks.preference.row_format import PairFormat
from stagerun.tasks.preference.rows import PairShape, has_pairs


class KtoFormat(PairFormat):
    usable_row = "usable completion"

    def open(self, files: list[str], data: Data, extras: ExtraColumns = NO_EXTRAS) -> tuple[Reader, Shape]:
        if has_pairs(files, data):
            return super().open(files, data, extras)
        return RowFormat.open(
            self, files, data, replace(extras, fields=(data.label,), task_fields=(data.label,))
        )

    def documents(self, sample: Sample) -> list[Sample]:
        if is_pair(sample):
            return [
                replace(side, fields={DESIRABLE: 1.0 - index}) for index, side in enumerate(sides(sample))
            ]
        [label] = sample.fields.values()
        return [replace(sample, fields={DESIRABLE: _checked(label, f"Row {sample.row + 1}")})]

    def contents(self, pack: Pack) -> Pack:
        return pack

    def check_row(self, row: Row, shape: Shape) -> None:
        super().check_row(row, shape)
        for label in shape.extras.fields_of(row).values():
            _checked(label, row.place)

    def check_set(self, path: str, reader: Reader, shape: Shape) -> None:
        if isinstance(shape, PairShape):
            super().check_set(path, reader, shape)

    def show(self, sample: Sample, text_of: Callable[[Sample], str]) -> str:
        return "\n".join(
            f"{'Desirable' if it.fields[DESIRABLE] else 'Undesirable'}:\n{text_of(it)}"
            for it in self.documents(sample)
        )


def _checked(label: float, place: str) -> float:
    if label not in (0, 1):
        raise JobError(f"{place}: kto's label must be true or false, or 1 or 0, and is {label:g}.")
    return label
