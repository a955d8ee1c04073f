"""A line of an OpenAI batch file: its endpoint, and the settings that hold for it alone."""

import json
import time
from collections.abc import Iterable, Mapping, Sequence
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, FiniteFloat, PositiveInt, ValidationError

from stagerun.common.errors import JobError, suggestion
from stagerun.data.read import cells, requests
from stagerun.data.read.responses_api import as_content
from stagerun.data.read.rows import Row
from stagerun.spec.sampling import FILTERS_OFF, MOST_TOP_LOGPROBS

CHAT, COMPLETIONS, RESPONSES, EMBEDDINGS = "chat/completions", "completions", "responses", "embeddings"
_OFF = requests.OFF | {"truncation": "disabled", "background": False, "verbosity": "medium"}
# Fields that belong to another endpoint, and would be misread or passed over.
_FOREIGN = {
    CHAT: {"prompt", "input", "instructions", "reasoning"},
    COMPLETIONS: {"messages", "input", "instructions", "reasoning", "tools"},
    RESPONSES: {"messages", "prompt", "n"},
    EMBEDDINGS: {"prompt", "instructions"},
}
# Beside the body, a setting would be passed over.
_ONLY_IN_BODY = (*requests.LIMITS, "temperature", "top_p", "stop", "response_format", "system", "tools")
_LOGPROBS = "message.output_text.logprobs"


class RowRequest(NamedTuple):
    """What a row asks for, beside its tokens. The token cache holds it as JSON."""

    endpoint: str | None = None
    """None for a row that is no line of a batch file."""
    id: str | None = None
    sampling: Mapping[str, Any] = {}
    """Fields of `Sampling`."""
    schema: str | None = None
    dimensions: int | None = None
    is_chat: bool = False
    tools: list[Any] | None = None
    error: str | None = None
    """Why it cannot be answered."""


class _Text(BaseModel, extra="forbid"):
    format: dict[str, Any] | None = None
    verbosity: Literal["medium"] | None = None


# With a limit, pydantic also refuses half of a surrogate pair.
_Stop = Annotated[str, Field(max_length=2**12)]


class _Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    max_new_tokens: int | None = Field(
        None, ge=1, lt=2**31, validation_alias=AliasChoices("max_completion_tokens", *requests.LIMITS)
    )
    temperature: float | None = Field(None, ge=0)
    top_k: int | None = Field(None, ge=-1)
    top_p: float | None = Field(None, ge=0, le=1)
    min_p: float | None = Field(None, ge=0, le=1)
    repetition_penalty: float | None = Field(None, gt=0)
    samples: int | None = Field(None, ge=1, le=2**12, validation_alias="n")
    seed: int | None = None
    stop: list[_Stop] | _Stop | None = Field(None, validation_alias=AliasChoices("stop", "stop_sequences"))
    logprobs: bool | Annotated[int, Field(ge=0, le=MOST_TOP_LOGPROBS)] | None = None
    top_logprobs: int | None = Field(None, ge=0, le=MOST_TOP_LOGPROBS)
    logit_bias: dict[Annotated[int, Field(ge=0)], FiniteFloat] | None = None
    include: list[Literal["message.output_text.logprobs", "reasoning.encrypted_content"]] = []
    response_format: dict[str, Any] | None = None
    text: _Text = _Text()
    reasoning: dict[Literal["effort", "summary"], str | None] = {}
    tool_choice: Literal["auto", "none"] = "auto"
    parallel_tool_calls: bool = True


class _EmbeddingSettings(BaseModel):
    model_config = ConfigDict(extra="forbid")

    dimensions: PositiveInt | None = None
    encoding_format: Literal["float", "base64"] = "float"


def endpoint_of(row: Row) -> str | None:
    """By its URL, which in Azure's files has no /v1. Any other URL comes back whole."""
    if not isinstance(url := cells.optional(row, "url"), str) or not url.strip():
        return None
    path = url.partition("?")[0].strip(" /").lower()
    return next(
        (it for it in (CHAT, COMPLETIONS, RESPONSES, EMBEDDINGS) if f"/{path}".endswith(f"/{it}")), url
    )


def id_of(row: Row) -> str | None:
    return None if (given := cells.optional(row, "custom_id")) is None else str(given)


def request_in(row: Row, endpoints: Sequence[str]) -> RowRequest:
    """`endpoints` are those that the job answers. Raises JobError for a request that it cannot."""
    body = {name: it for name, it in requests.body_of(row).items() if it is not None}
    usual = CHAT if "messages" in body else COMPLETIONS
    endpoint = endpoint_of(row) or (usual if usual in endpoints else endpoints[0])
    if endpoint not in endpoints:
        answered = ", ".join(f"/v1/{it}" for it in endpoints)
        raise JobError(f"{row.place}: this job answers {answered}, and not {cells.optional(row, 'url'):.80}.")
    if endpoint_of(row) and (foreign := _FOREIGN[endpoint] & body.keys()):
        raise JobError(f"{row.place}: a request to /v1/{endpoint} cannot have {min(foreign)!r}.")
    if endpoint_of(row) and (astray := [it for it in _ONLY_IN_BODY if cells.optional(row, it) is not None]):
        raise JobError(f"{row.place}: {astray[0]!r} stands beside the request's body. Move it inside.")
    given = {
        name: it
        for name, it in body.items()
        if name not in requests.READ | requests.HARMLESS and it != _OFF.get(name)
    }
    if endpoint == EMBEDDINGS:
        given["encoding_format"] = body.get("encoding_format", "float")
        return RowRequest(endpoint, id_of(row), dimensions=_valid(_EmbeddingSettings, given, row).dimensions)
    for name in requests.LIMITS:
        # The newer name wins, as in other servers.
        if name != "max_completion_tokens" and "max_completion_tokens" in given:
            given.pop(name, None)
    settings = _valid(_Settings, given, row)
    schema = _schema(settings.response_format or settings.text.format, row)
    return RowRequest(endpoint, id_of(row), _sampling(settings), schema)


def messages_in(row: Row, given: list[Any]) -> list[Any]:
    """As strict as OpenAI's API is about a message's content."""
    for number, message in enumerate(given, 1):
        if not isinstance(message, dict) or "from" in message:
            continue
        content, may_lack = message.get("content"), message.get("role") == "assistant"
        if not (isinstance(content, str | list | dict) or (content is None and may_lack)):
            raise JobError(
                f"{row.place}, message {number}: its content is {json.dumps(content, default=str):.80}, "
                "and must be a text or a list of parts."
            )
    return [
        it | {"content": as_content(it["content"])} if isinstance(it, dict) and "content" in it else it
        for it in given
    ]


def refuse_repeated_ids(rows: Iterable[Row], seconds: float = float("inf")) -> None:
    places, deadline = dict[str, str](), time.monotonic() + seconds
    for row in rows:
        if (id := id_of(row)) in places:
            raise JobError(
                f"{row.place}: the custom_id {id!r:.80} is also that of {places[id]}. "
                "Give each request its own."
            )
        if id is not None:
            places[id] = row.place
        if time.monotonic() > deadline:
            return


def _valid(model: type[BaseModel], given: dict[str, Any], row: Row) -> Any:
    try:
        return model.model_validate(given)
    except ValidationError as error:
        problem = error.errors()[0]
        name = str(problem["loc"][0])
        why = f"{problem['msg']}."
        if problem["type"] == "extra_forbidden":
            known = [*model.model_fields, *requests.LIMITS]
            why = f"stagerun does not implement that.{suggestion(name, known)}"
        raise JobError(
            f"{row.place}: the request has {name}={json.dumps(given[name], default=str):.80}. {why} "
            f"To pass over it, set data.ignore={name}."
        ) from None


def _sampling(settings: _Settings) -> dict[str, Any]:
    same = {"max_new_tokens", "temperature", "repetition_penalty", "samples", "seed", *FILTERS_OFF}
    found = settings.model_dump(include=same, exclude_none=True)
    if found.get("top_k") == -1:
        found["top_k"] = 0
    if found.get("top_p") == 0:
        found |= {"top_p": 1.0, "temperature": 0.0}
    if "seed" in found:
        found["seed"] %= 2**63
    if (stop := settings.stop) is not None:
        found["stop_strings"] = list(filter(None, [stop] if isinstance(stop, str) else stop))
    if settings.logit_bias:
        found["sequence_bias"] = [[[token], bias] for token, bias in settings.logit_bias.items()]
    # For /v1/completions, logprobs is the number of alternatives.
    is_count = type(settings.logprobs) is int
    if is_count or settings.logprobs or settings.top_logprobs or _LOGPROBS in settings.include:
        found |= {
            "logprobs": True,
            "top_logprobs": settings.logprobs if is_count else settings.top_logprobs or 0,
        }
    return found


def _schema(form: dict[str, Any] | None, row: Row) -> str | None:
    if not form or form.get("type") == "text":
        return None
    if form.get("type") == "json_object":
        return json.dumps({"type": "object"})
    named = form.get("json_schema", form)
    if (
        form.get("type") != "json_schema"
        or not isinstance(named, dict)
        or not isinstance(named.get("schema"), dict)
    ):
        raise JobError(
            f"{row.place}: a response's format must be text, json_object, or json_schema with a schema in it."
        )
    return json.dumps(named["schema"])
