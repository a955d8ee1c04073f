"""The text of a completion's tokens, and the stop strings in it."""

import functools
import itertools
import re
from collections.abc import Sequence
from typing import Any

import jinja2

# A character has up to 4 bytes, and each may be a token of its own.
_CHARACTER_TOKENS = 4
_USERS_WORDS = "Some words"


class Detokenizer:
    """A completion continues its prompt, so it keeps the leading space that SentencePiece would drop."""

    def __init__(self, tokenizer: Any, stops: Sequence[str] = (), keeps_special_tokens: bool = False) -> None:
        self._tokenizer, self._stops, self._keeps_special = tokenizer, stops, keeps_special_tokens
        self._lead: list[int] = tokenizer.encode("a", add_special_tokens=False)
        self._lead_length = len(self._decode(self._lead, True))
        self._window = max((len(stop.encode()) for stop in stops), default=0) + _CHARACTER_TOKENS
        self._token_text = functools.cache(lambda token: self._text([token], True))
        self._is_hidden = functools.cache(lambda token: not self._text([token], False))

    def opens_message(self, prompt: Sequence[int]) -> bool:
        """Whether it ends with the chat template's generation prompt. Then the leading space is dropped."""
        opening = self._opening
        tail = prompt[-len(opening.encode()) - _CHARACTER_TOKENS :]
        return bool(opening) and self._text(tail, True).endswith(opening)

    def text(self, tokens: Sequence[int], opens_message: bool = False, has_end_token: bool = False) -> str:
        """Up to its first stop string, and without the end token."""
        text_of = functools.partial(self._text, continues=not opens_message)
        text = text_of(tokens[:-1] if has_end_token else tokens, self._keeps_special)
        text = text[: self._stop_in(text)]
        if not self._stops or (stop := self._stop_in(whole := text_of(tokens, True))) is None:
            return text
        # The stop string may lie in special tokens, which `text` lacks. So the cut is found from the last
        # of those that starts before it.
        before = whole[:stop]
        for index in () if self._keeps_special else reversed(range(len(tokens))):
            if self._is_hidden(tokens[index]) and len(text_of(tokens[:index], True)) < stop:
                end = len(text_of(tokens[: index + 1], True))
                before = text_of(tokens[:index], False) + whole[end:stop]
                break
        return min(text, before, key=len)

    def token_text(self, token: int) -> str:
        """A token that is only part of a character gives U+FFFD."""
        return self._token_text(token)

    def token_bytes(self, token: int) -> bytes:
        """In UTF-8. Those of consecutive tokens join up to whole characters."""
        if "\ufffd" not in (text := self.token_text(token)):
            return text.encode()
        from transformers.convert_slow_tokenizer import bytes_to_unicode

        name = self._tokenizer.convert_ids_to_tokens(token)
        if byte := re.fullmatch(r"<0x(..)>", name):
            return bytes.fromhex(byte[1])
        codes = {letter: code for code, letter in bytes_to_unicode().items()}
        return bytes(map(codes.__getitem__, name)) if codes.keys() >= set(name) else text.encode()

    def count(self, text: str) -> int:
        return len(self._tokenizer.encode(text, add_special_tokens=False, verbose=False))

    def has_just_stopped(self, tokens: Sequence[int], start: int, opens_message: bool = False) -> bool:
        """Whether the newest token of the completion, `tokens[start:]`, ends a stop string."""
        if not self._stops:
            return False
        # Only its end is decoded each time, since decoding it all would take quadratic time.
        count = self._window + _CHARACTER_TOKENS
        ends = {True: list(tokens[max(start, len(tokens) - count) :])}
        if not (self._keeps_special or self._is_hidden(tokens[-1])):
            backwards = (tokens[index] for index in range(len(tokens) - 1, start - 1, -1))
            ends[False] = list(itertools.islice(itertools.filterfalse(self._is_hidden, backwards), count))[
                ::-1
            ]
        if not any(self._stops_in_end(end) for end in {tuple(it) for it in ends.values()}):
            return False
        wholes = (self._text(tokens[start:], special, not opens_message) for special in ends)
        return any(self._stop_in(text) is not None for text in wholes)

    def _stops_in_end(self, tokens: Sequence[int]) -> bool:
        """With byte fallback, a start in the middle of a character garbles all the bytes that follow."""
        for skipped in range(_CHARACTER_TOKENS):
            if self._stop_in(text := self._text(tokens[skipped:], True)) is not None:
                return True
            if not text.startswith("\ufffd"):
                break
        return False

    def _stop_in(self, text: str) -> int | None:
        return min((at for stop in self._stops if (at := text.find(stop)) >= 0), default=None)

    def _text(self, tokens: Sequence[int], with_special: bool, continues: bool = True) -> str:
        if not continues:
            return self._decode(list(tokens), with_special)
        return self._decode([*self._lead, *tokens], with_special)[self._lead_length :]

    def _decode(self, tokens: list[int], with_special: bool) -> str:
        return self._tokenizer.decode(
            tokens, skip_special_tokens=not with_special, clean_up_tokenization_spaces=False
        )

    @functools.cached_property
    def _opening(self) -> str:
        """What the template puts after a user's message. It is empty where that makes no difference."""
        spaced = self._tokenizer.encode(" a", add_special_tokens=False)
        if self._text(spaced, True) == self._decode(spaced, True):
            return ""
        try:
            chat = self._tokenizer.apply_chat_template(
                [{"role": "user", "content": _USERS_WORDS}], tokenize=False, add_generation_prompt=True
            )
        except (ValueError, TypeError, jinja2.TemplateError):
            return ""
        # Around special tokens, decoding may not give the template's spaces back.
        tokens = self._tokenizer.encode(chat, add_special_tokens=False)
        return self._text(tokens, True).partition(_USERS_WORDS)[2]
