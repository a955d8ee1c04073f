"""Builds a job from YAML, flags and key=value overrides."""

import glob
import itertools
import json
import os
import re
import reprlib
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import yaml
from pydantic import ValidationError

from stagerun.common.errors import JobError, require_version, suggestion
from stagerun.spec import aliases, mix, other_tools
from stagerun.spec.combinations import check_combinations
from stagerun.spec.episodes import response_template_text
from stagerun.spec.job import INPUT_KEYS, KEYS, VERSION, Data, Job, Kind, inputs_in, unflatten
from stagerun.spec.key_docs import choices
from stagerun.spec.key_rules import COMMA_LIST, join_list
from stagerun.spec.origin import is_checkpoint, with_keys_of_local_adapter
from stagerun.spec.paths import refuse_url, refuse_urls
from stagerun.spec.schema import schema_text
from stagerun.storage.places import absolute, local_path

_DEMO = Path(__file__).resolve().parent.parent / "demo"
_LISTS = [key for key, field in KEYS.items() if COMMA_LIST in field.metadata]
_TOKEN_LISTS = ("model.new_tokens", "model.new_special_tokens")
_HINTS = {
    "data.eval_fraction": " To hold no rows out, leave it empty: data.eval_fraction=",
    "train.warmup_steps": " For a share of the run, use train.warmup_ratio.",
}
_TEMPLATE_ARGUMENTS = "data.chat_template_kwargs"
_SECTIONS = {key[:end] for key in KEYS for end, letter in enumerate(key) if letter == "."}


class _SchemaLoader(yaml.SafeLoader):
    """Reads plain words as JSON would: `yes` and `off` are texts, and `1e-3` is a number."""

    def construct_text(self, node: yaml.ScalarNode) -> float | str:
        is_number = not node.style and re.fullmatch(r"-?\d+(\.\d+)?[eE][-+]?\d+", node.value)
        return float(node.value) if is_number else node.value

    def construct_truth(self, node: yaml.ScalarNode) -> bool | str:
        word = node.value.lower()
        return word == "true" if word in ("true", "false") else node.value


_SchemaLoader.add_constructor("tag:yaml.org,2002:bool", _SchemaLoader.construct_truth)
_SchemaLoader.add_constructor("tag:yaml.org,2002:str", _SchemaLoader.construct_text)


class _Setting(NamedTuple):
    key: str
    value: Any
    origin: str = ""


class Command(NamedTuple):
    job: Job
    given: frozenset[str]
    """The keys that the job file or the command line sets. A key that is emptied is also listed as KEY=."""


def load_job(*args: Any, **kwargs: Any) -> Job:
    """For a caller that resumes no run. It takes what `load_command` does."""
    return load_command(*args, **kwargs).job


def load_command(
    kind: Kind,
    overrides: Sequence[str] = (),
    config: str | None = None,
    model: str | None = None,
    data: str | None = None,
    out: str | None = None,
    needs_data: bool = True,
    as_resumed: Callable[[Command], Job] = lambda command: command.job,
) -> Command:
    """Overrides beat flags, which beat the YAML. Paths come back absolute.

    `as_resumed` adds the keys that a run in the job's folder keeps, since those are checked together.
    """
    refuse_url("--config", config)
    flags = {"model.name": model, "data.path": data, "out": out}
    typed = list(map(_parse_override, overrides))
    settings = [
        *(_read_yaml(config) if config is not None else ()),
        *(_Setting(key, value) for key, value in flags.items() if value is not None),
        *typed,
    ]
    subjects = {"model.name", "data.path", "code.model", "code.data"} & {setting.key for setting in settings}
    is_mixed = any(mix.is_its_key(setting.key) for setting in settings)
    if kind == "train" and config is None and not (subjects or is_mixed):
        print("No --config, --model or --data was given, so this runs the demo.", file=sys.stderr)
        rows = _Setting("data.path", str(_DEMO / "train.jsonl"))
        held_out = _Setting("data.eval_path", str(_DEMO / "eval.jsonl"))
        settings = [*_read_yaml(str(_DEMO / "job.yaml")), rows, held_out, *settings]
    with_values = [_whole_key(setting.key) for setting in typed if setting.value is not None]
    given = frozenset(_whole_key(setting.key) for setting in settings)
    given |= {f"{key}=" for key, value in {it.key: it.value for it in settings}.items() if value is None}
    job = _located(_validate(settings, kind), kind, needs_data)
    whole = as_resumed(Command(job, given))
    whole = with_keys_of_local_adapter(whole) if kind == "train" else whole
    check_combinations(whole, kind, given, with_values)
    return Command(_with_files_read(job, kind), given)


def _whole_key(key: str) -> str:
    """A mix and a template's arguments are each one key, which is set in parts."""
    return next((whole for whole in (mix.KEY, _TEMPLATE_ARGUMENTS) if key.startswith(f"{whole}.")), key)


def _parse_override(text: str) -> _Setting:
    key, equals, value = text.partition("=")
    if not equals:
        hint = f" For a job file, write --config {text}." if text.lower().endswith((".yaml", ".yml")) else ""
        raise JobError(
            f"{text!r} is not key=value. Write it like train.lr=1e-5, with no space at the =, "
            f"and put a value that has spaces in quotes.{hint}"
        )
    if key.strip() == "infer.stop" and value not in ("", "null"):
        return _Setting("infer.stop", _stop_strings(value))
    if mix.listed_as(key.strip()) in _LISTS and (items := _in_brackets(key.strip(), value)):
        return _Setting(key.strip(), _joined(key.strip(), items))
    return _Setting(key.strip(), None if value in ("", "null") else value)


def _in_brackets(key: str, text: str) -> list[str] | None:
    """A list as Python or YAML writes one. [PAD] and [INST],[/INST] are tokens, and not lists."""
    text = text.strip()
    if re.match(r"""\[\s*["']""", text):
        try:
            items = yaml.load(text, yaml.BaseLoader)
        except (yaml.YAMLError, RecursionError):
            items = None
        if not isinstance(items, list) or not all(isinstance(item, str) for item in items):
            raise JobError(f'{key} starts as a list, and is not one. Write it like ["a", "b"], or a,b.')
        return items
    if "," in text and re.fullmatch(r"\[[^\[\]]*\]", text):
        return [item.strip() for item in text[1:-1].split(",") if item.strip()]
    return None


def _joined(key: str, items: list[str]) -> str:
    """A token may hold a comma, or begin with a space."""
    return join_list([item for item in items if item]) if key in _TOKEN_LISTS else ",".join(items)


def _stop_strings(text: str) -> Any:
    """A stop string may well hold a comma, so several need JSON."""
    if not re.match(r'\[\s*"', text):
        return [text.replace("\\n", "\n")]
    try:
        return json.loads(text, strict=False)
    except (ValueError, RecursionError) as error:
        raise JobError(f"infer.stop starts as a list, and is not one in JSON: {error}.") from None


def _read_yaml(path: str) -> list[_Setting]:
    try:
        with open(os.path.expanduser(path), "rb") as file:
            root = aliases.compose(file, path)
        settings = list(_flatten(root, "", path)) if root else []
    except OSError as error:
        raise JobError(f"Cannot read the job file {path}: {error.strerror}. Check --config.") from None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        start = f" ({error.context} from line {error.context_mark.line + 1})" if error.context_mark else ""
        raise JobError(f"{path}, line {line}: malformed YAML: {error.problem}{start}.") from None
    except RecursionError:
        raise JobError(f"{path} is nested too deeply to be a job file.") from None
    except yaml.YAMLError as error:
        raise JobError(f"{path} is not YAML text: {error}. Save it as UTF-8.") from None
    first: dict[str, _Setting] = {}
    for setting in settings:
        if first.setdefault(setting.key, setting) is not setting:
            raise JobError(f"{setting.origin}{setting.key} is set twice. Remove one.")
    return settings


def _flatten(node: yaml.Node, key: str, path: str) -> Iterator[_Setting]:
    """Scalars stay text, so that the key's type decides what `1e-5`, `no` or `007` means."""
    origin = f"{path}, line {node.start_mark.line + 1}: "
    if key == "infer.schema" and not isinstance(node, yaml.ScalarNode):
        yield _Setting(key, _as_json(node), origin)
        return
    if isinstance(node, yaml.MappingNode) and key in KEYS and key not in (_TEMPLATE_ARGUMENTS, mix.KEY):
        raise JobError(f"{origin}{key} takes one value. Put quotes around a template that starts with {{.")
    if isinstance(node, yaml.MappingNode) and key.count(".") < 3:
        for name, child in node.value:
            if not isinstance(name, yaml.ScalarNode):
                raise JobError(f"{origin}a key must be a plain name, and not a list or a mapping.")
            yield from _flatten(child, f"{key}.{name.value}" if key else name.value, path)
    elif not key:
        raise JobError(f"{origin}a job file is a mapping of keys to values, such as `out: runs/first`.")
    elif node.tag.endswith(":null"):
        if key not in _SECTIONS:
            yield _Setting(key, None, origin)
    elif mix.listed_as(key) in (*_LISTS, "infer.stop") and isinstance(node, yaml.SequenceNode):
        if not all(isinstance(item, yaml.ScalarNode) for item in node.value):
            raise JobError(f"{origin}{key} takes a list of plain values, with no list or mapping inside.")
        items = [item.value for item in node.value]
        yield _Setting(key, items if key == "infer.stop" else _joined(key, items), origin)
    elif key.startswith(_TEMPLATE_ARGUMENTS) and not isinstance(node, yaml.ScalarNode):
        raise JobError(f"{origin}write a list or an object under {_TEMPLATE_ARGUMENTS} as JSON, in quotes.")
    elif key == "infer.stop":
        yield _Setting(key, _stop_strings(node.value), origin)
    else:
        yield _Setting(key, node.value if isinstance(node, yaml.ScalarNode) else ["..."], origin)


def _as_json(node: yaml.Node) -> str:
    """In a list of choices, `yes` and `1` are texts."""
    if isinstance(node, yaml.SequenceNode) and all(isinstance(it, yaml.ScalarNode) for it in node.value):
        return json.dumps([item.value for item in node.value])
    return json.dumps(_SchemaLoader("").construct_document(node), default=str)


def _check_key(setting: _Setting, kind: Kind) -> None:
    key = setting.key
    if key in _SECTIONS:
        inside = ", ".join(name for name in KEYS if name.startswith(f"{key}."))
        raise JobError(f"{setting.origin}{key} is a section, not a key. Its keys are {inside}.")
    if key not in KEYS:
        hint = other_tools.hint(key, kind) or suggestion(key.lower(), KEYS)
        raise JobError(f"{setting.origin}Unknown key {key!r}.{hint} --help lists the keys.")


def _with_template_arguments_joined(settings: list[_Setting]) -> Iterator[_Setting]:
    """Joins a template's arguments into one setting. Each value is read as JSON where it can be."""
    arguments: dict[str, Any] = {}
    for setting in settings:
        if setting.key == _TEMPLATE_ARGUMENTS:
            arguments = _json_or_text(setting.value or "{}")
            if not isinstance(arguments, dict):
                raise JobError(
                    f"{setting.origin}{setting.key} takes a JSON object. Or set one argument at a time, "
                    f"such as {setting.key}.enable_thinking=false."
                )
        elif setting.key.startswith(f"{_TEMPLATE_ARGUMENTS}."):
            name = setting.key.removeprefix(f"{_TEMPLATE_ARGUMENTS}.")
            arguments[name] = _json_or_text(setting.value or "null")
        else:
            yield setting
    arguments = {name: value for name, value in arguments.items() if value is not None}
    yield _Setting(_TEMPLATE_ARGUMENTS, arguments or None)


def _json_or_text(text: str) -> Any:
    try:
        return json.loads(text.lower() if text.lower() in ("true", "false") else text, parse_constant=str)
    except (ValueError, RecursionError):
        return text


def _validate(settings: list[_Setting], kind: Kind) -> Job:
    sets = mix.joined([it for it in settings if mix.is_its_key(it.key)])
    settings = [*(it for it in settings if not mix.is_its_key(it.key)), _Setting(mix.KEY, sets)]
    latest = {setting.key: setting for setting in _with_template_arguments_joined(settings)}
    if (version := latest.get("version")) and str(version.value).isdigit():
        require_version(int(version.value), VERSION, f"{version.origin}this job")
    keys = {}
    for setting in latest.values():
        _check_key(setting, kind)
        if setting.value is not None:
            is_word = isinstance(setting.value, str) and choices(KEYS[setting.key].annotation)
            keys[setting.key] = setting.value.strip().lower() if is_word else setting.value
    try:
        return unflatten(keys)
    except ValidationError as error:
        problems = []
        for problem in error.errors():
            # After the key comes an item's index, or the member of a union.
            paths = itertools.accumulate(map(str, problem["loc"]), "{}.{}".format)
            key, value, origin = next(latest[path] for path in paths if path in KEYS)
            hint = _HINTS.get(key, "")
            problems.append(f"{origin}{key} cannot be {_shown(value)}. {problem['msg']}.{hint}")
        raise JobError("\n".join(dict.fromkeys(problems))) from None


def _shown(value: Any) -> str:
    return reprlib.repr(value) if isinstance(value, list) else f"{value!r:.200}"


def _located(job: Job, kind: Kind, needs_data: bool) -> Job:
    refuse_urls(job)
    if not (job.model.name or job.code.model):
        raise JobError("No model was given. Add --model NAME_OR_FOLDER, or model.name in the job file.")
    data = mix.resolved(job.data, kind, _with_paths)
    if needs_data and not (data.path or data.mix or job.code.data):
        raise JobError("No data was given. Add --data FILE, or data.path in the job file.")
    name = job.model.name and _model_name(job.model.name)
    return job.with_keys({"model.name": name, "data": data, "out": absolute(job.out or f"runs/{kind}")})


def _with_files_read(job: Job, kind: Kind) -> Job:
    keys = {
        "data.cache": job.data.cache and os.path.abspath(os.path.expanduser(job.data.cache)),
        "data.chat_template": job.data.chat_template and _template_text(job.data.chat_template),
        "data.streaming": job.data.streaming and kind == "train",
        "rl.response_template": job.rl.response_template and response_template_text(job.rl.response_template),
        "infer.schema": job.infer.schema and schema_text(job.infer.schema),
    }
    for key in INPUT_KEYS:
        # A list holds folders, which may not exist yet, and so could be taken for hub names.
        names = inputs_in(job, key)
        is_list = COMMA_LIST in KEYS[key].metadata
        keys[key] = (
            (join_list(list(map(absolute, names))) if is_list else _model_name(*names)) if names else None
        )
    return job.with_keys(keys)


def _with_paths(data: Data) -> Data:
    eval_path = data.eval_path or (data.eval_split and data.path) or None
    paths = {"path": data.path, "eval_path": eval_path}
    return data.model_copy(update={key: it and _absolute_if_local(it) for key, it in paths.items()})


def _model_name(name: str) -> str:
    """A checkpoint's path is never a hub name, even if it is gone: the run that began from it can resume."""
    return absolute(name) if is_checkpoint(name) else _absolute_if_local(name)


def _template_text(template: str) -> str:
    """The text goes into the job, so that editing the file does not change a queued run."""
    if "{{" in template or "{%" in template:
        return template
    refuse_url("data.chat_template", template)
    try:
        if not (text := Path(template).expanduser().read_text(encoding="utf-8-sig")).strip():
            raise ValueError(f"{template} is empty")
        return text
    except (OSError, ValueError) as error:
        raise JobError(
            f"data.chat_template is no Jinja template, and cannot be read as a file: {error}."
        ) from None


def _absolute_if_local(name: str) -> str:
    if not local_path(name):
        return absolute(name)
    path = os.path.expanduser(name)
    if not os.path.exists(path) and glob.escape(path) != path:
        return os.path.normpath(os.path.join(glob.escape(os.getcwd()), path))
    return os.path.abspath(path) if os.path.exists(path) or name.startswith((".", "~")) else name
