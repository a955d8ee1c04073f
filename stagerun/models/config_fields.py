"""Finds the fields of a model's config files that no reader here knows. It needs no torch."""

from collections.abc import Container, Mapping
from typing import Any


def unknown_field(config: Mapping[str, Any], known: Container[str]) -> str | None:
    """The first unknown field that is set. Libraries write unused options as null, false or empty."""
    for name, value in config.items():
        if name not in known and not (value is None or value is False or value in ("", [], {})):
            return name
    return None
