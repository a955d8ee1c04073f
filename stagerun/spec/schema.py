"""infer.schema: a JSON schema or a list of choices, given as JSON or as a file."""

import functools
import importlib.util
import json
from pathlib import Path
from typing import Any

from stagerun.common.errors import JobError
from stagerun.spec.paths import refuse_url

# The job travels as one word of a command, and Linux takes 128 KB in one. A file may be indented too.
_MOST_LETTERS, _MOST_FILE_BYTES = 50_000, 2**20
_CONSTRAINTS = {"type", "enum", "const", "$ref", "anyOf", "oneOf", "allOf", "properties", "items"}
# With any whitespace allowed, a weak model writes it until its tokens run out.
_SPACING: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


def schema_text(given: str) -> str:
    """The text goes into the job, so that editing the file does not change a queued run."""
    text: str | bytes = given if given.lstrip().startswith(("{", "[")) else _read(given)
    try:
        schema = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise JobError(f"infer.schema is not valid JSON: {error}.") from None
    is_choices = isinstance(schema, list) and schema and all(it and isinstance(it, str) for it in schema)
    if not (is_choices or isinstance(schema, dict)):
        raise JobError('infer.schema takes a JSON schema, or a list of texts such as ["yes", "no"].')
    if isinstance(schema, dict) and schema and not schema.keys() & _CONSTRAINTS:
        raise JobError(
            "infer.schema has no type, so it would allow any JSON. For an object with a name, write "
            '{"type": "object", "properties": {"name": {"type": "string"}}, "required": ["name"]}.'
        )
    if len(text := json.dumps(schema)) > _MOST_LETTERS:
        raise JobError(
            f"infer.schema has {len(text):,} characters as JSON, and the limit is {_MOST_LETTERS:,}."
        )
    grammar_of(text)
    return text


def require_llguidance() -> None:
    if not importlib.util.find_spec("llguidance"):
        raise JobError("A schema needs llguidance. Install it with `pip install llguidance`.")


@functools.lru_cache
def grammar_of(text: str, owner: str = "infer.schema") -> str:
    schema = json.loads(text)
    require_llguidance()
    from llguidance import LLMatcher

    try:
        if isinstance(schema, list):
            choices = " | ".join(json.dumps(choice, ensure_ascii=False) for choice in schema)
            grammar = LLMatcher.grammar_from_lark(f"start: CHOICE\nCHOICE: {choices}")
        else:
            grammar = LLMatcher.grammar_from_json_schema(schema, defaults=_SPACING)
        fault = LLMatcher.validate_grammar(grammar)
    except ValueError as error:
        fault = str(error)
    if fault:
        raise JobError(f"{owner} cannot be followed: {fault.strip()[:300]}")
    return grammar


def _read(path: str) -> bytes:
    refuse_url("infer.schema", path)
    try:
        with Path(path).expanduser().open("rb") as file:
            content = file.read(_MOST_FILE_BYTES + 1)
    except (OSError, ValueError) as error:
        raise JobError(
            f'infer.schema is no JSON, such as ["yes", "no"], and cannot be read as a file: {error}.'
        ) from None
    if len(content) > _MOST_FILE_BYTES:
        raise JobError(
            f"{path} is too large for infer.schema, which takes up to {_MOST_LETTERS:,} characters."
        )
    return content
