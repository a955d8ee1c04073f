"""Runs the installed commands as a user would, without activating the venv."""

import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
BIN = Path(sys.executable).parent


def start(*words, cwd=ROOT, **options):
    command = [str(BIN / words[0]), *map(str, words[1:])]
    return subprocess.Popen(
        command, cwd=cwd, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options
    )


def finish(process, status=0):
    try:
        output, _ = process.communicate(timeout=240)
    finally:
        process.terminate()
    assert process.returncode == status, output
    return output


def run(*words, status=0, **options):
    return finish(start(*words, **options), status)


def torchx_run(component, *words, **options):
    return run("torchx", "run", f"components.py:{component}", *words, **options)
