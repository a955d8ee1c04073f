"""Writes an export's tokenizer: the source's files, with only what training changed.

`save_pretrained` writes files that transformers 4 cannot open, and leaves out what llama.cpp reads.
"""

import copy
import json
import re
from pathlib import Path
from typing import Any

from stagerun.models.weights.export.copying import copy_file, editing, file_names
from stagerun.models.weights.source import ModelSource

_CONFIG, _WHOLE = "tokenizer_config.json", "tokenizer.json"
_SPECIAL, _ADDED = "special_tokens_map.json", "added_tokens.json"
_VOCABULARY = re.compile(
    r"(tokenizer|spiece|sentencepiece\.bpe|tiktoken)\.model|[-\w]+\.tiktoken|vocab\.json|(vocab|merges)\.txt"
)
# A tool that finds one of these takes its tokens and its prompts from mistral-common, and from no other file.
_OF_MISTRAL = re.compile(r"tekken\.json|tokenizer(\.mm)?\.model\.v\d\w*")


def save_tokenizer(source: ModelSource, folder: Path, end_token: str | None = None) -> None:
    """`end_token` takes the place of the tokenizer's."""
    tokenizer, stored, template = source.tokenizer, source.stored_tokenizer(), source.exported_template
    known, has_own_template = stored.added_tokens_decoder, template != stored.chat_template
    new = {number: it for number, it in tokenizer.added_tokens_decoder.items() if number not in known}
    _copy_files(source, folder, has_new_tokens=bool(new), has_own_template=has_own_template)
    is_split_anew = tokenizer.is_fast and _splitting(tokenizer) != _splitting(stored)
    if (new or is_split_anew) and (folder / _WHOLE).exists():
        with editing(folder / _WHOLE) as whole:
            listed = {it["id"] for it in whole["added_tokens"]}
            whole["added_tokens"] += [
                {"id": number, **it.__getstate__()}
                for number, it in tokenizer.added_tokens_decoder.items()
                if number not in listed
            ]
            if is_split_anew:
                whole["pre_tokenizer"] = _splitting(tokenizer)
    if new and (folder / _ADDED).exists():
        with editing(folder / _ADDED) as added:
            added |= {it.content: number for number, it in new.items()}
    named = {key: it for key, it in tokenizer.special_tokens_map.items() if it != getattr(stored, key, None)}
    if end_token:
        named["eos_token"] = end_token
    if named and (folder / _SPECIAL).exists():
        with editing(folder / _SPECIAL) as special:
            special |= named
    with editing(folder / _CONFIG) as config:
        # Beside a tokenizer.model, llama.cpp does not look for added tokens in tokenizer.json.
        if new or (folder / "tokenizer.model").exists():
            _list_added_tokens(config, tokenizer, folder)
        config |= named
        if is_split_anew:
            config["fix_mistral_regex"] = True
        if has_own_template:
            _save_template(config, tokenizer, template, folder)


def _copy_files(source: ModelSource, folder: Path, has_new_tokens: bool, has_own_template: bool) -> None:
    tokenizer, repo = source.tokenizer, source.repo_with(_CONFIG)
    present = set(file_names(repo))
    # A tokenizer with its own code may name other files.
    names = {_CONFIG, _WHOLE, _SPECIAL, _ADDED, *tokenizer.vocab_files_names.values()} & present
    mistrals = set(filter(_OF_MISTRAL.fullmatch, present))
    is_changed = has_new_tokens or has_own_template
    names = names - mistrals if is_changed else names | mistrals
    if not has_own_template:
        others = tokenizer.chat_template if isinstance(tokenizer.chat_template, dict) else ()
        names |= {f"additional_chat_templates/{name}.jinja" for name in others}
        names |= {"chat_template.jinja", "chat_template.json"} & present
    for name in names:
        copy_file(repo, name, folder)
    # An adapter's folder often lacks its base's vocabulary files.
    for holder in (repo, source.repo):
        for name in filter(_VOCABULARY.fullmatch, file_names(holder)):
            copy_file(holder, name, folder)
    if is_changed and mistrals and _WHOLE not in names:
        tokenizer.save_pretrained(folder)


def _splitting(tokenizer: Any) -> Any:
    steps = tokenizer.backend_tokenizer.pre_tokenizer
    return None if steps is None else json.loads(steps.__getstate__())


def _list_added_tokens(config: dict[str, Any], tokenizer: Any, folder: Path) -> None:
    if "added_tokens_decoder" not in config and (folder / _SPECIAL).exists():
        # transformers reads that file only where the config lists no tokens.
        for key, value in json.loads((folder / _SPECIAL).read_bytes()).items():
            config[key] = list(map(_text, value)) if isinstance(value, list) else _text(value)
    listed = config.setdefault("added_tokens_decoder", {})
    for number, token in tokenizer.added_tokens_decoder.items():
        listed.setdefault(str(number), token.__getstate__())


def _text(token: Any) -> Any:
    return token.get("content", token) if isinstance(token, dict) else token


def _save_template(config: dict[str, Any], tokenizer: Any, template: Any, folder: Path) -> None:
    writer = copy.copy(tokenizer)
    writer.chat_template = template
    if "chat_template" in config:
        # Some tools look nowhere else.
        writer.save_chat_templates(folder, config, None, save_jinja_files=False)
    writer.save_chat_templates(folder, {}, None, save_jinja_files=True)
