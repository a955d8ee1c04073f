"""Reads chats as people store them. A message keeps its fields, since a template may read any of them."""

import json
import re
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

from stagerun.common.errors import JobError
from stagerun.data.read import cells
from stagerun.data.read.formats.base import plain
from stagerun.data.read.rows import Row

# Finding the assistant's spans takes time that grows with the square of this.
_MOST_MESSAGES = 2000
_CALLERS = ("function_call", "tool_call")
_SPEAKERS = {"human": "user", "tool_response": "tool"}
_SPEAKERS |= dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "model", *_CALLERS), "assistant")
TOOL_ROLES = ("tool", "ipython", "observation", "function", "function_response")
_ROLES = {"system", "developer", "user", "assistant", *_SPEAKERS, *TOOL_ROLES}
_SHAREGPT_FIELDS = {"from": "role", "value": "content"}
REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")
# OLMo 3 has its calls as text, in function_calls.
_CALL_FIELDS = ("tool_calls", "function_calls")
_SAID_IN = ("content", *_CALL_FIELDS, "tool_responses", *REASONING_FIELDS)
_SYSTEM_ALIASES = ("system_prompt", "system_message")
SYSTEM_COLUMNS = ("system", *_SYSTEM_ALIASES)
_THOUGHT = re.compile(r"\s*(<think>.*?</think>)(.*)", re.DOTALL)
# What other trainers call the share of the loss that a message has.
_TRAIN_FIELDS = ("train", "training")
_WEIGHT_FIELDS = (
    "weight",
    "loss",
    "loss_weight",
    "loss_scale",
    "loss_mask",
    "step_loss_mask",
    *_TRAIN_FIELDS,
)
# Axolotl's, for ranges of characters.
_DETAIL_FIELDS = ("train_detail", "training_detail", "reasoning_train_detail", "reasoning_training_detail")
_WHOLE = "and only whole replies of the assistant have labels."
_OFF, _ON = ("0", "0.0", "false"), ("1", "1.0", "true")
_ENDINGS = ("continue_final_message", "add_generation_prompt")
_ABOUT_A_MESSAGE = ("role", "name", "id", "tool_call_id", "masked", *_WEIGHT_FIELDS)

Message = dict[str, Any]


class Omission(NamedTuple):
    """Something in a chat that the model does not get, or that has no effect."""

    text: str
    name: str | None = None
    """The name under which data.ignore allows it. One that has no name only gets a warning."""
    of_loss: bool = False
    """Whether it matters only to a job that has a loss."""

    def refusal(self, row: Row) -> JobError:
        return JobError(f"{row.place}: {self.text} To pass over that, set data.ignore={self.name}.")


HOLDS_IMAGE = Omission("a message holds an image, and this model reads only text.", "media")


@dataclass(frozen=True)
class Chat:
    messages: list[Message]
    labelled: list[int]
    """The messages that have labels."""
    tools: list[Any] | None = None
    arguments: dict[str, Any] = field(default_factory=dict)
    """For the template."""
    omissions: frozenset[Omission] = frozenset()
    is_prompt: bool = False
    """If not, a last message of the assistant's is the reference completion."""
    continues: str | bool | None = None
    """The row's continue_final_message: whether the last message stays open, or which of its fields."""
    adds_generation_prompt: bool | None = None
    """The row's add_generation_prompt."""
    images: tuple[str | bytes, ...] = ()
    """The source of each image part, in order."""

    def for_generation(self) -> Self:
        """It ends in the generation prompt, or in a prefill, unless the row says otherwise."""
        messages, continues = list(self.messages), self.continues
        if continues is None and self.adds_generation_prompt is None:
            continues = bool(messages) and _prefill_in(messages[-1], self.is_prompt)
            while not continues and messages and messages[-1]["role"] == "assistant":
                messages.pop()
        adds_generation_prompt = (
            not continues if self.adds_generation_prompt is None else self.adds_generation_prompt
        )
        return replace(
            self,
            messages=messages,
            labelled=[],
            continues=continues,
            adds_generation_prompt=adds_generation_prompt,
        )

    def with_arguments(self, defaults: dict[str, Any] | None) -> Self:
        """A chat's own arguments for the template win."""
        return replace(self, arguments=defaults | self.arguments) if defaults else self

    def with_tools(self, schemas: list[Any] | None, row: Row) -> Self:
        """Those of the job. A row may list some of them, and then gets only those."""
        if not (schemas and self.tools):
            return replace(self, tools=schemas) if schemas else self
        known = {it["function"]["name"]: it for it in schemas}
        names = [
            wrapped(it).get("function", {}).get("name") if isinstance(it, dict) else it for it in self.tools
        ]
        for name in (it for it in names if not isinstance(it, str) or it not in known):
            raise JobError(
                f"{row.place} lists the tool {name!r:.80}, and the job has only {', '.join(known)}."
            )
        return replace(self, tools=[known[it] for it in names])

    def with_system(self, system: str | None) -> Self:
        """A chat's own system message wins."""
        if not system or not self.messages or self.messages[0]["role"] in ("system", "developer"):
            return self
        messages = [{"role": "system", "content": system}, *self.messages]
        return replace(self, messages=messages, labelled=[index + 1 for index in self.labelled])


def read_chat(row: Row, context: list[Any], turns: list[Any]) -> Chat:
    """No message of `context` has labels."""
    given = context + turns
    if len(given) > _MOST_MESSAGES:
        raise JobError(f"{row.place}: the chat has over {_MOST_MESSAGES:,} messages. Divide it into several.")
    found: set[Omission] = set()
    messages, labelled = _read_messages(row, given, len(context), found)
    tools = _list_in(row, "tools")
    if tools and any(map(_is_sharegpt, given)):
        tools = list(map(wrapped, tools))
    if not tools and (functions := _functions_in(row)):
        tools = list(map(wrapped, functions))
    arguments = _template_arguments(row)
    continues, adds_generation_prompt = (arguments.pop(name, None) for name in _ENDINGS)
    if continues and adds_generation_prompt:
        raise JobError(f"{row.place}: {' and '.join(_ENDINGS)} cannot both be true. Set one to false.")
    chat = Chat(messages, labelled, tools, arguments, frozenset(found))
    chat = replace(chat, continues=continues, adds_generation_prompt=adds_generation_prompt)
    return chat.with_system(_system_in(row, messages))


def extends_turn(previous: Any, turn: Any) -> bool:
    """ms-swift gives each call a message of its own, though the assistant's text and calls are one turn."""
    return plain(_renamed(turn)["role"]) in _CALLERS and said_by(previous)[0] == "assistant"


def calls_a_tool(message: Message) -> bool:
    return any(message.get(name) for name in (*_CALL_FIELDS, "function_call"))


def as_messages(value: Any) -> list[Any] | None:
    """A cell's messages, if it holds one or a list of them. In a table they are JSON text."""
    value = _parsed(value)
    listed = value if isinstance(value, list) else [value]
    return listed if listed and all(map(_is_message, listed)) and any(map(_has_usual_role, listed)) else None


def history_of(row: Row) -> list[Any]:
    """Alpaca's earlier turns, which are pairs of a question and its answer."""
    history = _parsed(cells.optional(row, "history"))
    if isinstance(history, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        return [
            {"role": role, "content": content}
            for pair in history
            for role, content in zip(("user", "assistant"), pair, strict=True)
        ]
    return as_messages(history) or []


def said_by(message: Any) -> tuple[str, Any]:
    """The role and the content of a message in any format."""
    fields = _renamed(message)
    role = plain(fields["role"])
    return _SPEAKERS.get(role, role), fields.get("content")


def wrapped(item: Any) -> Any:
    """A tool or a call, in the envelope that OpenAI's format gives it."""
    if isinstance(item, dict) and "function" not in item and "name" in item:
        envelope = {"id": item["id"]} if "id" in item else {}
        function = {name: value for name, value in item.items() if name not in ("id", "type")}
        return envelope | {"type": "function", "function": function}
    return item


def is_image_part(part: Any) -> bool:
    """Qwen's examples leave the type out."""
    return isinstance(part, dict) and ("image" in str(part["type"]) if "type" in part else "image" in part)


def is_opaque(content: Any) -> bool:
    """Whether a message's content is an object, or a list of anything but typed parts."""
    if isinstance(content, list):
        return not all(isinstance(it, dict) and "type" in it for it in content)
    return isinstance(content, dict)


def _read_messages(
    row: Row, given: list[Any], first_labelled: int, found: set[Omission]
) -> tuple[list[Message], list[int]]:
    messages: list[Message] = []
    has_loss: dict[int, bool] = {}
    for index, turn in enumerate(given):
        message = _message(turn, f"{row.place}, message {index + 1}", found)
        if index and extends_turn(given[index - 1], turn):
            start = messages[-1]
            start["tool_calls"] = [*(start.get("tool_calls") or ()), *message["tool_calls"]]
            if thought := message["content"]:
                start["content"] = _followed_by(start.get("content") or "", thought)
        else:
            messages.append(message)
        if index >= first_labelled:
            own = _has_loss(message, found)
            _check_inner_masks(message, own, found)
            if has_loss.setdefault(len(messages) - 1, own) != own:
                found.add(Omission(f"a reply's text and calls differ in weight, {_WHOLE}", "weight", True))
                has_loss[len(messages) - 1] = True
    return messages, [index for index, it in has_loss.items() if it]


def _followed_by(content: Any, text: str) -> Any:
    return [*content, {"type": "text", "text": text}] if isinstance(content, list) else f"{content}{text}"


def _system_in(row: Row, messages: list[Message]) -> str | None:
    system = cells.optional(row, "system")
    if isinstance(system, list) and all(isinstance(it, dict) and "text" in it for it in system):
        system = "".join(str(it["text"]) for it in system)
    if isinstance(system, list | dict):
        raise JobError(f"{row.place}: the column 'system' must hold a text. Or set data.ignore=system.")
    if isinstance(system, str):
        return system
    for text in (cells.optional(row, name) for name in _SYSTEM_ALIASES):
        # data.prompt may have put it into the question already.
        if isinstance(text, str) and not any(text in str(it.get("content")) for it in messages[:1]):
            return text
    return None


def _prefill_in(message: Message, is_prompt: bool) -> str | bool:
    """The field to continue. DeepSeek and Mistral mark such a message with prefix, and Kimi with partial."""
    is_marked = message.get("prefix") is True or message.get("partial") is True
    if message["role"] != "assistant" or calls_a_tool(message) or not (is_prompt or is_marked):
        return False
    return next((name for name in ("content", *REASONING_FIELDS) if message.get(name)), False)


def _parsed(value: Any) -> Any:
    if isinstance(value, str) and (value == "null" or value.lstrip().startswith(("[", "{"))):
        try:
            return json.loads(value)
        except (ValueError, RecursionError):
            return value
    return value


def _renamed(turn: dict[str, Any]) -> Message:
    """Null fields go, as they do in apply_chat_template."""
    message = {}
    for name, value in turn.items():
        usual = _SHAREGPT_FIELDS.get(plain(name), plain(name))
        if value is not None:
            message[usual if usual in ("role", *_SAID_IN, *_WEIGHT_FIELDS) else name] = value
    return message


def _is_message(value: Any) -> bool:
    if not isinstance(value, dict):
        return False
    fields = _renamed(value)
    return isinstance(fields.get("role"), str) and any(
        name in fields for name in (*_SAID_IN, "function_call")
    )


def _has_usual_role(message: dict[str, Any]) -> bool:
    return plain(_renamed(message)["role"]) in _ROLES


def _is_sharegpt(turn: dict[str, Any]) -> bool:
    return "from" in map(plain, turn)


def _message(turn: Any, place: str, found: set[Omission]) -> Message:
    if not isinstance(turn, dict) or not isinstance((message := _renamed(turn)).get("role"), str):
        raise JobError(f'{place}: a message is an object such as {{"role": "user", "content": "..."}}.')
    role = plain(message["role"])
    if role not in _ROLES:
        text = "a message has a role other than system, user, assistant or tool, and so has no labels."
        found.add(Omission(text))
    elif role in TOOL_ROLES and role != "ipython" and _is_sharegpt(turn):
        message["role"] = "tool"
    else:
        message["role"] = _SPEAKERS.get(role, role)
    if role in _CALLERS:
        thought, calls = "", message.get("content")
        if isinstance(calls, str) and (both := _THOUGHT.match(calls)):
            thought, calls = both.groups()
        calls = calls if isinstance(calls := _parsed(calls), list) else [calls]
        message |= {"content": thought, "tool_calls": list(map(wrapped, calls))}
    elif isinstance(message.get("function_call"), dict) and not message.get("tool_calls"):
        message["tool_calls"] = [wrapped(message["function_call"])]
    if message.get("tool_calls") == "null":
        del message["tool_calls"]
    if message.get("tool_calls"):
        message["tool_calls"] = calls = _parsed(message["tool_calls"])
        if not isinstance(calls, list) or not all(isinstance(call, dict) for call in calls):
            raise JobError(f'{place}: a tool call is JSON such as {{"name": "f", "arguments": {{...}}}}.')
    if not any(name in message for name in _SAID_IN):
        found.add(Omission("a message has no content, and so no labels."))
        for name in (it for it in message if it not in _ABOUT_A_MESSAGE and not cells.is_empty(message[it])):
            found.add(Omission(f"a message has {name!r}, and its text belongs in 'content'.", plain(name)))
    if message.get("images"):
        found.add(HOLDS_IMAGE)
    if isinstance(message.get("content"), list):
        message["content"] = [_part(part, found) for part in message["content"]]
    return message


def _part(part: Any, found: set[Omission]) -> Any:
    if not isinstance(part, dict):
        return part
    if is_image_part(part):
        found.add(HOLDS_IMAGE)
    elif kind := next((it for it in ("audio", "video", "file") if it in str(part.get("type"))), None):
        found.add(Omission(f"a message has a part of {kind}, which stagerun does not read.", "media"))
    elif part.get("text") is None and part.get("type") == "text":
        for name in ("value", "content"):
            if isinstance(part.get(name), str):
                return part | {"text": part[name]}
    return part


def _has_loss(message: Message, found: set[Omission]) -> bool:
    if message["role"] != "assistant" or not any(name in message for name in _SAID_IN):
        return False
    weights = [str(message[name]).lower() for name in _WEIGHT_FIELDS if name in message]
    if message.get("masked") is True or any(weight in _OFF for weight in weights):
        return False
    if any(weight not in _ON for weight in weights):
        found.add(Omission("a reply has a weight other than 0 or 1, and would count as 1.", "weight", True))
    return True


def _check_inner_masks(message: Message, has_loss: bool, found: set[Omission]) -> None:
    """Finds masks that ask for labels on only a part of a message, or on a message that gets none."""
    agreeing = _ON if has_loss else _OFF
    # Data sets give weights to all of their messages, and trainers read only the assistant's.
    names = _WEIGHT_FIELDS if message["role"] == "assistant" else _TRAIN_FIELDS
    for holder in _objects_in(message.get("content")) + ([] if message["role"] == "assistant" else [message]):
        for name in names:
            if holder.get(name) is not None and str(holder[name]).lower() not in agreeing:
                what = f"a {message['role']:.40} message" if holder is message else "a part of a message"
                found.add(Omission(f"{what} has {name}={holder[name]!r:.20}, {_WHOLE}", name, True))
    for name in _DETAIL_FIELDS:
        ranges = _objects_in(_parsed(message.get(name)))
        if ranges and (has_loss or any(it.get("train") for it in ranges)):
            found.add(Omission(f"a message has {name!r}, {_WHOLE}", name, True))


def _objects_in(value: Any) -> list[dict[str, Any]]:
    return [it for it in value if isinstance(it, dict)] if isinstance(value, list) else []


def _list_in(row: Row, column: str) -> list[Any] | None:
    value = _parsed(cells.optional(row, column))
    return None if value is None else list(map(_parsed, cells.as_list(value, row, column)))


def _functions_in(row: Row) -> list[Any]:
    """What OpenAI's tools were called before. A column of that name may also hold anything else."""
    value = _parsed(cells.optional(row, "functions"))
    listed = list(map(_parsed, value)) if isinstance(value, list) else []
    are_functions = all(isinstance(it, dict) and "name" in wrapped(it).get("function", ()) for it in listed)
    return listed if are_functions else []


def _flag(value: Any) -> Any:
    """In a table it is text."""
    return (
        {"true": True, "false": False}.get(value.strip().lower(), value) if isinstance(value, str) else value
    )


def _template_arguments(row: Row) -> dict[str, Any]:
    given = _parsed(cells.optional(row, "chat_template_kwargs")) or {}
    if not isinstance(given, dict):
        raise JobError(
            f'{row.place}: chat_template_kwargs must be an object, such as {{"enable_thinking": false}}.'
        )
    flags = {
        name: _flag(cells.optional(row, name)) for name in (*_ENDINGS, "enable_thinking", "reasoning_effort")
    }
    return {name: value for own in (flags, given) for name, value in own.items() if value is not None}
