"""How preference pairs get from a file into packs."""

import time
from collections.abc import Callable

from stagerun.common.errors import JobError
from stagerun.data.encode.fit import Fit
from stagerun.data.read.extras import NO_EXTRAS, ExtraColumns
from stagerun.data.read.rows import Reader
from stagerun.data.read.shapes import Shape
from stagerun.data.row_format import RowFormat
from stagerun.data.samples import Pack, Sample
from stagerun.spec.job import Data
from stagerun.tasks.preference.encoding import PairEncoder, PairFit
from stagerun.tasks.preference.packing import Pairs, sides
from stagerun.tasks.preference.rows import PairShape, open_pairs

_SEARCHING_SECONDS = 5


class PairFormat(RowFormat):
    may_split = False
    imitates_completions = False
    usable_row = "usable pair"
    encoder = PairEncoder

    def open(self, files: list[str], data: Data, extras: ExtraColumns = NO_EXTRAS) -> tuple[Reader, Shape]:
        return open_pairs(files, data, extras)

    def fit(self, usual: Fit) -> Fit:
        data = self.job.data
        budget = 2 * usual.limit + 1 if data.overlong == "auto" else data.micro_tokens
        return PairFit(**vars(usual), budget=budget)

    def documents(self, sample: Sample) -> list[Sample]:
        return list(sides(sample))

    def contents(self, pack: Pack) -> Pack:
        return Pairs.of(pack)

    def check_set(self, path: str, reader: Reader, shape: Shape) -> None:
        assert isinstance(shape, PairShape)
        deadline = time.monotonic() + _SEARCHING_SECONDS
        if not any(shape.is_usable(row) or time.monotonic() > deadline for row in reader.rows()):
            raise JobError(f"{path} has no usable pair: in each row the sides are equal, or one is empty.")

    def show(self, sample: Sample, text_of: Callable[[Sample], str]) -> str:
        chosen, rejected = map(text_of, sides(sample))
        return f"Chosen:\n{chosen}\nRejected:\n{rejected}"
