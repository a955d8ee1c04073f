"""Marks the control tokens inside a row's own text, so that the tokenizer reads them as plain text."""

import re
from dataclasses import replace
from typing import Any

from stagerun.data.chat.messages import TOOL_ROLES, Chat, Message


def escaped(value: Any, tokens: re.Pattern[str]) -> Any:
    """Also in an object's keys, which a template prints as it does the values."""
    from transformers.utils.chat_template_utils import mark_control_tokens

    if isinstance(value, dict):
        return {escaped(name, tokens): escaped(item, tokens) for name, item in value.items()}
    if isinstance(value, list):
        return [escaped(item, tokens) for item in value]
    return mark_control_tokens(value, tokens)


def escaped_chat(
    chat: Chat, tokens: re.Pattern[str], in_tool_messages: re.Pattern[str], in_assistant_messages: bool
) -> Chat | None:
    """`in_tool_messages` is for a tool's messages. None if there is nothing to mark."""

    def marked(message: Message) -> Message:
        if message["role"] == "assistant" and not in_assistant_messages:
            return message
        own = in_tool_messages if message["role"] in TOOL_ROLES else tokens
        joined = _with_parts_joined(message, own)
        return escaped(joined, own) if own.search(str(joined)) else message

    messages = list(map(marked, chat.messages))
    documents = {name: it for name, it in chat.arguments.items() if name in ("tools", "documents")}
    if messages == chat.messages and not tokens.search(str([chat.tools, documents])):
        return None
    arguments = chat.arguments | escaped(documents, tokens)
    return replace(chat, messages=messages, tools=escaped(chat.tools, tokens), arguments=arguments)


def _with_parts_joined(message: Message, tokens: re.Pattern[str]) -> Message:
    """Only where neighbouring parts of its content spell a control token together."""
    parts = message.get("content")
    if not isinstance(parts, list) or not all(isinstance(it, dict) and "text" in it for it in parts):
        return message
    texts = [str(it["text"]) for it in parts]
    if len(tokens.findall("".join(texts))) <= sum(len(tokens.findall(it)) for it in texts):
        return message
    return message | {"content": [{"type": "text", "text": "".join(texts)}]}
