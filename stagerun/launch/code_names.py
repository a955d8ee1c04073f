"""Checks before the queue that the user's code is where the keys say. It runs none of it."""

import ast
import importlib.machinery
import importlib.util
import os
import symtable
import sys
from collections.abc import Callable
from pathlib import Path

from stagerun.common.errors import JobError, suggestion
from stagerun.preflight.model import check_reward_model
from stagerun.spec.job import Job, Kind
from stagerun.spec.rewards import BATCH_ARGUMENTS, BUILTIN_REWARDS, is_reward_model, require_math_verify
from stagerun.user_code.lookup import SERVICES, require_service
from stagerun.user_code.payload import PREFIX

_WORDS = {
    "report.tracker": SERVICES,
    "packing.selector": ("tightest", "first_fit"),
}


def check_code(job: Job, kind: Kind, sees: Callable[[str], bool], has_our_modules: bool) -> None:
    """`has_our_modules` says that the workers can import only what this process can."""
    for key, path, builtins in job.named_code(kind):
        words = _WORDS.get(key, builtins)
        module, colon, name = path.rpartition(":")
        if path in words or path.startswith(PREFIX):
            if key == "report.tracker" and path in words and has_our_modules:
                require_service(path)
            if path == "math_verify" and has_our_modules:
                require_math_verify()
        elif builtins == BUILTIN_REWARDS and is_reward_model(path):
            if sees(path):
                check_reward_model(key, path)
        elif not colon and "." not in path.removesuffix(".py"):
            if (key, path.lower()) == ("report.tracker", "tensorboard"):
                raise JobError(
                    "TensorBoard needs no report.tracker. That takes wandb, mlflow or your own code."
                )
            hint = suggestion(path.lower(), words)
            raise JobError(f"{key}: cannot import {path}.{hint} Write module:name or FILE.py:name.")
        elif module.endswith(".py"):
            if os.path.isfile(module):
                _check_file(key, path, Path(module), name)
            elif sees(os.path.abspath(module)):
                raise JobError(f"{key}: cannot import {path}: there is no file {os.path.abspath(module)}.")
        elif colon and has_our_modules:
            _check_module(key, path, module, name)


def _check_module(key: str, path: str, module: str, name: str) -> None:
    outer, *inner = module.split(".")
    spec = importlib.machinery.PathFinder.find_spec(outer, [os.getcwd(), *sys.path])
    if not spec and not (outer.isidentifier() and (outer in sys.modules or importlib.util.find_spec(outer))):
        raise JobError(f"{key}: cannot import {path}: there is no module {outer!r}, here or installed.")
    # A package may make its submodules itself, so one that has no file proves nothing.
    for part in inner:
        spec = spec and importlib.machinery.PathFinder.find_spec(part, spec.submodule_search_locations or [])
    if spec and spec.origin and spec.origin.endswith(".py"):
        _check_file(key, path, Path(spec.origin), name.partition(".")[0])


def _check_file(key: str, path: str, file: Path, name: str) -> None:
    try:
        source = importlib.util.decode_source(file.read_bytes())
        table = symtable.symtable(source, str(file), "exec")
    except (OSError, SyntaxError, ValueError):
        # The workers may have a newer Python.
        return
    names = [it.get_name() for it in table.get_symbols() if it.is_assigned() or it.is_imported()]
    tree = ast.parse(source)
    words = {getattr(node, "id", None) or getattr(node, "name", None) for node in ast.walk(tree)}
    makes_names = words & {"*", "globals", "vars", "exec", "__getattr__"} or "global " in source
    if name not in names and not makes_names:
        raise JobError(f"{key}: cannot import {path}: {file} has no {name!r}.{suggestion(name, names)}")
    if key == "train.eval_metric" and not _may_score(tree, name):
        raise JobError(
            f"{key}: {path} must take two arguments, as in def {name}(completion, row), or lists by name, "
            f"as in def {name}(completions, **columns)."
        )


def _may_score(tree: ast.Module, name: str) -> bool:
    """False only for a plain function that nothing wraps or replaces."""
    plain = [it for it in tree.body if isinstance(it, ast.FunctionDef) and it.name == name]
    stored = (it for it in ast.walk(tree) if isinstance(it, ast.Name) and isinstance(it.ctx, ast.Store))
    if len(plain) != 1 or plain[0].decorator_list or any(it.id == name for it in stored):
        return True
    takes = plain[0].args
    if takes.kwarg or {it.arg for it in (*takes.args, *takes.kwonlyargs)} & {
        *BATCH_ARGUMENTS,
        "solution_str",
    }:
        return True
    count = len(takes.posonlyargs) + len(takes.args)
    return count - len(takes.defaults) <= 2 and (count >= 2 or takes.vararg is not None)
