"""Turns a chat's completion into a message, with its reasoning and its tool calls apart.

transformers' `parse_response` does that, given a response template. Few models publish one yet, so the others
get one by the tags that their chat template writes.
"""

import functools
import json
import re
from collections.abc import Sequence
from typing import Any

from stagerun.data.chat.call_formats import CALL_TAGS, CALLS, family_of
from stagerun.data.chat.template import any_of
from stagerun.generation.detokenizer import Detokenizer
from stagerun.generation.request import Completion, Request

# The end of a prompt that can hold a part of the reply, such as an opening tag or a prefill.
_PROMPT_TOKENS = 16
_REASONING = {
    "<|channel|>": ("<|channel|>analysis<|message|>", "<|end|>"),
    "<|channel>": ("<|channel>thought", "<channel|>"),
    "[THINK]": ("[THINK]", "[/THINK]"),
    "": ("<think>", "</think>"),
}
# gpt-oss starts a new message for each part of its reply.
_HEADERS = r"<\|start\|>assistant|<\|channel\|>(?:final|commentary)<\|message\|>|<\|end\|>"


class MessageParser:
    def __init__(
        self, tokenizer: Any, response_template: str | None = None, guesses_reasoning: bool = True
    ) -> None:
        """`response_template` is as in the key. With `guesses_reasoning`, any model may open with <think>."""
        self._tokenizer, self._published = tokenizer, getattr(tokenizer, "response_template", None)
        if response_template:
            self._published = None if response_template in CALLS else json.loads(response_template)
        self._guesses_reasoning = guesses_reasoning
        self._detokenizer = functools.lru_cache(lambda stops: Detokenizer(tokenizer, stops, True))
        special = (it.content for it in tokenizer.added_tokens_decoder.values() if it.special)
        self._special = any_of(special)
        named = tokenizer.chat_template or ""
        source = "\n".join(named.values()) if isinstance(named, dict) else named
        self._calls = CALLS.get(response_template or family_of(source) or "")
        self._opening, self._closing = next(it for text, it in _REASONING.items() if text in source)
        self._reasons = any(it in source for it in (self._opening, self._closing, *filter(None, _REASONING)))

    @property
    def knows_calls(self) -> bool:
        return bool(self._call_field)

    @property
    def knows_reasoning(self) -> bool:
        """Whether the model's own templates set reasoning apart."""
        return bool(self._published or self._reasons)

    def parses_for_rewards(self, tools: list[Any] | None) -> bool:
        """As in TRL. Its rewards for the form of reasoning count on getting the whole text otherwise."""
        return bool(tools or self._published)

    def has_call(self, request: Request, completion: Completion) -> bool:
        """Whether one begins in it, outside its reasoning. It may be malformed."""
        field, text = self._call_field or {}, self._opened_by(request) + self._decoded(completion.tokens)
        text = re.sub(f"(?s){re.escape(self._opening)}.*?({re.escape(self._closing)}|$)", "", text)
        return bool(re.search(_tag(field, "open"), text, re.DOTALL) or re.search(CALL_TAGS, text))

    @property
    def _call_field(self) -> dict[str, Any] | None:
        return self._published.get("fields", {}).get("tool_calls") if self._published else self._calls

    def message(
        self, request: Request, completion: Completion, tools: list[Any] | None
    ) -> dict[str, Any] | None:
        """As a chat template takes one. None if there are tools, and the model's form of a call is unknown.

        A completion that cannot be parsed, such as one that ends within a call, is all content.
        """
        if tools and not (self._published or self._calls):
            return None
        plain = {"role": "assistant", "content": completion.text}
        if request.sampling.grammar or self._ends_within_a_call(completion):
            return plain
        try:
            found = self._parsed(request, completion, tools)
            calls = [_call(it) for call in found.get("tool_calls") or () for it in _listed(call["function"])]
        except (ValueError, LookupError, TypeError, SyntaxError, RecursionError):
            return plain
        parts = {
            "reasoning_content": found.get("reasoning_content") or found.get("thinking"),
            "tool_calls": calls,
        }
        content = found.get("content") or ""
        content = content if request.sampling.special_tokens else self._special.sub("", content).strip()
        if content == completion.text.strip() and not any(parts.values()):
            return plain
        return plain | {"content": content} | {name: it for name, it in parts.items() if it}

    def _parsed(self, request: Request, completion: Completion, tools: list[Any] | None) -> dict[str, Any]:
        detokenizer = self._detokenizer(tuple(request.sampling.stop_strings))
        has_end = completion.finish == "eos"
        text = detokenizer.text(completion.tokens, True, has_end)
        if completion.finish == "stop" and self._special.fullmatch(self._decoded(completion.tokens[-1:])):
            # A stop string inside a special token must not leave the token's first letters behind.
            text = min(text, detokenizer.text(completion.tokens[:-1], True), key=len)
        if self._published:
            text += detokenizer.token_text(completion.tokens[-1]) * has_end
            return self._tokenizer.parse_response(
                text, self._published, prefix=self._decoded(request.prompt), tools=tools
            )
        text = self._opened_by(request) + text
        fields: dict[str, Any] = {
            "reasoning_content": {
                "open": self._opening,
                "close": self._closing,
                "repeats": True,
                "join": "\n",
            },
            "content": {
                "close_pattern": _HEADERS,
                "repeats": True,
                "join": "",
                "content_args": {"strip": False},
            },
        }
        opens_with_it = text.lstrip().startswith(self._opening) and self._closing in text
        if not (self._reasons or (self._guesses_reasoning and opens_with_it)):
            # To a model whose template has no such tag, a stray one is plain text.
            del fields["reasoning_content"]
        if self._calls and (tools or not self._calls["close_pattern"].endswith(r"\Z")):
            fields["tool_calls"] = self._calls
        template = {"start_anchor_pattern": r"\Z", "fields": fields}
        found = self._tokenizer.parse_response(text, template, prefix="", tools=tools)
        return found | {"content": found.get("content", "").strip()}

    def _opened_by(self, request: Request) -> str:
        """The tag of reasoning, if the prompt ends with it."""
        end = self._decoded(request.prompt[-_PROMPT_TOKENS:]).rstrip()
        return self._opening * end.endswith(self._opening)

    def _ends_within_a_call(self, completion: Completion) -> bool:
        """Cut-off JSON fails to parse. Cut-off tags would give a call that lacks its last arguments."""
        field = self._call_field or {}
        if completion.finish in ("eos", "stop") or field.get("content") != "xml-inline":
            return False
        text = self._decoded(completion.tokens).rpartition(self._closing)[2]
        return len(re.findall(_tag(field, "open"), text)) > len(re.findall(_tag(field, "close"), text))

    def _decoded(self, tokens: Sequence[int]) -> str:
        return self._tokenizer.decode(tokens, clean_up_tokenization_spaces=False)


def _tag(field: dict[str, Any], side: str) -> str:
    """The pattern of what opens a response template's field, or closes it."""
    return field.get(f"{side}_pattern") or any_of(_listed(field.get(side) or [])).pattern


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _call(function: dict[str, Any]) -> dict[str, Any]:
    """Some models call the arguments parameters."""
    name, arguments = function["name"], dict(function).get("arguments", function.get("parameters"))
    arguments = {} if arguments is None else arguments
    if not (isinstance(name, str) and isinstance(arguments, dict)):
        raise TypeError(function)
    return {"type": "function", "function": {"name": name.strip(), "arguments": arguments}}
