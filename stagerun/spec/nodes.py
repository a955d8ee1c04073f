"""-j for nodes that have different numbers of ranks, such as 1x4,2x2."""

import re

from stagerun.common.errors import JobError

_MOST_NODES = 4096


def ranks_of_nodes(j: str) -> list[int]:
    """A bare number is one node with so many ranks."""
    sizes: list[int] = []
    for group in j.lower().split(","):
        found = re.fullmatch(r"\s*(?:([1-9]\d{0,5})x)?([1-9]\d{0,5})\s*", group)
        if not found or len(sizes) + int(found[1] or 1) > _MOST_NODES:
            raise JobError(
                f"-j {j} is not NODESxPROCS, such as 2x8, or a list of those, such as 1x4,1x2. "
                f"A list cannot be elastic, and has at most {_MOST_NODES:,} nodes."
            )
        sizes += [int(found[2])] * int(found[1] or 1)
    return sizes
