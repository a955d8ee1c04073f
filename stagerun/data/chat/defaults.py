"""Gives a chat template a system message and arguments as its own defaults, for the tools that serve it."""

import copy
import datetime
import re
from typing import Any

from stagerun.common.errors import JobError
from stagerun.data.chat.messages import Chat
from stagerun.data.chat.rendering import render
from stagerun.data.chat.template import Template, TemplateRefusal
from stagerun.spec.model_format import ModelFormat

# Only the escapes that llama.cpp's Jinja knows too.
_ESCAPES = str.maketrans({"\\": "\\\\", "'": "\\'", "\n": "\\n", "\r": "\\r", "\t": "\\t"})
_QUESTION, _ANSWER = {"role": "user", "content": "Why?"}, {"role": "assistant", "content": "So."}
_PROBES = ([_QUESTION], [_QUESTION, _ANSWER], [_QUESTION, _ANSWER, _QUESTION])


def with_defaults(template: Any, recorded: ModelFormat) -> Any:
    """A model may have several templates, by name."""
    if isinstance(template, dict):
        return {name: with_defaults(it, recorded) for name, it in template.items()}
    return template and _preamble(recorded) + template


def without_defaults(template: Any, recorded: ModelFormat) -> Any:
    """A job has them as keys, which its user can unset."""
    if isinstance(template, dict):
        return {name: without_defaults(it, recorded) for name, it in template.items()}
    return template and template.removeprefix(_preamble(recorded))


def renders_as_trained(tokenizer: Any, recorded: ModelFormat) -> bool:
    """Whether `with_defaults` gives a bare chat the text that training gave it."""
    serving, today = copy.copy(tokenizer), datetime.date.today()
    serving.chat_template = with_defaults(tokenizer.chat_template, recorded)
    ours, theirs = Template(tokenizer, today), Template(serving, today)
    try:
        for messages in _PROBES:
            bare, prompt = Chat(messages, []), messages[-1] is _QUESTION
            chat = Chat(messages, [], arguments=recorded.chat_template_kwargs or {})
            trained = render(ours, chat.with_system(recorded.system), prompt=prompt).text
            if theirs.text(bare, messages, prompt) != trained:
                return False
    except (TemplateRefusal, JobError):
        return False
    return True


def _preamble(recorded: ModelFormat) -> str:
    """Its text is part of the format's version, since `without_defaults` must find it again."""
    lines = [
        f"{{%- if {name} is not defined or {name} is none %}}"
        f"{{%- set {name} = {_literal(value)} %}}{{%- endif %}}\n"
        for name, value in sorted((recorded.chat_template_kwargs or {}).items())
        if re.fullmatch(r"[A-Za-z_]\w*", name)
    ]
    if recorded.system:
        lines.append(
            "{%- if messages and messages[0]['role'] != 'system' and messages[0]['role'] != 'developer' %}"
            f"{{%- set messages = {_literal([{'role': 'system', 'content': recorded.system}])} + messages %}}"
            "{%- endif %}\n"
        )
    return "".join(lines)


def _literal(value: Any) -> str:
    if isinstance(value, str):
        return f"'{value.translate(_ESCAPES)}'"
    if isinstance(value, list):
        return f"[{', '.join(map(_literal, value))}]"
    if isinstance(value, dict):
        # With spaces, so that no two braces meet.
        return "{ " + ", ".join(f"{_literal(key)}: {_literal(it)}" for key, it in value.items()) + " }"
    return str(value).lower()
