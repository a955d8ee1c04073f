"""A checkpoint from elsewhere runs no code."""

import os
import pickle
import shutil

import pytest
import shell
import torch
import torch.distributed.checkpoint as dcp

from stagerun.common.errors import JobError
from stagerun.store.checkpoints.format import WEIGHTS, Checkpoint
from stagerun.store.checkpoints.tensors import TensorReader


class MakesAFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.fixture
def saved(tmp_path):
    dcp.save({f"{WEIGHTS}w": torch.ones(3)}, checkpoint_id=tmp_path / "step-1", no_dist=True)
    return tmp_path / "step-1"


def test_stored_checkpoints_read_as_torch_reads_them():
    files = list((shell.ROOT / "tests/stored").rglob(".metadata"))
    assert files
    for file in files:
        ours, torchs = (it(file.parent).read_metadata() for it in (TensorReader, dcp.FileSystemReader))
        assert (ours.state_dict_metadata, ours.storage_data) == (
            torchs.state_dict_metadata,
            torchs.storage_data,
        )


def test_metadata_that_names_a_function_is_refused(saved, tmp_path):
    (saved / ".metadata").write_bytes(pickle.dumps(MakesAFolder(tmp_path / "ran")))
    with pytest.raises(JobError, match="mkdir, which no checkpoint needs"):
        Checkpoint(saved).meta_tensors(WEIGHTS)
    with pytest.raises(JobError, match="mkdir, which no checkpoint needs"):
        Checkpoint(saved).fill(WEIGHTS, {"w": torch.zeros(3)})
    assert not (tmp_path / "ran").exists()


def test_a_pickle_in_a_tensors_place_is_refused(saved, tmp_path):
    shutil.rmtree(saved)
    dcp.save({f"{WEIGHTS}w": MakesAFolder(tmp_path / "ran")}, checkpoint_id=saved, no_dist=True)
    with pytest.raises(JobError, match="which no checkpoint needs"):
        Checkpoint(saved).fill(WEIGHTS, {"w": torch.zeros(3)})
    assert not (tmp_path / "ran").exists()


def test_a_tensors_own_bytes_run_no_code(saved, tmp_path):
    [file] = saved.glob("*.distcp")
    torch.save(MakesAFolder(tmp_path / "ran"), file)
    metadata = pickle.loads((saved / ".metadata").read_bytes())
    next(iter(metadata.storage_data.values())).length = file.stat().st_size
    (saved / ".metadata").write_bytes(pickle.dumps(metadata))
    with pytest.raises(pickle.UnpicklingError, match="Weights only"):
        Checkpoint(saved).fill(WEIGHTS, {"w": torch.zeros(3)})
    assert not (tmp_path / "ran").exists()
