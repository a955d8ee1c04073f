"""What ranks send each other comes back equal, and no message can name code."""

import collections
import dataclasses
import datetime
import errno
import json
import pickle
from pathlib import Path

import numpy as np
import pytest
import ranks
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from stagerun.common.errors import AgreedError, JobError
from stagerun.parallel.messages import decode, encode
from stagerun.storage.bucket.client import Stat
from stagerun.storage.places import place
from stagerun.store.attempts import Attempt, Rank
from stagerun.store.checkpoints.format import Checkpoint

SCALARS = (
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.text()
    | st.binary()
    | st.dates()
    | st.timedeltas()
)
KEYS = st.text() | st.integers() | st.tuples(st.text(), st.booleans())
VALUES = st.recursive(
    SCALARS | st.lists(st.floats(), min_size=20),
    lambda inner: st.lists(inner) | st.lists(inner).map(tuple) | st.dictionaries(KEYS, inner),
    max_leaves=12,
)


def sent(value):
    return decode(encode(value))


@settings(derandomize=True, max_examples=60, deadline=None)
@given(VALUES)
def test_plain_data_keeps_its_values_and_types(value):
    assert repr(sent(value)) == repr(value)


def test_records_come_back_as_they_were():
    attempt = Attempt(
        after=1, total=2, schedule=None, room=3, ranks=[Rank(host="a", holds="b", parameters=4)]
    )
    values = [attempt, Stat(1, 2.0, "e"), Checkpoint(Path("/a")), Checkpoint(place("s3://b/c")), range(2, 9)]
    values += [{1, 2}, torch.bfloat16, torch.Size([2]), np.float32(0.1), datetime.datetime(2020, 1, 2, 3)]
    assert [(type(it), it) for it in sent(values)] == [(type(it), it) for it in values]
    error, full = sent([AgreedError("why"), OSError(errno.ENOSPC, "full")])
    assert (type(error), str(error), full.errno) == (AgreedError, "why", errno.ENOSPC)


@pytest.mark.parametrize("shape", [(), (0, 3), (2, 3)])
def test_arrays_keep_their_bits(shape):
    array, tensor = np.random.default_rng(0).random(shape).astype("float16"), torch.rand(shape).bfloat16()
    found = sent([array, tensor])
    np.testing.assert_array_equal(found[0], array, strict=True)
    torch.testing.assert_close(found[1], tensor, rtol=0, atol=0)


@dataclasses.dataclass
class Own:
    best: float


def test_a_users_classes_go_as_a_checkpoint_stores_them():
    assert sent([Own(float("inf")), collections.Counter("aa")]) == [{"best": float("inf")}, {"a": 2}]
    with pytest.raises(JobError, match="A function cannot be sent"):
        encode(sent)


@pytest.mark.parametrize(
    "node",
    [
        ["record", "subprocess", "Popen", ["list"]],
        ["record", "stagerun.user_code.payload", "received", ["list"]],
        ["record", "stagerun.user_code.payload", "Path", ["list"]],
        ["record", "stagerun.user_code.payload", "os.terminal_size", ["list"]],
        ["record", "stagerun.store.checkpoints.saver", "Saver", ["list"]],
        ["torch", "load"],
        ["eval", "1"],
    ],
)
def test_a_message_that_names_anything_else_is_refused(node):
    text = json.dumps(node).encode()
    with pytest.raises(JobError, match="never sends"):
        decode(len(text).to_bytes(8) + text)


def forbid_pickles():
    """All of torch's object collectives go through these."""
    c10d = torch.distributed.distributed_c10d
    assert c10d._unpickler is pickle.Unpickler
    c10d._pickler = c10d._unpickler = None


@pytest.mark.parametrize("keys", [{}, {"parallel__pp": 1, "parallel__shard": True}])
def test_training_saving_and_resuming_send_no_pickle(job, out, keys):
    job.run(out, forbid_pickles, train__steps=3, **keys).succeeded()
    assert "Resuming after step 3" in job.run(out, forbid_pickles, train__steps=4, **keys).succeeded().output


@pytest.mark.parametrize("task", ["embed", "generate"])
def test_inference_sends_no_pickle(llama, data, out, task):
    keys = {"infer__max_new_tokens": 3} if task == "generate" else {}
    ranks.infer(2, llama, data, out, before=forbid_pickles, infer__task=task, **keys).succeeded()
