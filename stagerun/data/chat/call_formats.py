"""How the families of models write a tool call, each as a field of a response template of transformers'."""

from typing import Any

from stagerun.common.errors import JobError
from stagerun.spec.episodes import CALL_FORMATS

_NAMED = {"function": {"name": "{name}", "arguments": "{content}"}}
_WHOLE = {"function": "{content}"}


def _calls(opening: str, closing: str, transform: Any = _NAMED, **parser: Any) -> dict[str, Any]:
    field = {"open_pattern": opening, "close_pattern": closing, "repeats": True, "transform": transform}
    return field | {"content": "xml-inline" if "tag_pattern" in parser else "json", "content_args": parser}


CALLS = {
    "qwen3_coder": _calls(
        r"(?:<tool_call>\s*)?<function=(?P<name>[^>]+)>",
        r"</function>(?:\s*</tool_call>)?",
        tag_pattern=r"<parameter=(?P<key>[^>]+)>\n?(?P<value>.*?)\n?</parameter>",
    ),
    "glm": _calls(
        r"<tool_call>\s*(?P<name>[^<\s]+)",
        "</tool_call>",
        tag_pattern=r"<arg_key>(?P<key>.*?)</arg_key>\s*<arg_value>(?P<value>.*?)</arg_value>",
    ),
    "gemma4": _calls(
        r"<\|tool_call>call:(?P<name>[^{]+)",
        r"<tool_call\|>",
        unquoted_keys=True,
        string_delims=[['<|"|>', '<|"|>']],
    ),
    "hermes": _calls("<tool_call>", "</tool_call>", _WHOLE),
    "gpt_oss": _calls(
        r"(?:<\|channel\|>\w+)?\s*to=functions\.(?P<name>[^<\s]+).*?<\|message\|>", r"<\|(?:call|end)\|>"
    ),
    "mistral": _calls(r"\[TOOL_CALLS\](?P<name>[^\[]+)(?:\[CALL_ID\]\w+)?\[ARGS\]", r"(?=\[TOOL_CALLS\])"),
    "mistral_json": _calls(r"\[TOOL_CALLS\]", r"\Z", _WHOLE),
    # It has no tag, so only these names tell a call from an answer in JSON.
    "llama3": _calls(
        r'(?:<\|python_tag\|>)?\{\s*(?:"type":\s*"function",\s*)?"name":\s*"(?P<name>[^"]*)",\s*'
        r'"(?:parameters|arguments)":',
        r"\}\s*\Z",
    ),
}
CALL_TAGS = r"<\|?tool_call>|\[TOOL_CALLS\]|<\|python_tag\|>"
"""These begin a call, even if what follows has the wrong form."""
# For each of CALL_FORMATS, a text that its chat templates have. The first that is found counts.
_SIGNS = (
    "<parameter=",
    "<arg_key>",
    "<|tool_call>",
    "<tool_call>",
    "<|channel|>",
    "[ARGS]",
    "[TOOL_CALLS]",
    "ipython",
)


def family_of(chat_template: str) -> str | None:
    return next(
        (name for name, sign in zip(CALL_FORMATS, _SIGNS, strict=True) if sign in chat_template), None
    )


def unknown_calls(model: str) -> JobError:
    return JobError(
        f"{model} has no response_template, and its chat template writes tool calls in no form that stagerun "
        f"knows. Set rl.response_template to one of {', '.join(CALL_FORMATS)}, or to a response template."
    )
