"""infer.schema: a JSON schema or a list of choices, given as JSON or as a file."""

import json
from pathlib import Path
from typing import Any

from stagerun.errors import JobError
from stagerun.spec.paths import refuse_url

_MOST_BYTES = 2**20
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
    grammar_of(schema)
    return json.dumps(schema)


def grammar_of(schema: dict[str, Any] | list[str]) -> str:
    try:
        from llguidance import LLMatcher
    except ImportError:
        raise JobError("infer.schema needs llguidance. Install it with `pip install llguidance`.") from None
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
        raise JobError(f"infer.schema cannot be followed: {fault.strip()[:300]}")
    return grammar


def _read(path: str) -> bytes:
    refuse_url("infer.schema", path)
    try:
        with Path(path).expanduser().open("rb") as file:
            content = file.read(_MOST_BYTES + 1)
    except (OSError, ValueError) as error:
        raise JobError(
            f'infer.schema is no JSON, such as ["yes", "no"], and cannot be read as a file: {error}.'
        ) from None
    if len(content) > _MOST_BYTES:
        raise JobError(f"{path} is too large for infer.schema, which takes up to 1 MB.")
    return content
