"""How much of a data set is prefixes that its rows have in common."""

import itertools

import numpy as np

from stagerun.data.corpus import Corpus
from stagerun.data.samples import common_length

_WINDOWS, _ROWS_IN_A_WINDOW = 8, 128


def shared_share(corpus: Corpus) -> float:
    """An estimate, from a few runs of neighbours. A token that predicts a label cannot be shared."""
    count, shared, total = len(corpus.stored.index), 0, 0
    for start in range(0, count, max(_ROWS_IN_A_WINDOW, count // _WINDOWS)):
        rows = range(start, min(count, start + _ROWS_IN_A_WINDOW))
        pieces = [piece for row in rows for piece in corpus.fit.pieces(corpus[row])]
        prompts = sorted(it.tokens[: np.argmax(it.labelled) - 1].tolist() for it in pieces)
        shared += sum(common_length(*pair) for pair in itertools.pairwise(prompts))
        total += sum(map(len, pieces))
    return shared / max(1, total)
