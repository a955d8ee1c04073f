"""Judges the logs of `strict_group` by NCCL's rules, which are stricter than gloo's.

It replays them as torch would run them on GPUs:

- Collectives and batched sends and receives use their group's communicator. A lone send or receive uses one
  that is made for its pair of ranks, so it never meets a batched one.
- A communicator runs a rank's calls one after another. A batch counts as one call.
- Nothing is buffered. A send ends only while its receive runs, and a collective while every member runs it.
- Sends meet receives in order, since there are no tags.
- The host waits at a communicator's first call until all members have come. It also waits at the first
  message from one rank to another, until both have come.
- That first call also takes GPU memory, so it must not come in a backward pass, when memory is full.
- `wait()` stops the host. On a GPU it stops only the stream, but the host may wait for that at any time.

The CPU's tensors travel by gloo, where no call waits for an earlier one.
"""

import collections
import json
from dataclasses import dataclass, field

# More than a step's figures, and fewer than one token's hidden state in a tiny model.
_MOST_FLOATS_BY_GLOO = 24
_MODEL_DTYPES = {"float32", "bfloat16", "float16"}


@dataclass(eq=False)
class Call:
    rank: int
    op: str
    number: int
    batch: int | None
    backend: str
    group: str
    members: list
    peer: int | None
    tag: int
    root: int | None
    reduction: int | None
    tensors: list
    splits: list
    """For an all-to-all: the rows that it sends to each member, and those that it expects from each."""
    contiguous: bool
    in_backward: bool
    background: bool
    partners: list = field(default_factory=list)
    """The calls that meet in one message or collective, this one among them."""

    def __str__(self):
        peer = "" if self.peer is None else f" {'to' if self.op == 'send' else 'from'} {self.peer}"
        op = self.op if self.batch is None else f"batched {self.op}"
        return f"rank {self.rank}'s {op}{peer} of {self.tensors} (call {self.number}, by {self.backend})"

    @property
    def ranks(self):
        return tuple(self.members if self.peer is None else sorted((self.rank, self.peer)))

    @property
    def communicator(self):
        is_lone = self.peer is not None and self.batch is None and self.backend == "nccl"
        return self.backend, self.group, is_lone, self.ranks if is_lone else tuple(self.members)

    @property
    def channel(self):
        """The calls of one channel meet in order."""
        if self.peer is None:
            return self.communicator, None, None
        ends = (self.rank, self.peer) if self.op == "send" else (self.peer, self.rank)
        return self.communicator, ends, self.tag if self.backend == "gloo" else None

    @property
    def agreed(self):
        """What its partners must have too."""
        if self.peer is not None:
            return self.tensors
        if self.splits[0]:
            return self.op, self.tensors[0][0]
        # Only the root of a gather or scatter has the list of parts.
        return self.op, self.root, self.reduction, sorted({tuple(tensor) for tensor in self.tensors})


@dataclass
class Log:
    calls: list = field(default_factory=list)
    steps: list = field(default_factory=list)
    """What the main thread did: ("start", calls) or ("wait", calls). Several calls are a batch."""


def check(folder):
    """Returns all the ranks' calls."""
    logs = [_read(path) for path in sorted(folder.glob("*.jsonl"))]
    calls = [call for log in logs for call in log.calls]
    assert calls, "No rank has logged a call."
    for call in calls:
        _check_alone(call)
    for first in first_calls(calls):
        assert not first.in_backward, f"A group must be connected before a backward pass uses it: {first}"
    _match([call for call in calls if not call.background])
    _Replay([log.steps for log in logs]).run()
    return calls


def first_calls(calls):
    """Each rank's first call on each of NCCL's communicators."""
    return {(it.rank, it.communicator): it for it in reversed(calls) if it.backend == "nccl"}.values()


def _read(path):
    lines = [json.loads(line) for line in path.read_text().splitlines()]
    awaited = {line["number"] for line in lines if line["op"] == "wait"}
    log, batches, batch_of = Log(), {}, {}
    for line in lines:
        if line["op"] != "wait":
            log.calls.append(call := Call(int(path.stem), **line))
        if line["background"]:
            continue
        if line["op"] == "wait":
            log.steps.append(("wait", batch_of[line["number"]]))
            continue
        batch = batch_of[call.number] = batches.setdefault(
            call.number if call.batch is None else call.batch, []
        )
        if not batch:
            log.steps.append(("start", batch))
        batch.append(call)
        if call.peer is None and call.number not in awaited:
            # DTensor waits for its collectives in C++, where the log cannot see it.
            log.steps.append(("wait", batch))
    return log


def _check_alone(call):
    assert call.op != "recv_any_source", f"A receive must name its sender: {call}"
    if call.backend == "nccl":
        assert not call.tag, f"NCCL ignores tags: {call}"
        assert call.contiguous, f"NCCL takes only contiguous tensors: {call}"
        assert not call.background, f"Calls from two threads have no fixed order: {call}"
    else:
        floats = max(count if dtype in _MODEL_DTYPES else 0 for dtype, count in call.tensors)
        assert floats <= _MOST_FLOATS_BY_GLOO, f"A model's values must travel on the device: {call}"


def _match(calls):
    channels = collections.defaultdict(lambda: collections.defaultdict(list))
    for call in calls:
        channels[call.channel][call.rank].append(call)
    for by_rank in channels.values():
        for own in by_rank.values():
            for place, call in enumerate(own):
                for rank in call.ranks:
                    assert place < len(by_rank.get(rank, [])), f"Rank {rank} has no call to meet {call}"
                    partner = by_rank[rank][place]
                    assert partner.agreed == call.agreed, f"Calls that meet differ: {call}, and {partner}"
                    if sent := call.splits[0]:
                        expected = partner.splits[1][call.members.index(call.rank)]
                        assert sent[call.members.index(rank)] == expected, (
                            f"Sizes differ: {call}, and {partner}"
                        )
                    call.partners.append(partner)


class _Replay:
    def __init__(self, steps):
        self._steps = [collections.deque(own) for own in steps]
        self._streams = collections.defaultdict(collections.deque)
        self._started, self._running, self._ended, self._connected = set(), set(), set(), set()

    def run(self):
        while any([*map(self._advance_host, range(len(self._steps))), self._advance_streams()]):
            pass
        stuck = [f"{own[0][0]} of {own[0][1][0]}" for own in self._steps if own]
        stuck += [f"stream at {stream[0][0]}" for stream in self._streams.values() if stream]
        assert not stuck, "NCCL would deadlock:\n" + "\n".join(stuck)

    def _advance_host(self, rank):
        steps = self._steps[rank]
        if not steps:
            return False
        kind, batch = steps[0]
        if kind == "start" and batch[0] not in self._started:
            self._started.update(batch)
            first = batch[0]
            # gloo gives each call a stream of its own.
            self._streams[rank, first.communicator if first.backend == "nccl" else first].append(batch)
            return True
        if not (self._ended.issuperset(batch) if kind == "wait" else all(map(self._is_connected, batch))):
            return False
        steps.popleft()
        return True

    def _is_connected(self, call):
        if call.backend == "gloo" or call.channel in self._connected:
            return True
        communicator = call.communicator
        if not all((rank, communicator) in self._streams for rank in communicator[-1]):
            return False
        if self._started.issuperset(call.partners):
            self._connected.add(call.channel)
        return call.channel in self._connected

    def _advance_streams(self):
        before = len(self._running), len(self._ended)
        for stream in filter(None, self._streams.values()):
            self._running.update(stream[0])
            self._ended.update(call for call in stream[0] if self._running.issuperset(call.partners))
            if self._ended.issuperset(stream[0]):
                stream.popleft()
        return before != (len(self._running), len(self._ended))
