"""Counts the rows about which the user should hear something."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from stagerun.data.encode.encoder import Encoded

# A file of prompts and completions may hold either kind of row. Only a mixture deserves a warning.
PROMPT_AS_MESSAGES = "the prompt or the completion holds messages."
PROMPT_AS_TEXT = (
    "the prompt and the completion are plain text and get no chat template, though other rows hold messages. "
    "To make every row a chat, set data.chat=true."
)
HOLDS_CONTROL_TOKEN = (
    "the text holds a control token, such as one that ends a turn, and the model reads it as that token. "
    "To keep it as plain text, set data.control_tokens=text."
)


def unused_key(key: str) -> str:
    return f"data.{key} is not used. It needs chats: set data.chat=true."


@dataclass
class Notes:
    files: list[str]
    counts: dict[str, tuple[int, int, int]] = field(default_factory=dict)
    """For each remark: its rows, and the file's number and the line of the first."""

    def counting(self, rows: Iterable["Encoded"]) -> Iterator["Encoded"]:
        """Passes the rows on."""
        for it in rows:
            for remark in sorted(set(it.remarks)):
                count, file, line = self.counts.get(remark) or (0, self.files.index(it.row.file), it.row.line)
                self.counts[remark] = (count + 1, file, line)
            yield it

    def warnings(self, but: Collection[str] = ()) -> Iterator[str]:
        counts = dict(self.counts)
        silent = PROMPT_AS_MESSAGES if PROMPT_AS_MESSAGES in counts else PROMPT_AS_TEXT
        for remark, (rows, file, line) in counts.items():
            if remark == silent or remark in but:
                continue
            place = f"{self.files[file]}, line {line}"
            where = f"1 row ({place})" if rows == 1 else f"{rows:,} rows (the first is {place})"
            yield f"Warning: in {where}, {remark}"
