"""What an export holds besides its weights: the tokenizer, stop tokens, a card, and listed source files."""

import ast
import contextlib
import datetime
import json
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from stagerun.common.errors import JobError
from stagerun.data.chat.template import Template
from stagerun.data.chat.turns import Turns
from stagerun.models.embedding import folder as embedding_folder
from stagerun.models.weights.export.copying import PROCESSOR_CONFIGS, copy_file, editing, file_names
from stagerun.models.weights.export.model_card import save_card
from stagerun.models.weights.export.tokenizer_files import save_tokenizer
from stagerun.models.weights.processor import save_changes
from stagerun.models.weights.source import ModelSource
from stagerun.storage.hub import Repo

_LICENCE = re.compile(
    r"((?i:(model_)?licen[cs]e|notice|copying|use_policy)|LICEN[CS]E[-_.](?!.*KEY)[A-Z0-9][-A-Z0-9.]*)"
    r"(\.(txt|md|rst|pdf))?"
)
_GENERATION = "generation_config.json"


def save_side_files(source: ModelSource, folder: Path, generates: bool) -> None:
    """Call it after config.json is written: a folder without one is taken to be an adapter."""
    folder.mkdir(parents=True, exist_ok=True)
    if recorded := source.exported_format:
        # model.quantize is recorded only for an adapter. A whole model's weights are the result already.
        is_whole = (folder / "config.json").exists()
        recorded.model_copy(update={"quantize": "none"} if is_whole else {}).save(folder)
    tokenizer, turns = source.tokenizer, None
    if generates and tokenizer.chat_template:
        turns = Turns.of(Template(tokenizer, datetime.date.today()), source.end_tokens)
    save_tokenizer(source, folder, _new_end_token(source, turns))
    if generates:
        _save_generation_config(source, folder, turns)
    for name in file_names(source.repo):
        if name in PROCESSOR_CONFIGS or _LICENCE.fullmatch(name):
            copy_file(source.repo_with(name) if name in PROCESSOR_CONFIGS else source.repo, name, folder)
    if source.processor:
        save_changes(source.processor, folder)
    # Training never read these files, so a fault in them must not lose the export.
    try:
        _copy_code(source.repo, folder)
        for name in () if source.classifier else embedding_folder.file_names(source.embedding_repo):
            copy_file(source.embedding_repo, name, folder)
    except JobError as error:
        print(f"Warning: the export lacks some of the source's files. {error}", file=sys.stderr)
    save_card(source, folder)


def _new_end_token(source: ModelSource, turns: Turns | None) -> str | None:
    """The token that ends a turn in the job's template, if new. llama.cpp stops only on the end token."""
    token = turns.after_reply if turns and source.chat_template else None
    return token if token and source.tokenizer.convert_tokens_to_ids(token) not in source.end_tokens else None


def _copy_code(repo: Repo, folder: Path) -> None:
    """The modules that the export's configs name in their auto_map, and those that these import."""
    configs = [folder / name for name in ("config.json", "tokenizer_config.json", *PROCESSOR_CONFIGS)]
    waiting: list[str] = []
    for config in filter(Path.exists, configs):
        # No tool can read a malformed one, so it names no module.
        with contextlib.suppress(ValueError):
            waiting += _mapped_modules(json.loads(config.read_bytes()))
    seen = set()
    while waiting:
        # A name with -- in it is in another repository.
        if (module := waiting.pop()) not in seen and re.fullmatch(r"\w+(-\w+)*", module):
            seen.add(module)
            copy_file(repo, f"{module}.py", folder)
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


def _save_generation_config(source: ModelSource, folder: Path, turns: Turns | None) -> None:
    """Copies the source's generation config, and adds each token that ended a turn in training."""
    copy_file(source.repo_with(_GENERATION), _GENERATION, folder)
    if not (folder / _GENERATION).exists():
        # save_pretrained refuses settings that it finds inconsistent, as many published ones are.
        source.generation_config.to_json_file(folder / _GENERATION)
    stops = {
        *source.end_tokens,
        *source.tokenizer.convert_tokens_to_ids(sorted(turns.stops if turns else ())),
    }
    with editing(folder / _GENERATION) as config:
        listed = ends if isinstance(ends := config.get("eos_token_id"), list) else [ends]
        if missing := sorted(stops - set(listed)):
            config["eos_token_id"] = [token for token in listed if token is not None] + missing
            # Otherwise transformers may make it again from config.json.
            config.pop("_from_model_config", None)
