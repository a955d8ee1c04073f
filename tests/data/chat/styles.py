"""Chat templates in the styles of published ones, and a way to encode one row.

Each marks the assistant's text with transformers' own `generation` tag. stagerun does not read that tag, so
the mask that transformers makes from it is an independent reference.
"""

import datetime
import functools
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import tiny

from stagerun.data.encode.encoder import Encoder
from stagerun.data.encode.notes import Notes
from stagerun.data.read.extras import ExtraColumns
from stagerun.data.read.rows import Row
from stagerun.data.read.shapes import Shape
from stagerun.spec.job import Data

CONTROL = [
    "<|open|>",
    "<|end|>",
    "<|done|>",
    "<|call|>",
    "<|user|>",
    "<|assistant|>",
    "<|system|>",
    "<|tool|>",
]
_CALLS = "{% for c in m.tool_calls %}[{{ c.function.name }} {{ c.function.arguments | tojson }}]{% endfor %}"
_ASK = "{% if add_generation_prompt %}<|open|>assistant:{% endif %}"


def _own(text):
    return "{% generation %}" + text + "{% endgeneration %}"


def _turns(reply, other="<|open|>{{ m.role }}:{{ m.content }}<|end|>{{ '\n' }}", ask=_ASK):
    loop = "{% for m in messages %}{% if m.role == 'assistant' %}" + reply + "{% else %}" + other
    return "{% if tools %}{{ tools | tojson }}{% endif %}" + loop + "{% endif %}{% endfor %}" + ask


def _chatml(reply):
    return _turns("<|open|>assistant:" + _own(reply + "<|end|>") + "{{ '\n' }}")


CHATML = _chatml("{{ m.content }}" + _CALLS)
DROPS_EARLIER_REASONING = _chatml(
    "{% set parts = m.content.split('</think>') %}{% if loop.last %}<think>"
    "{{ parts[0].split('<think>')[-1] if parts[1] is defined }}</think>{% endif %}{{ parts[-1] | trim }}"
    + _CALLS
)
DROPS_ALL_REASONING = _chatml("{{ m.content.split('</think>')[-1] }}" + _CALLS)
ENDS_NO_TURN = _turns(
    "<|assistant|>"
    + _own(
        "{{ m.content }}" + _CALLS + "{% if not loop.last %}<|{{ loop.nextitem.role }}|>{% endif %}",
    ),
    "{% if loop.first or loop.previtem.role != 'assistant' %}<|{{ m.role }}|>{% endif %}{{ m.content }}",
    "{% if add_generation_prompt %}<|assistant|>{% endif %}",
)
ANSWERS_INSIDE_THE_TURN = _turns(
    "{% if loop.previtem.role != 'tool' %}<|open|>assistant:{% endif %}"
    + _own("{{ m.content }}" + _CALLS + "{{ '<|tool|>' if m.tool_calls else '<|end|>' }}"),
    "{% if m.role == 'tool' %}({{ m.content }})"
    "{% else %}<|open|>{{ m.role }}:{{ m.content }}<|end|>{% endif %}",
    "{% if add_generation_prompt and messages[-1].role != 'tool' %}<|open|>assistant:{% endif %}",
)
CHANNELS = _turns(
    "<|open|>assistant"
    + _own(
        "{% if m.thinking and loop.last %} analysis:{{ m.thinking }}<|end|><|open|>assistant{% endif %}"
        "{% if m.tool_calls %} to:{{ m.content }}" + _CALLS + "<|call|>"
        "{% else %} final:{{ m.content }}{{ '<|done|>' if loop.last else '<|end|>' }}{% endif %}"
    ),
    "{% if m.role == 'tool' and not loop.previtem.tool_calls %}{{ raise_exception('No call') }}{% endif %}"
    "<|open|>{{ loop.previtem.tool_calls[0].function.name if m.role == 'tool' else m.role }}:"
    "{{ m.content }}<|end|>",
    "{% if add_generation_prompt %}<|open|>assistant{% endif %}",
)
MOVES_THE_SYSTEM_MESSAGE = "{% set asked = messages | selectattr('role', 'eq', 'user') | list %}<s>" + _turns(
    _own(" {{ m.content | trim }}" + _CALLS + "</s>"),
    "{% if m.role != 'system' %}[Q]"
    "{{ messages[0].content if m is sameas asked[-1] and messages[0].role == 'system' }}"
    " {{ m.content }}[/Q]{% endif %}",
    "",
)
NO_CONTROL_TOKENS = _turns(
    "assistant:" + _own("{{ m.content }}" + _CALLS + "{{ '\n\n' }}"),
    "{{ m.role }}:{{ m.content }}{{ '\n\n' }}",
    "{% if add_generation_prompt %}assistant:{% endif %}",
)
# Markers change a text's length, so here the replies have to be found without them.
COUNTS_CHARACTERS = "{{ messages[0].content | length }}" + CHATML
STYLES = {name.lower(): text for name, text in list(globals().items()) if name.isupper() and name[0] != "_"}
del STYLES["control"]


@functools.cache
def tokenizer(template=None):
    made = tiny.tokenizer()
    made.add_tokens(CONTROL, special_tokens=True)
    made.chat_template = template
    return made


def save_model(folder, template=None, **changes):
    tiny.save_model(folder, vocab_size=len(tokenizer()), **changes)
    tokenizer(template).save_pretrained(folder)
    return folder


class Encoded(NamedTuple):
    ids: list[int]
    labelled: list[bool]
    text: str
    replies: list[str]
    """Each stretch of labelled tokens."""
    warnings: str


def encode(cells, template=CHATML, training=True, needs="labels", using=None, **keys):
    using, data = using or tokenizer(template), Data(**keys)
    end = using.eos_token_id
    encoder = Encoder(
        using, 10**6, end if training else None, frozenset([end]), datetime.date.today(), data, needs
    )
    shapes = Shape.candidates(data, needs)
    shape = next(shape for shape in shapes if shape.columns <= cells.keys())
    shape = replace(shape, extras=ExtraColumns(has_loss=training, has_verdicts=training))
    notes = Notes(["rows"])
    [(_, ids, labelled, *_)] = notes.counting(encoder.encode([Row(cells, "rows", 1)], shape))
    edges = np.flatnonzero(np.diff(labelled, prepend=False, append=False)).reshape(-1, 2)
    replies = [using.decode(ids[start:end]) for start, end in edges]
    return Encoded(ids.tolist(), labelled.tolist(), using.decode(ids), replies, "\n".join(notes.warnings()))


def user(content):
    return {"role": "user", "content": content}


def reply(content, **fields):
    return {"role": "assistant", "content": content, **fields}


def call(arguments, name="tide"):
    return {"type": "function", "function": {"name": name, "arguments": arguments}}
