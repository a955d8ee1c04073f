"""A tokenized data set, with random access to its samples."""

from typing import Self

from stagerun.data.encode import Encoder, Tally
from stagerun.data.rows import read_rows
from stagerun.data.samples import Sample
from stagerun.errors import JobError


class Corpus:
    def __init__(self, path: str, encoder: Encoder) -> None:
        self.path = path
        tally = Tally()
        self._samples = list(encoder.samples(read_rows(path), tally))
        self.summary = tally.describe(encoder.limit)
        self.left_out = tally.left_out
        self.token_count = sum(map(len, self._samples))
        self.label_count = sum(int(sample.labelled.sum()) for sample in self._samples)

    def __len__(self) -> int:
        return len(self._samples)

    def __getitem__(self, index: int) -> Sample:
        return self._samples[index]

    def with_labels(self) -> Self:
        if not len(self):
            raise JobError(
                f"{self.path} has no labelled token in its {self.summary}. "
                "Check the columns, or raise data.micro_tokens."
            )
        return self
