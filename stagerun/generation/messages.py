"""Turns a chat's completion into a message, with its reasoning and its tool calls apart.

transformers' `parse_response` does that, given a response template. Few models publish one yet, so the others
get one by the tags that their chat template writes.
"""

import functools
import json
import re
from collections.abc import Sequence
from typing import Any

from stagerun.data.chat.call_formats import CALLS, family_of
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

    def has_call(self, completion: Completion) -> bool:
        """Whether one begins in it, outside its reasoning. It may be malformed."""
        field, text = self._call_field or {}, self._decoded(completion.tokens)
        opening = field.get("open") or ()
        pattern = (
            field.get("open_pattern") or any_of([opening] if isinstance(opening, str) else opening).pattern
        )
        text = re.sub(f"(?s){re.escape(self._opening)}.*?({re.escape(self._closing)}|$)", "", text)
        return bool(re.search(pattern, text, re.DOTALL))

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
        if request.sampling.grammar:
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
        if self._decoded(request.prompt[-_PROMPT_TOKENS:]).rstrip().endswith(self._opening):
            text = self._opening + text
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
        if self._calls and (tools or self._calls["close_pattern"] != r"\Z"):
            fields["tool_calls"] = self._calls
        template = {"start_anchor_pattern": r"\Z", "fields": fields}
        found = self._tokenizer.parse_response(text, template, prefix="", tools=tools)
        return found | {"content": found.get("content", "").strip()}

    def _decoded(self, tokens: Sequence[int]) -> str:
        return self._tokenizer.decode(tokens, clean_up_tokenization_spaces=False)


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _call(function: dict[str, Any]) -> dict[str, Any]:
    """Llama 3 calls the arguments parameters."""
    name, arguments = function["name"], dict(function).get("arguments", function.get("parameters", {}))
    if not (isinstance(name, str) and isinstance(arguments, dict)):
        raise TypeError(function)
    return {"type": "function", "function": {"name": name.strip(), "arguments": arguments}}
