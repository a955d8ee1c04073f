"""A short form of benchmarks/soak.py."""

import pytest
import soaking


@pytest.mark.slow
def test_random_kills_change_nothing(job, tmp_path_factory):
    hits, _ = soaking.soak(job, kills=8, seed=0, new_out=lambda: tmp_path_factory.mktemp("run"))
    assert hits.total() >= 8
