"""The tokens of a plain text, or of a prompt and its completion that get no chat template."""

import functools

import numpy as np

from stagerun.data.chat.escaping import escaped
from stagerun.data.chat.template import any_of
from stagerun.data.encode.notes import HOLDS_CONTROL_TOKEN, unused_key
from stagerun.data.encode.settings import EncoderSettings, Prepared
from stagerun.data.encode.tokenizing import Tokenized
from stagerun.data.read.formats.base import plain
from stagerun.data.read.rows import Row
from stagerun.data.read.shapes import Shape, Texts


class TextEncoder:
    def __init__(self, settings: EncoderSettings) -> None:
        self._settings, self._tokenizing = settings, settings.tokenizing
        self._special_tokens = any_of(self._tokenizing.special_names)
        before, after = self._tokenizing.around
        names, added = settings.tokenizer.convert_ids_to_tokens, settings.tokenizer.get_added_vocab()
        # How a text looks that already has its start token, and one that has an end token.
        self._starts = ("".join(names(before)),) if before else ()
        self._ends = tuple(name for name in names([*settings.stop_tokens, *after[-1:]]) if name in added)
        keys = ["system", "chat_template_kwargs"]
        # Inference has a notice of its own for plain prompts.
        keys += ["chat_template"] if settings.end_token is not None else []
        self._unused_keys = [unused_key(key) for key in keys if getattr(settings.data, key)]

    def prepare(self, row: Row, texts: Texts, shape: Shape) -> Prepared:
        marked, remarks = texts, list(self._unused_keys)
        if self._special_tokens.search(texts.whole):
            # The control tokens of a template in data.prompt are meant as such, so only cells count.
            used = {name: value for name, value in row.cells.items() if plain(name) in shape.roots}
            marked = self._with_cells_escaped(row, used, texts, shape)
            if marked == texts and any(self._has_inner_control_token(str(it)) for it in used.values()):
                remarks.append(HOLDS_CONTROL_TOKEN)
        content = marked.after(self._settings.input_prefix) if marked.whole else marked
        return Prepared(functools.partial(self._finish, content), remarks, content.whole, marked != texts)

    def _with_cells_escaped(self, row: Row, used: dict[str, object], texts: Texts, shape: Shape) -> Texts:
        """By default, only those that data.prompt puts between control tokens, as a user's message."""
        mode, first, tokens = self._settings.data.control_tokens, shape.templates[0], self._special_tokens
        before, after = first.partition("{")[0], first.rpartition("}")[2]
        frames_a_turn = shape.kind != "text" and tokens.search(before) and tokens.search(after)
        if mode == "parse" or (mode == "auto" and not frames_a_turn):
            return texts
        if shape.is_request:
            return Texts(*escaped(list(texts), tokens))
        marked = shape.read(row._replace(cells=row.cells | escaped(used, tokens)))
        assert isinstance(marked, Texts)
        return marked if mode == "text" or texts.prompt is None else Texts(marked.prompt, texts.completion)

    def _has_inner_control_token(self, text: str) -> bool:
        text = text.strip()
        for start in (*self._starts, self._settings.tokenizer.bos_token or ""):
            text = text.removeprefix(start)
        for end in self._ends:
            text = text.removesuffix(end)
        return bool(self._special_tokens.search(text))

    def _finish(self, texts: Texts, whole: Tokenized) -> tuple[np.ndarray, np.ndarray]:
        if self._settings.needs != "labels" and not whole.text:
            return whole.ids, np.zeros(0, bool)
        tokenizing, ids, prompt_length = self._tokenizing, whole.ids, 0
        if texts.prompt:
            boundary = tokenizing.boundary(whole, len(texts.prompt))
            if boundary is None and self._settings.finds_completions:
                # A token lies across the join. The prompt must have the tokens that it has in generation.
                head = tokenizing.one(texts.prompt, whole.escaped).ids
                ids = np.concatenate([head, tokenizing.continuation(texts.completion, whole.escaped)])
                boundary = len(head)
            prompt_length = boundary or 0
        before, after = self._missing_ends(texts)
        tokens = np.concatenate([np.array(before, np.int32), ids, np.array(after, np.int32)])
        first_label = 0 if texts.prompt is None else len(before) + prompt_length
        return tokens, np.arange(len(tokens)) >= first_label

    def _missing_ends(self, texts: Texts) -> tuple[list[int], list[int]]:
        """The start and end tokens that a text does not have yet."""
        settings, (before, after) = self._settings, self._tokenizing.around
        if settings.end_token is not None and (settings.ends_plain_texts or texts.prompt is not None):
            after = after if settings.end_token in after else [*after, settings.end_token]
        elif settings.needs == "prompt" or (settings.needs == "labels" and texts.prompt is not None):
            after = []
        has_start = texts.whole.lstrip().startswith(self._starts)
        has_end = texts.completion.rstrip().endswith(self._ends)
        return [] if has_start else before, [] if has_end else after
