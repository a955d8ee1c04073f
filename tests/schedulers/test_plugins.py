"""TorchX finds our schedulers in its namespace, and its default stays what it would be without them."""

import os

import pytest
import shell

ASK = "import torchx.schedulers as s; print(*s.get_scheduler_factories())"
ALL = {"local_durable", "sbatch", "bsub", "k8s", "auto", "local_docker", "local_cwd", "slurm", "kubernetes"}
PLUGIN = "from torchx.plugins import register\n@register.scheduler(name='site')\ndef make(): ..."


@pytest.mark.parametrize(
    ("files", "source", "default"),
    [
        ({}, "1", "local_docker"),
        ({"torchx_plugins/schedulers/zoo.py": PLUGIN}, "3", "site"),
        ({"torchx_plugins/schedulers/empty.py": ""}, "3", "local_docker"),
        ({"site-1.dist-info/entry_points.txt": "[torchx.schedulers]\nsite = a:b"}, "3", "site"),
    ],
)
def test_the_default_is_kept_and_none_is_hidden(tmp_path, files, source, default):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text(text)
    environment = os.environ | {"TORCHX_PLUGINS_SOURCE": source, "PYTHONPATH": f"{shell.ROOT}:{tmp_path}"}
    names = shell.run("python", "-c", ASK, cwd=tmp_path, env=environment).split()
    assert names[0] == default and set(names) == ALL | {default}
