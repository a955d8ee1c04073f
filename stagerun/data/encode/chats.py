"""The tokens of a chat: it goes through the model's template, and the assistant's turns get labels."""

import contextlib
import functools
import re
from dataclasses import replace
from functools import cached_property

import numpy as np

from stagerun.common.errors import JobError
from stagerun.data.chat.assistant_spans import Span, SpanFinder
from stagerun.data.chat.escaping import escaped_chat
from stagerun.data.chat.messages import TOOL_ROLES, Chat, is_opaque
from stagerun.data.chat.rendering import Rendering, render
from stagerun.data.chat.template import Template, TemplateRefusal, any_of
from stagerun.data.chat.turns import Turns
from stagerun.data.chat.written_out import without_repeats
from stagerun.data.encode.notes import HOLDS_CONTROL_TOKEN
from stagerun.data.encode.settings import EncoderSettings, Prepared
from stagerun.data.encode.tokenizing import Tokenized
from stagerun.data.images import files
from stagerun.data.images.processor import FoundImages, RowImages
from stagerun.data.read import cells
from stagerun.data.read.rows import Row
from stagerun.data.read.shapes import Shape

_LIKE_A_ROLE = re.compile(r"<[|\uff5c].+[|\uff5c]>")
_USERS_WORDS = "What a user asks"
_NO_STOP = (
    "the chat template ends an earlier reply in no token on which generation can stop. "
    "Only a chat's last reply teaches the model to stop."
)


class ChatEncoder:
    def __init__(self, settings: EncoderSettings) -> None:
        self._settings, self._data = settings, settings.data

    def prepare(self, row: Row, chat: Chat, shape: Shape) -> Prepared:
        if chat.images and not self._settings.processor:
            raise FoundImages(
                f"{row.place}: this row has an image, and the stream's first rows have none. "
                "Set data.images=images, and choose another --out."
            )
        if chat.images or (self._data.chat == "prompts" and shape.kind in ("exchange", "question")):
            self._refuse_rendered_prompt(row, chat)
        chat = self._for_the_task(row, chat, shape)
        remarks = [it.text for it in chat.omissions if not it.name]
        if not chat.messages:
            return Prepared(functools.partial(self._finish, [], None), remarks)
        bare = without_repeats(chat, self.template)
        escaped = self.escaped(bare, remarks)
        chat = escaped or bare
        try:
            rendering = render(self.template, chat, prompt=bool(chat.adds_generation_prompt))
        except TemplateRefusal as refusal:
            raise JobError(f"{row.place}: the chat template refuses this chat: {refusal}") from None
        text = cells.checked(rendering.text, row)
        if not shape.ignores("*"):
            _refuse_content_as_json(row, chat, rendering)
        for omission in rendering.omissions():
            if not omission.name:
                remarks.append(omission.text)
            elif not shape.ignores(omission.name):
                raise omission.refusal(row)
        remarks += [f"the chat template cannot take the chat as it is, so {it}." for it in rendering.repairs]
        spans = SpanFinder(rendering, self.turns).spans()
        stop = None if self._settings.end_token is None else self._missing_stop(chat, spans, remarks)
        images = RowImages()
        if chat.images:
            text, spans, images = self._with_images(row, chat, text, spans)
        return Prepared(functools.partial(self._finish, spans, stop), remarks, text, bool(escaped), images)

    def _with_images(
        self, row: Row, chat: Chat, text: str, spans: list[Span]
    ) -> tuple[str, list[Span], RowImages]:
        """A bad image is reported in the result, which also names the files that the row depends on."""
        assert self._settings.processor
        stamps = tuple(
            (it, files.stamp_of(it)) for it in chat.images if isinstance(it, str) and files.is_file(it)
        )
        try:
            text, new_place, images = self._settings.processor.expanded(text, chat.images)
        except files.BadImage as error:
            return "", [], RowImages(files=stamps, error=str(error))
        except JobError as error:
            raise JobError(f"{row.place}: {error}") from None
        spans = [it._replace(start=new_place(it.start), end=new_place(it.end)) for it in spans]
        return text, spans, RowImages(images, stamps)

    def _for_the_task(self, row: Row, chat: Chat, shape: Shape) -> Chat:
        """With the job's system message and template arguments, and the ending that the task needs."""
        chat = chat.with_system(self._data.system or self._settings.input_prefix)
        chat = chat.with_arguments(self._data.chat_template_kwargs).with_tools(self._settings.tools, row)
        if (
            self._settings.tools is not None
            and self._settings.needs == "prompt"
            and chat.for_generation().continues
        ):
            raise JobError(f"{row.place}: an episode cannot begin inside a message. Remove the prefill.")
        if self._settings.needs == "prompt":
            return chat.for_generation()
        if not self._settings.finds_completions:
            return replace(chat, labelled=[])
        if chat.continues and not shape.ignores("continue_final_message"):
            raise JobError(
                f"{row.place}: continue_final_message leaves the last reply open, and this task reads whole "
                "replies. To read it as whole, set data.ignore=continue_final_message."
            )
        return replace(chat, continues=False, adds_generation_prompt=False)

    def escaped(self, chat: Chat, remarks: list[str]) -> Chat | None:
        """As data.control_tokens says. None if no control token has to stay text."""
        mode = "text" if self._settings.escapes_chats else self._data.control_tokens
        tokens, marked = self._control_tokens, None
        if mode != "parse":
            in_tool_messages = self._template_tokens if mode == "auto" else tokens
            marked = escaped_chat(chat, tokens, in_tool_messages, mode == "text")
        unescaped = [
            it for it in chat.messages if mode == "parse" or (mode, it["role"]) == ("auto", "assistant")
        ]
        if tokens.search(str([unescaped, mode == "parse" and chat.tools])):
            remarks.append(HOLDS_CONTROL_TOKEN)
        return marked

    def _missing_stop(self, chat: Chat, spans: list[Span], remarks: list[str]) -> int | None:
        """The token to add if the template leaves the last turn open. A model learns to stop only from it."""
        turns, stop = self.turns, None
        for span in {span.message: span for span in spans}.values():
            following = chat.messages[span.message + 1 :][:1]
            if not following and span.terminator is None:
                token = turns.after_call if chat.messages[-1].get("tool_calls") else turns.after_reply
                to_id = self._settings.tokenizer.convert_tokens_to_ids
                stop = to_id(token) if token else self._settings.end_token
            elif following and following[0]["role"] != "assistant" and span.terminator not in turns.stops:
                remarks.append(_NO_STOP)
        return stop

    def _finish(self, spans: list[Span], stop: int | None, whole: Tokenized) -> tuple[np.ndarray, np.ndarray]:
        labelled = np.zeros(len(whole.ids), bool)
        for span in spans:
            if span.start < span.end:
                labelled[self._settings.tokenizing.covering(whole, span.start, span.end)] = True
        if stop is None:
            return whole.ids, labelled
        return np.append(whole.ids, np.int32(stop)), np.append(labelled, True)

    def _refuse_rendered_prompt(self, row: Row, chat: Chat) -> None:
        asked = [it.get("content") for it in chat.messages if it["role"] == "user"]
        parts = [it[-1] for it in asked if chat.images and it and isinstance(it, list)]
        asked += [it.get("text") for it in parts if isinstance(it, dict)]
        advice = "Set data.chat=false, or true to make it a user's message."
        if any(isinstance(it, str) and it.rstrip().endswith(self._prompt_endings) for it in asked):
            raise JobError(
                f"{row.place}: the prompt is written out in the chat template's form, and this job would put "
                f"it through the template again. {'Store the bare question.' if chat.images else advice}"
            )

    @cached_property
    def _prompt_endings(self) -> tuple[str, ...]:
        """What the template puts after a user's words in a prompt, with the job's arguments and without."""
        messages, endings = [{"role": "user", "content": _USERS_WORDS}], []
        for arguments in ({}, self._data.chat_template_kwargs or {}):
            with contextlib.suppress(TemplateRefusal):
                text = self.template.text(Chat(messages, [], arguments=arguments), messages, prompt=True)
                endings.append(text.partition(_USERS_WORDS)[2].strip())
        # Without a tag, such an ending may be the user's own words.
        return tuple(it for it in endings if self.template.tags.search(it))

    @cached_property
    def template(self) -> Template:
        return Template(self._settings.tokenizer, self._settings.today)

    @cached_property
    def turns(self) -> Turns:
        return Turns.of(self.template, self._settings.stop_tokens)

    @cached_property
    def _template_tokens(self) -> re.Pattern[str]:
        """All that the template writes, such as the tags around a tool's answer."""
        return self.template.control_tokens()

    @cached_property
    def _control_tokens(self) -> re.Pattern[str]:
        if self._settings.escapes_chats:
            return self._template_tokens
        names = self._settings.tokenizing.special_names | self.turns.control_tokens
        if self._data.control_tokens == "auto":
            # Some models do not mark those that open a system's or a tool's turn as special.
            framing = filter(_LIKE_A_ROLE.fullmatch, self._settings.tokenizer.get_added_vocab())
            names |= set(filter(self.template.reads, framing))
        # The assistant is meant to write the tags around its reasoning, and a system message to name them.
        return any_of(it for it in names if "think" not in it.lower())


def _refuse_content_as_json(row: Row, chat: Chat, rendering: Rendering) -> None:
    """A tool's answer is often an object. In any other message, an object needs a template that reads it."""
    for number, (given, used) in enumerate(zip(chat.messages, rendering.chat.messages, strict=True), 1):
        content = given.get("content")
        if given["role"] in TOOL_ROLES or not (content and is_opaque(content)):
            continue
        if used.get("content") != content or repr(content) in rendering.text:
            raise JobError(
                f"{row.place}, message {number}: its content is a list or an object, which the chat template "
                'cannot take. Store a string, or parts such as {"type": "text", "text": "..."}.'
            )
