"""Compiled code is loaded only from a folder that the user alone can write."""

import os
from pathlib import Path
from unittest import mock

import pytest
from torch._inductor import config

from stagerun.models.kernels import code_cache

VARIABLES = ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")


@pytest.fixture
def chosen(tmp_path, monkeypatch):
    def choose(cache, **variables):
        environment = {name: value for name, value in os.environ.items() if name not in VARIABLES}
        environment |= {"XDG_CACHE_HOME": str(tmp_path / "home"), **variables}
        with mock.patch.dict(os.environ, environment, clear=True):
            code_cache.keep_in(cache)
            return [code_cache.folder(), *(Path(os.environ[name]) for name in VARIABLES)]

    monkeypatch.setattr(code_cache, "_chosen", [])
    with config.patch(cpp_cache_precompile_headers=True):
        yield choose


def all_in(folder, paths):
    return all(path.is_relative_to(folder) for path in paths)


@pytest.mark.parametrize(("mode", "is_used"), [(0o755, True), (0o1777, True), (0o777, False), (0o757, False)])
def test_a_cache_that_others_can_rearrange_is_passed_over(chosen, tmp_path, mode, is_used):
    (shared := tmp_path / "shared").mkdir()
    shared.chmod(mode)
    assert all_in(shared if is_used else tmp_path / "home", chosen(shared / "cache"))


def test_so_is_a_folder_that_was_opened_up_or_leads_elsewhere(chosen, tmp_path):
    own = chosen(tmp_path / "cache")[0]
    own.chmod(0o777)
    assert all_in(tmp_path / "home", chosen(tmp_path / "cache"))
    own.rename(tmp_path / "open")
    own.symlink_to(tmp_path / "open")
    assert all_in(tmp_path / "home", chosen(tmp_path / "cache"))


@pytest.mark.skipif(os.getuid() != 0, reason="Only root can give a folder away.")
def test_so_is_one_that_another_user_made_first(chosen, tmp_path):
    os.chown(chosen(tmp_path / "cache")[0], 4321, 4321)
    assert all_in(tmp_path / "home", chosen(tmp_path / "cache"))


def test_with_no_private_cache_it_is_temporary_whatever_the_variables_say(chosen, tmp_path):
    (shared := tmp_path / "shared").mkdir()
    shared.chmod(0o777)
    paths = chosen(shared, XDG_CACHE_HOME=str(shared), **dict.fromkeys(VARIABLES, str(shared)))
    assert all_in(paths[0], paths) and paths[0].stat().st_mode & 0o777 == 0o700
    assert not any(shared.iterdir())
