"""Hermes' rows spell out their tools, and the tags around a tool's answer. Neither may appear twice."""

import re
from dataclasses import replace
from typing import Any

from stagerun.data.chat.messages import TOOL_ROLES, Chat, Message, wrapped
from stagerun.data.chat.template import Template

_OPENING, _CLOSING = "<tool_response>", "</tool_response>"
_BETWEEN = re.compile(rf"{_CLOSING}\s*{_OPENING}")
_ESCAPE = re.compile(r"\\(?:u([0-9a-fA-F]{4})|[nrt])")


def without_repeats(chat: Chat, template: Template) -> Chat:
    if chat.tools and chat.messages[0]["role"] in ("system", "developer"):
        system = str(chat.messages[0].get("content"))
        if all(_is_listed(tool, system) for tool in chat.tools):
            chat = replace(chat, tools=None)
    if not template.writes(_OPENING, chat):
        return chat
    messages: list[Message] = []
    places = []
    for message in chat.messages:
        places.append(len(messages))
        messages += _bare_answers(message)
    return replace(chat, messages=messages, labelled=[places[it] for it in chat.labelled])


def _is_listed(tool: Any, system: str) -> bool:
    """In JSON or in Python's notation. The example of a call has the name too, but no description."""
    function = wrapped(tool).get("function") if isinstance(tool, dict) else None
    if not isinstance(function, dict):
        return False
    if not re.search(rf"""name["']\s*:\s*["']{re.escape(str(function.get("name")))}["']""", system):
        return False
    return _words(str(function.get("description") or "parameters")) <= _words(system)


def _words(text: str) -> set[str]:
    return set(re.findall(r"\w+", _ESCAPE.sub(lambda it: chr(int(it[1], 16)) if it[1] else " ", text)))


def _bare_answers(message: Message) -> list[Message]:
    content = message.get("content")
    if message["role"] not in TOOL_ROLES or not isinstance(content, str):
        return [message]
    if not ((content := content.strip()).startswith(_OPENING) and content.endswith(_CLOSING)):
        return [message]
    answers = _BETWEEN.split(content[len(_OPENING) : -len(_CLOSING)])
    return [message | {"content": it.strip()} for it in answers]
