"""A model's chat template, as a function from messages to text."""

import datetime
import functools
import inspect
import json
import re
from typing import Any

from jinja2 import TemplateError, TemplateSyntaxError

from stagerun.common.errors import JobError
from stagerun.data.chat.messages import Chat, Message

_CLOCK = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_TAG = re.compile(r"<[^<>\s]{1,40}>|\[/?[A-Z_]{2,30}\]|/(?:no_?)?think")
_SHAREGPT_ROLES = {"user": "human", "assistant": "gpt"}
# Templates are programs, and fail as programs do on a chat that they do not expect.
_FAULTS = (TemplateError, TypeError, ValueError, LookupError, AttributeError, ArithmeticError, RecursionError)


class TemplateRefusal(Exception):
    pass


def any_of(texts: Any) -> re.Pattern[str]:
    """Matches the longest of `texts`, and nothing if there are none."""
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)")


class Template:
    def __init__(self, tokenizer: Any, today: datetime.date) -> None:
        if not tokenizer.chat_template:
            raise JobError(
                f"The rows are chats, but {tokenizer.name_or_path} has no chat template. "
                "Use an instruction-tuned model, or set data.chat_template."
            )
        self.tokenizer = tokenizer
        self._today = today
        named = tokenizer.chat_template
        self.source = "\n".join(named.values()) if isinstance(named, dict) else named
        self.tags = any_of(set(_TAG.findall(self.source)) | {"<think>", "</think>"})
        """Those that it may look for in a message, such as </think>."""
        self._reads_sharegpt = bool(re.search(r"""\[["']from["']\]|\.from\b""", self.source))
        self._roles = {
            ours: theirs
            for ours, theirs in _SHAREGPT_ROLES.items()
            if self._names(theirs) and not self._names(ours)
        }
        parameters = inspect.signature(tokenizer.apply_chat_template).parameters
        self._reserved = set(parameters) - {"tools", "documents"}

    def reads(self, argument: str) -> bool:
        return argument in self.source

    def control_tokens(self) -> re.Pattern[str]:
        try:
            return any_of(self.tokenizer._get_control_tokens(self.source))
        except TemplateSyntaxError as error:
            raise _malformed(error) from None

    def writes(self, tag: str, chat: Chat) -> bool:
        """A model may have a second template for chats with tools."""
        try:
            return tag in self.tokenizer.get_chat_template(tools=chat.arguments.get("tools", chat.tools))
        except ValueError:
            return False

    def text(self, chat: Chat, messages: list[Message], prompt: bool = False) -> str:
        """`messages` with the tools and arguments of `chat`. `prompt` adds the generation prompt."""
        if reserved := self._reserved & chat.arguments.keys():
            raise TemplateRefusal(f"{min(reserved)} is no argument for a template. Remove it.")
        arguments = {"tools": chat.tools} | chat.arguments
        try:
            source = _dated(self.tokenizer.get_chat_template(tools=arguments["tools"]), self._today)
            return self.tokenizer.apply_chat_template(
                list(map(self._in_templates_form, messages)),
                continue_final_message=len(messages) == len(chat.messages) and (chat.continues or False),
                chat_template=source,
                add_generation_prompt=prompt,
                tokenize=False,
                **arguments,
            )
        except TemplateSyntaxError as error:
            raise _malformed(error) from None
        except _FAULTS as error:
            raise TemplateRefusal(str(error)) from None

    def _names(self, role: str) -> bool:
        return f"'{role}'" in self.source or f'"{role}"' in self.source

    def _in_templates_form(self, message: Message) -> Message:
        """Some templates are written for ShareGPT's fields or roles."""
        role = message["role"]
        if self._reads_sharegpt:
            message = message | {"from": _SHAREGPT_ROLES.get(role, role), "value": message.get("content", "")}
        elif role in self._roles:
            message = message | {"role": self._roles[role]}
        return message


def _malformed(error: TemplateSyntaxError) -> JobError:
    return JobError(f"The chat template is malformed at its line {error.lineno}: {error.message}")


@functools.cache
def _dated(template: str, today: datetime.date) -> str:
    """Fixes the date, or a run's tokens would change at midnight. transformers takes no function for it."""
    return _CLOCK.sub(lambda call: json.dumps(today.strftime(call[2]), ensure_ascii=False), template)
