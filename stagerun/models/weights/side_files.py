"""What an export holds besides its weights: the tokenizer, the stop tokens, and listed source files."""

import ast
import contextlib
import copy
import datetime
import json
import os
import re
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from transformers import GenerationConfig

from stagerun.data.chat.template import Template
from stagerun.data.chat.turns import Turns
from stagerun.errors import JobError
from stagerun.hub import Repo
from stagerun.models.embedding import folder as embedding_folder
from stagerun.models.weights.source import ModelSource

_LICENCE = re.compile(
    r"((?i:(model_)?licen[cs]e|notice|copying|use_policy)|LICEN[CS]E[-_.](?!.*KEY)[A-Z0-9][-A-Z0-9.]*)"
    r"(\.(txt|md|rst|pdf))?"
)
_PROCESSOR_CONFIGS = ("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json")
# Other tools read these, and `save_pretrained` no longer writes them all.
_TOKENIZER_FILE = re.compile(
    r"tokenizer(\.mm)?\.model(\.v\d\w*)?|(spiece|sentencepiece\.bpe|tiktoken)\.model|[-\w]+\.tiktoken"
    r"|(tekken|vocab|special_tokens_map|added_tokens)\.json|(vocab|merges)\.txt"
)
_USUAL_NAMES = ("tokenizer.model", "LICENSE", *_PROCESSOR_CONFIGS)


def save_side_files(source: ModelSource, folder: Path, generates: bool) -> None:
    """The folder has its config.json already, if it is to have one."""
    source.tokenizer.save_pretrained(folder)
    if generates:
        # save_pretrained refuses settings that it finds inconsistent, as many published ones are.
        _generation_config(source).to_json_file(folder / "generation_config.json")
    # A processor's own copy of the template would hide the one that the model was tuned with.
    named = {*_PROCESSOR_CONFIGS, *(() if source.chat_template else ("chat_template.json",))}
    for name in _file_names(source.repo):
        if name in named or _LICENCE.fullmatch(name) or _TOKENIZER_FILE.fullmatch(name):
            _copy(source.repo, name, folder)
    _copy_code(source.repo, folder)
    if not source.classifier:
        for name in embedding_folder.file_names(source.embedding_repo):
            _copy(source.embedding_repo, name, folder)


def _copy(repo: Repo, name: str, folder: Path) -> None:
    try:
        if not (folder / name).exists() and (file := repo.find(name)):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, folder / name)
    except (JobError, PermissionError) as error:
        # The weights are worth more than this file, which can be copied later.
        print(f"Warning: the export lacks {name}. {error}", file=sys.stderr)


def _copy_code(repo: Repo, folder: Path) -> None:
    """The modules that the export's configs name in their auto_map, and those that these import."""
    configs = [folder / name for name in ("config.json", "tokenizer_config.json", *_PROCESSOR_CONFIGS)]
    waiting = [
        it for file in configs if file.exists() for it in _mapped_modules(json.loads(file.read_bytes()))
    ]
    seen = set()
    while waiting:
        # A name with -- in it is in another repository.
        if (module := waiting.pop()) not in seen and re.fullmatch(r"\w+(-\w+)*", module):
            seen.add(module)
            _copy(repo, f"{module}.py", folder)
            if (file := folder / f"{module}.py").exists():
                waiting += _relative_imports(file)


def _mapped_modules(config: Any) -> Iterator[str]:
    """A processor's parts have an auto_map each. A tokenizer's names a slow class and a fast one."""
    if not isinstance(config, dict):
        return
    auto_map = config.get("auto_map") or {}
    for classes in auto_map.values() if isinstance(auto_map, dict) else [auto_map]:
        for name in filter(None, [classes] if isinstance(classes, str) else classes or ()):
            yield name.rpartition(".")[0]
    for inner in config.values():
        yield from _mapped_modules(inner)


def _relative_imports(file: Path) -> Iterator[str]:
    with contextlib.suppress(SyntaxError):
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.ImportFrom) and node.level == 1:
                yield from [node.module] if node.module else (alias.name for alias in node.names)


def _file_names(repo: Repo) -> list[str]:
    if repo.listing is not None:
        return sorted(repo.listing)
    at_hand = os.listdir(repo.get("config.json").parent)
    # Some mirrors of the hub list no files.
    return sorted({*at_hand, *_USUAL_NAMES})


def _generation_config(source: ModelSource) -> GenerationConfig:
    """The source's, which also stops on each token that ends a text or a reply in training."""
    config = copy.deepcopy(source.generation_config)
    tokenizer, stops = source.tokenizer, set(source.end_tokens)
    if tokenizer.chat_template:
        turns = Turns.of(Template(tokenizer, datetime.date.today()), source.end_tokens)
        stops.update(tokenizer.convert_tokens_to_ids(sorted(turns.stops)))
    listed = config.eos_token_id if isinstance(config.eos_token_id, list) else [config.eos_token_id]
    if missing := sorted(stops - set(listed)):
        config.eos_token_id = [token for token in listed if token is not None] + missing
        # Otherwise transformers may make it again from config.json.
        config._from_model_config = False
    return config
