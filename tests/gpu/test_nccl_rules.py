"""Small programs for two ranks. gloo runs them all, and the rules must refuse those that NCCL would not."""

import threading

import nccl_rules
import pytest
import stand_in_device
import torch
import torch.distributed as dist
from ranks import on_ranks
from strict_group import StrictGroup


def values(*shape, dtype=torch.float32):
    return torch.ones(shape or 32, dtype=dtype, device=stand_in_device.NAME)


def wait(*works):
    for work in works:
        work.wait()


def batch(peer, *ops):
    return dist.batch_isend_irecv([dist.P2POp(op, values(), peer) for op in ops])


def connect(rank, peer):
    for sender in (0, 1):
        (dist.send if rank == sender else dist.recv)(values(), peer)


def exchange_in_one_batch(rank, peer):
    wait(*batch(peer, dist.isend, dist.irecv))


def exchange_on_the_cpu(rank, peer):
    wait(dist.isend(torch.tensor([1]), peer), dist.irecv(torch.tensor([1]), peer))


def send_beside_a_collective(rank, peer):
    connect(rank, peer)
    if rank == 0:
        wait(dist.isend(values(), peer), dist.all_reduce(values(), async_op=True))
    else:
        dist.all_reduce(values())
        dist.recv(values(), peer)


def both_send_first(rank, peer):
    connect(rank, peer)
    wait(dist.isend(values(), peer), dist.irecv(values(), peer))


def first_send_before_the_cpu_announces_it(rank, peer):
    if rank == 0:
        wait(dist.isend(values(), peer), dist.isend(torch.tensor([32]), peer))
    else:
        dist.recv(torch.tensor([0]), peer)
        dist.recv(values(), peer)


def batch_behind_a_collective(rank, peer):
    wait(*batch(peer, dist.isend, dist.irecv))
    dist.all_reduce(values())
    if rank == 0:
        wait(*batch(peer, dist.isend), dist.all_reduce(values(), async_op=True))
    else:
        dist.all_reduce(values())
        wait(*batch(peer, dist.irecv))


def groups_begun_in_different_orders(rank, peer):
    groups = [dist.new_group(), dist.new_group()]
    wait(*[dist.all_reduce(values(), group=groups[number], async_op=True) for number in (rank, peer)])


def batched_send_to_a_lone_receive(rank, peer):
    wait(*batch(peer, dist.isend) if rank == 0 else [dist.irecv(values(), peer)])


def another_dtype(rank, peer):
    dist.send(values(), peer) if rank == 0 else dist.recv(values(dtype=torch.int32), peer)


def another_reduction(rank, peer):
    dist.all_reduce(values(), dist.ReduceOp.MAX if rank else dist.ReduceOp.SUM)


def tagged(rank, peer):
    (dist.recv if rank else dist.send)(values(), peer, tag=7)


def from_any_rank(rank, peer):
    dist.recv(torch.tensor([0])) if rank else dist.send(torch.tensor([1]), peer)


def hidden_states_on_the_cpu(rank, peer):
    (dist.recv if rank else dist.send)(values().cpu(), peer)


def transposed(rank, peer):
    dist.all_reduce(values(4, 8).T)


def from_another_thread(rank, peer):
    thread = threading.Thread(target=dist.all_reduce, args=[values()])
    thread.start()
    thread.join()


def begun_in_a_backward_pass(rank, peer):
    group, weight = dist.new_group(), torch.ones((), requires_grad=True)
    weight.register_hook(lambda _: dist.all_reduce(values(), group=group))
    (2 * weight).backward()


SOUND = [exchange_in_one_batch, exchange_on_the_cpu, send_beside_a_collective]
FAULTY = {
    both_send_first: "would deadlock",
    first_send_before_the_cpu_announces_it: "would deadlock",
    batch_behind_a_collective: "would deadlock",
    groups_begun_in_different_orders: "would deadlock",
    batched_send_to_a_lone_receive: "no call to meet",
    another_dtype: "Calls that meet differ",
    another_reduction: "Calls that meet differ",
    tagged: "ignores tags",
    from_any_rank: "must name its sender",
    hidden_states_on_the_cpu: "must travel on the device",
    transposed: "only contiguous",
    from_another_thread: "two threads",
    begun_in_a_backward_pass: "must be connected before",
}


def _run_all(folder):
    stand_in_device.install()
    strict = StrictGroup(folder)
    strict.install(nccl=True)
    dist.init_process_group()
    for program in [*SOUND, *FAULTY]:
        strict.log_to(folder / program.__name__)
        program(dist.get_rank(), 1 - dist.get_rank())
    dist.destroy_process_group()


@pytest.fixture(scope="module")
def logs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("calls")
    on_ranks(2, _run_all, folder).succeeded()
    return folder


@pytest.mark.parametrize("program", SOUND)
def test_a_sound_program_passes(logs, program):
    nccl_rules.check(logs / program.__name__)


@pytest.mark.parametrize("program", FAULTY)
def test_a_planted_fault_is_caught(logs, program):
    with pytest.raises(AssertionError, match=FAULTY[program]):
        nccl_rules.check(logs / program.__name__)
