"""Prefixes that rows have in common: how much of the data they are, and how to pack a step around them."""

import bisect
import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from stagerun.data.corpus import Corpus
from stagerun.data.pack.batches import Feed
from stagerun.data.samples import Pack, Sample, common_length, join, split

WORTH_SHARING = 0.2
"""A job shares prefixes if they are this much of its tokens. Sharing rules out some faster kernels."""
REPEAT_COST = 0.25
"""A repeated token takes memory only in attention, which is about this share of a layer's."""

_WINDOWS, _ROWS_IN_A_WINDOW = 8, 128
_BATCHES_SAMPLED = 4
# A pass of any length reads all the weights, which takes about as long as this many tokens do.
_PASS_TOKENS = 64
_Unit = list[Sample]
"""Documents that must stay in one pack: the two sides of a pair, or a group."""


def shared_by_neighbours(corpus: Corpus) -> float:
    """The share of tokens that a cache would spare in scoring. One that predicts a label must run."""
    count, shared, total = len(corpus.stored.index), 0, 0
    for start in range(0, count, max(_ROWS_IN_A_WINDOW, count // _WINDOWS)):
        rows = range(start, min(count, start + _ROWS_IN_A_WINDOW))
        pieces = [piece for row in rows for piece in corpus.fit.pieces(corpus[row])]
        shared += repeated(it.tokens[: np.argmax(it.labelled) - 1] for it in pieces)
        total += sum(map(len, pieces))
    return shared / max(1, total)


def shared_in_batches(feed: Feed, batch_tokens: int) -> float:
    """The share of a batch's tokens that repeat the start of another of its rows. It is an estimate."""
    shared = total = 0.0
    for own in feed.sets().values():
        batches = list(itertools.islice(_batches(own.first_samples(), batch_tokens), _BATCHES_SAMPLED))
        tokens = sum(len(it) for batch in batches for it in batch)
        shared += own.rows.tally.tokens * sum(map(repeated, batches)) / max(1, tokens)
        total += own.rows.tally.tokens
    return shared / max(1, total)


def regrouped(
    packs: Sequence[Pack], budget: int, stages: int, replicas: int, repeat_cost: float = REPEAT_COST
) -> list[Pack]:
    """The same documents, with those that begin alike in one pack, and in fewer packs if that is quicker.

    A pack may get more than `budget` tokens, since a repeated one counts only `repeat_cost`.
    """

    def duration(computed: Sequence[float], count: int) -> float:
        return (max(computed) + _PASS_TOKENS) * (-(-count // replicas) + (stages - 1) / 2)

    units = sorted(_units(packs), key=lambda unit: unit[0].identities.tobytes())
    lengths, inside = np.array([(len(it), it.repeated_tokens) for it in map(join, units)]).reshape(-1, 2).T
    common = np.array(
        [0, *(common_length(a[0].identities, b[0].identities[:-1]) for a, b in itertools.pairwise(units))]
    )
    best, count = list[slice](), len(packs)
    least = duration([len(it) - it.repeated_tokens for it in packs], count)
    while units:
        spans = _even_spans(lengths - inside, lengths - inside - common, count)
        sizes = [(lengths[it].sum(), inside[it].sum() + common[it][1:].sum(), len(units[it])) for it in spans]
        # A document that is over the budget has a pack of its own already.
        fits = all(whole - (1 - repeat_cost) * repeats <= budget or own == 1 for whole, repeats, own in sizes)
        if fits and (needed := duration([whole - repeats for whole, repeats, _ in sizes], count)) < least:
            best, least = spans + [slice(0)] * (count - len(spans)), needed
        # Only a few counts are tried, since a pipeline builds its schedule again when the count changes.
        if count == 1 or (count := -(-count // 2)) < stages * replicas:
            break
    return [join(list(itertools.chain(*units[span]))) for span in best] if best else list(packs)


def repeated(documents: Iterable[np.ndarray]) -> int:
    """How many of their tokens repeat the start of another of them."""
    return sum(common_length(*pair) for pair in itertools.pairwise(sorted(documents, key=np.ndarray.tobytes)))


def _batches(samples: Iterable[Sample], tokens: int) -> Iterator[list[np.ndarray]]:
    batch, room = [], tokens
    for sample in samples:
        batch.append(sample.identities)
        if (room := room - len(sample)) <= 0:
            yield batch
            batch, room = [], tokens
    yield batch


def _units(packs: Sequence[Pack]) -> Iterator[_Unit]:
    # A pack leaves out an optional field that is 0 for all its documents.
    zeros = {name: 0.0 for pack in packs for name in pack.fields}
    for pack in packs:
        documents = (replace(it, fields={**zeros, **it.fields}) for it in split(pack))
        for _, unit in itertools.groupby(documents, lambda it: (it.group, it.row if it.group is None else 0)):
            yield list(unit)


def _even_spans(alone: np.ndarray, added: np.ndarray, count: int) -> list[slice]:
    """At most `count` runs of units, whose largest is as small as can be. A run's first costs `alone`."""
    totals = added.cumsum()

    def spans(most: float) -> list[slice]:
        found, start = list[slice](), 0
        while start < len(alone) and len(found) <= count:
            stop = max(start + 1, int(np.searchsorted(totals, totals[start] + most - alone[start], "right")))
            found.append(slice(start, stop))
            start = stop
        return found

    most = bisect.bisect_left(range(int(alone.sum()) + 2), True, key=lambda it: len(spans(it)) <= count)
    return spans(most)
