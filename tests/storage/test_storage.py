"""The storage contract on a local folder. tests/buckets runs it on a real S3 server."""

import re

import pytest
import shell
import storage_contract

from stagerun.storage.lookup import storage_of


class TestLocal(storage_contract.Contract):
    @pytest.fixture
    def new_folder(self, tmp_path_factory):
        return lambda: tmp_path_factory.mktemp("run")


def test_exported_weights_are_as_readable_as_other_files(tmp_path):
    with storage_of(tmp_path).transaction(tmp_path / "model") as transaction:
        (transaction.scratch / "model.safetensors").touch(0o600)
    (tmp_path / "other").touch()
    assert (tmp_path / "model/model.safetensors").stat().st_mode == (tmp_path / "other").stat().st_mode


def test_only_code_that_deals_with_mounts_asks_whether_a_place_is_local():
    """import-linter keeps each kind of storage private. This covers the other ways to tell them apart."""
    package = shell.ROOT / "stagerun"
    sources = {str(it.relative_to(package)): it.read_text() for it in package.rglob("*.py")}
    sources = {name: text for name, text in sources.items() if not name.startswith("storage/")}
    assert not [
        name for name, text in sources.items() if re.search(r"isinstance\(.*, Path\)|BucketPath", text)
    ]
    submitting = ("api/", "cli/", "launch/", "preflight/", "schedulers/", "spec/")
    asking = [
        name for name, text in sources.items() if "local_path(" in text and not name.startswith(submitting)
    ]
    # wandb needs some local folder for its own files.
    assert asking == ["telemetry/services.py"]
