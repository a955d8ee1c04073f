"""A user's rendezvous settings add to a scheduler's, as torchrun's own parser reads them."""

import os
import subprocess
import sys

import pytest
from dry_runs import _no_real_cluster, dry  # noqa: F401
from torch.distributed.elastic.rendezvous.utils import _parse_rendezvous_config
from torch.distributed.run import parse_args

from stagerun import components

OURS = {"join_timeout": "3600", "read_timeout": "3600"}


@pytest.mark.parametrize(
    ("flags", "added"),
    [
        ({}, {}),
        ({"rdzv_conf": "last_call_timeout=5"}, {"last_call_timeout": "5"}),
        ({"rdzv_conf": "join_timeout=9", "env": {"PET_RDZV_CONF": "a=1"}}, {"join_timeout": "9", "a": "1"}),
    ],
)
def test_on_kubernetes(tmp_path, monkeypatch, flags, added):
    (python := tmp_path / "python").write_text('#!/bin/sh\nshift 2; printf "%s\\n" "$PET_RDZV_CONF" "$@"')
    python.chmod(0o755)
    job = dry("k8s", components.ddp(script="a.py", j="2x1", **flags)).request.job
    *shell, script = job["spec"]["template"]["spec"]["containers"][0]["command"]
    script = script.replace("$$", "$").replace(sys.executable, str(python))
    output = subprocess.check_output(
        [*shell, script], env=os.environ | {"JOB_COMPLETION_INDEX": "0"}, text=True
    )
    variable, *words = output.splitlines()
    monkeypatch.setenv("PET_RDZV_CONF", variable)
    assert _parse_rendezvous_config(parse_args(words).rdzv_conf) == OURS | added
