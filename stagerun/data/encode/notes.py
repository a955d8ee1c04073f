"""Counts the rows about which the user should hear something."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from stagerun.data.read.rows import Row

# A file of prompts and completions may hold either kind of row. Only a mixture deserves a warning.
PROMPT_AS_MESSAGES = "the prompt or the completion holds messages."
PROMPT_AS_TEXT = (
    "the prompt and the completion are plain text and get no chat template, though other rows hold messages. "
    "To make every row a chat, set data.chat=true."
)


@dataclass
class Notes:
    files: list[str]
    counts: dict[str, tuple[int, int, int]] = field(default_factory=dict)
    """For each remark: its rows, and the file's number and the line of the first."""

    def add(self, row: Row, remarks: Iterable[str]) -> None:
        for remark in sorted(set(remarks)):
            rows, file, line = self.counts.get(remark) or (0, self.files.index(row.file), row.line)
            self.counts[remark] = (rows + 1, file, line)

    def warnings(self) -> Iterator[str]:
        for remark, (rows, file, line) in list(self.counts.items()):
            if remark == PROMPT_AS_MESSAGES or (
                remark == PROMPT_AS_TEXT and PROMPT_AS_MESSAGES not in self.counts
            ):
                continue
            place = f"{self.files[file]}, line {line}"
            where = f"1 row ({place})" if rows == 1 else f"{rows:,} rows (the first is {place})"
            yield f"Warning: in {where}, {remark}"
