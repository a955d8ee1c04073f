"""What offloading asks of CUDA's streams and of pinned memory, with mocks of both."""

import contextlib
from types import SimpleNamespace

import pytest
import torch

from stagerun.parallel import host_memory
from stagerun.parallel.host_memory import Copier, room_on_host

CPU, MB = torch.device("cpu"), 2**20


class Stream:
    """Its copies run only once something waits for them."""

    def __init__(self):
        self.work, self.done = [], 0

    def run(self, count):
        while self.done < count:
            self.done += 1
            self.work[self.done - 1]()

    def synchronize(self):
        self.run(len(self.work))

    def wait_stream(self, _):
        """The main stream's work is always done."""


@pytest.fixture
def streams(monkeypatch):
    current, copy = [], torch.Tensor.copy_

    def queue(work):
        current[-1].work.append(work) if current else work()

    @contextlib.contextmanager
    def on(stream):
        current.append(stream)
        yield
        current.pop()

    class Event:
        stream, count = Stream(), 0

        def record(self):
            self.stream, self.count = current[-1], len(current[-1].work)

        def synchronize(self):
            self.stream.run(self.count)

        def wait(self):
            queue(self.synchronize)

    runtime = SimpleNamespace(Stream=Stream, Event=Event, stream=on, current_stream=Stream)
    monkeypatch.setattr(torch, "get_device_module", lambda _: runtime)
    monkeypatch.setattr(torch.Tensor, "record_stream", lambda *_: None)
    monkeypatch.setattr(torch.Tensor, "copy_", lambda room, tensor, **_: queue(lambda: copy(room, tensor)))


@pytest.fixture
def allocations(monkeypatch):
    """The bytes of each host tensor, and whether it was to be pinned."""
    found, usual = [], torch.empty_like

    def empty_like(tensor, pin_memory=False, **options):
        found.append((tensor.nbytes, pin_memory))
        return usual(tensor, **options).fill_(torch.nan)

    monkeypatch.setattr(torch, "empty_like", empty_like)
    return found


def test_a_fetch_does_not_queue_behind_a_store(streams):
    copier, room = Copier(CPU), torch.zeros(3)
    copier.store([torch.ones(3)], [room])
    assert copier.fetch([torch.full([2], 7.0)]).get()[0].tolist() == [7, 7]
    assert not room.any()
    copier.finish()
    assert room.all()


def test_the_host_stays_one_copy_ahead(streams):
    copier, rooms = Copier(CPU), torch.zeros(5, 1)
    for room in rooms:
        copier.store([torch.ones(1)], [room])
    assert rooms.flatten().tolist() == [1, 1, 1, 1, 0]


def test_stashed_buffers_come_back_whole_and_lose_little_to_rounding(streams, allocations):
    buffers = [torch.randn(17 * MB // 4), torch.randn(9 * MB // 2 + 1).bfloat16()]
    fetch = Copier(CPU).stash(buffers)
    rounded = sum(2 ** (size - 1).bit_length() for size, _ in allocations)
    assert rounded < 1.05 * sum(it.nbytes for it in buffers)
    assert max(allocations)[0] == host_memory._PAGE_BYTES
    torch.testing.assert_close(fetch().get(), buffers, rtol=0, atol=0)


@pytest.mark.parametrize("device", ["cuda", "cpu"])
def test_a_step_count_is_pinned_for_a_gpu(allocations, device):
    room_on_host(torch.empty((), device="meta"), torch.device(device))
    assert allocations == [(4, device == "cuda")]
