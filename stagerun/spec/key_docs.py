"""The keys, described for `--help` and for docs/reference/keys.md (`python -m stagerun.spec.key_docs`)."""

import textwrap
from typing import Any, Literal, get_args, get_origin

from stagerun.spec.job import KEYS, Kind, on_resume
from stagerun.tasks.registry import OWN_SECTIONS, tasks_with_key

_OTHER_KINDS_KEYS: dict[Kind, tuple[str, ...]] = {
    "train": ("infer.",),
    "infer": (
        "train.",
        "checkpoint.",
        *(it for it in KEYS if it.partition(".")[0] in OWN_SECTIONS and not tasks_with_key("infer", it)),
    ),
}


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


def _resume_rule(key: str) -> str:
    kinds = [kind for kind in _OTHER_KINDS_KEYS if not key.startswith(_OTHER_KINDS_KEYS[kind])]
    rules = {kind: on_resume(key, kind) for kind in kinds}
    if len(set(rules.values())) == 1:
        return rules[kinds[0]]
    return f"{rules['train']} in training, {rules['infer']} in inference"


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
    rows = [f"| `{key}` | {_default(key)} | {_meaning(key)} | {_resume_rule(key)} |" for key in KEYS]
    head = [
        "# Keys",
        "",
        "Give a key as `key=value` or in the job's YAML: see [jobs](../jobs.md).",
        "`python -m stagerun.spec.key_docs` prints this page.",
        "",
        "The last column says what happens if you change a key and [resume](../checkpoints.md):",
        "",
        "- **free**: the run carries on.",
        "- **notice**: it carries on, and a training run says what changed.",
        "- **repacks**: the same, and the packs differ from those of an unbroken run.",
        "- **same content**: it is refused, unless the model and the tokens are still the same.",
        "- **fixed**: it is refused.",
        "",
        "| Key | Default | Meaning | On resume |",
        "|---|---|---|---|",
    ]
    return "\n".join(head + rows)


if __name__ == "__main__":
    print(key_page())
