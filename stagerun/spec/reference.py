"""The keys, described for `--help` and for docs/keys.md (`python -m stagerun.spec.reference`)."""

import textwrap
from typing import Any, Literal, get_args, get_origin

from stagerun.spec.job import KEYS, Kind

_OTHER_KINDS_KEYS = {"train": ("infer.",), "infer": ("train.", "checkpoint.")}


def choices(annotation: Any) -> tuple[str, ...]:
    """The words that a key of this type takes, if it takes only some."""
    if get_origin(annotation) is Literal:
        return get_args(annotation)
    return tuple(word for part in get_args(annotation) for word in choices(part))


def _default(key: str) -> str:
    value = KEYS[key].default
    return "" if value is None else str(value).lower()


def _meaning(key: str) -> str:
    words = choices(KEYS[key].annotation)
    text = " ".join(str(KEYS[key].description).split())
    return f"{text} One of: {', '.join(words)}." if len(words) > 1 else text


def key_help(kind: Kind) -> str:
    keys = [key for key in KEYS if not key.startswith(_OTHER_KINDS_KEYS[kind])]
    return "\n".join(
        textwrap.fill(
            _meaning(key),
            110,
            initial_indent=f"  {key}={_default(key)} ".ljust(33),
            subsequent_indent=" " * 33,
        )
        for key in keys
    )


def key_page() -> str:
    rows = [f"| `{key}` | {_default(key)} | {_meaning(key)} |" for key in KEYS]
    head = [
        "# Keys",
        "",
        "Give a key as `key=value` or in the job's YAML: see [jobs](jobs.md).",
        "`python -m stagerun.spec.reference` prints this page.",
        "",
        "| Key | Default | Meaning |",
        "|---|---|---|",
    ]
    return "\n".join(head + rows)


if __name__ == "__main__":
    print(key_page())
