"""Refuses YAML whose aliases expand without bound, as nested lists of aliases do."""

import contextlib
import re
from pathlib import Path
from typing import IO

import yaml

from stagerun.common.errors import JobError

# Sizes are in characters. The allowance is for what aliases add, so a file without any may be of any size.
_ALLOWANCE, _NODE_SIZE = 2**20, 32


def compose(source: str | IO[bytes], name: str) -> yaml.Node | None:
    """`yaml.compose`, which expands no alias, for a document that is safe to expand."""
    root = yaml.compose(source, yaml.SafeLoader)
    if root is not None:
        _Expansion(name).size_of(root)
    return root


def load(source: str | IO[bytes], name: str) -> object:
    """`yaml.safe_load`, for a document that is safe to expand."""
    root = compose(source, name)
    return None if root is None else yaml.SafeLoader("").construct_document(root)


def check_card(card: Path) -> None:
    """For the YAML at the top of a data set's README.md, which `datasets` reads and expands."""
    text = card.read_text(encoding="utf-8", errors="replace") if card.is_file() else ""
    if header := re.match(r"\s*---\n.*?\n(?=---)", text, re.DOTALL):
        # Other faults are for `datasets` to name.
        with contextlib.suppress(yaml.YAMLError):
            compose(header[0], str(card))


class _Expansion:
    def __init__(self, name: str) -> None:
        self._name = name
        self._sizes: dict[yaml.Node, float] = {}
        self._added = 0.0

    def size_of(self, node: yaml.Node) -> float:
        if node in self._sizes:
            return self._size_of_alias(node)
        # An alias inside its own anchor never ends.
        self._sizes[node] = float("inf")
        size: float = _NODE_SIZE
        if isinstance(node, yaml.MappingNode):
            size += sum(self.size_of(key) + self.size_of(value) for key, value in node.value)
        elif isinstance(node, yaml.SequenceNode):
            size += sum(self.size_of(item) for item in node.value)
        else:
            size += len(node.value)
        self._sizes[node] = size
        return size

    def _size_of_alias(self, anchor: yaml.Node) -> float:
        self._added += self._sizes[anchor]
        if self._added > _ALLOWANCE:
            raise JobError(
                f"{self._name}, line {anchor.start_mark.line + 1}: the aliases (*name) of this value expand "
                "to too much YAML. Write the values out."
            )
        return self._sizes[anchor]
