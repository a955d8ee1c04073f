"""Marks the control tokens inside a row's own text, so that the tokenizer reads them as plain text."""

import re
from dataclasses import replace
from typing import Any

from stagerun.data.chat.messages import Chat, Message


def escaped(value: Any, tokens: re.Pattern[str]) -> Any:
    """Also in an object's keys, which a template prints as it does the values."""
    from transformers.utils.chat_template_utils import mark_control_tokens

    if isinstance(value, dict):
        return {escaped(name, tokens): escaped(item, tokens) for name, item in value.items()}
    if isinstance(value, list):
        return [escaped(item, tokens) for item in value]
    return mark_control_tokens(value, tokens)


def escaped_chat(chat: Chat, tokens: re.Pattern[str], in_replies: bool) -> Chat | None:
    """None if there is nothing to mark."""
    messages = [_with_parts_joined(it, tokens) for it in chat.messages]
    chosen = [in_replies or it["role"] != "assistant" for it in messages]
    documents = {name: it for name, it in chat.arguments.items() if name in ("tools", "documents")}
    own = [it for it, is_chosen in zip(messages, chosen, strict=True) if is_chosen]
    if not tokens.search(str([own, chat.tools, documents])):
        return None
    return replace(
        chat,
        messages=[escaped(it, tokens) if flag else it for it, flag in zip(messages, chosen, strict=True)],
        tools=escaped(chat.tools, tokens),
        arguments=chat.arguments | escaped(documents, tokens),
    )


def _with_parts_joined(message: Message, tokens: re.Pattern[str]) -> Message:
    """Only where neighbouring parts of its content spell a control token together."""
    parts = message.get("content")
    if not isinstance(parts, list) or not all(isinstance(it, dict) and "text" in it for it in parts):
        return message
    texts = [str(it["text"]) for it in parts]
    if len(tokens.findall("".join(texts))) <= sum(len(tokens.findall(it)) for it in texts):
        return message
    return message | {"content": [{"type": "text", "text": "".join(texts)}]}
