"""The storage contract on a local folder. tests/buckets runs it on a real S3 server."""

import pytest
import storage_contract


class TestLocal(storage_contract.Contract):
    @pytest.fixture
    def new_folder(self, tmp_path_factory):
        return lambda: tmp_path_factory.mktemp("run")
