"""Refuses YAML whose aliases expand without bound, as nested lists of aliases do."""

import contextlib
import math
import re
from itertools import chain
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
        _check_expansion(root, name)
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


def _check_expansion(root: yaml.Node, name: str) -> None:
    sizes: dict[yaml.Node, float] = {}
    added = 0.0

    def size_of(node: yaml.Node) -> float:
        nonlocal added
        # A node that has been seen before is an alias.
        if node in sizes and (added := added + sizes[node]) > _ALLOWANCE:
            raise JobError(
                f"{name}, line {node.start_mark.line + 1}: the aliases (*name) of this value expand "
                "to too much YAML. Write the values out."
            )
        if node not in sizes:
            # An alias inside its own anchor would expand for ever.
            sizes[node] = math.inf
            if isinstance(node, yaml.ScalarNode):
                sizes[node] = _NODE_SIZE + len(node.value)
            else:
                children = chain(*node.value) if isinstance(node, yaml.MappingNode) else node.value
                sizes[node] = _NODE_SIZE + sum(map(size_of, children))
        return sizes[node]

    size_of(root)
