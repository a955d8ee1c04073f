import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from stagerun.data.samples import split
from stagerun.tasks.rl.packing import packed, rollout

TOKENS = st.lists(st.integers(0, 3), min_size=1, max_size=12)
GROUPS = st.lists(st.tuples(TOKENS, st.lists(TOKENS, max_size=6)), max_size=6)


@given(GROUPS, st.integers(24, 90), st.integers(1, 4), st.booleans())
def test_every_reply_is_packed_once_and_shares_only_a_common_prefix(drawn, budget, least, shares):
    groups = [
        [rollout(row, prompt, reply, 10 * row + sample) for sample, reply in enumerate(replies)]
        for row, (prompt, replies) in enumerate(drawn)
    ]
    packs = [pack for pack in packed(groups, budget, least, shares, 5) if len(pack)]
    found = sorted((it.row, it.tokens.tolist()) for pack in packs for it in split(pack))
    assert found == sorted((it.row, it.tokens.tolist()) for group in groups for it in group)
    assert len(packs) >= min(least, sum(map(bool, groups)))
    assert sum(pack.tokens_passed_over for pack in packs) == (5 if packs else 0)
    for pack in packs:
        places = np.arange(len(pack))
        positions = np.concatenate([np.arange(length) for length in pack.lengths])
        rows = np.repeat(pack.rows, pack.lengths)
        for place, source in zip(places, pack.sources, strict=True):
            before = positions[place]
            assert positions[source] == before
            assert (
                pack.tokens[source - before : source + 1] == pack.tokens[place - before : place + 1]
            ).all()
        assert ((pack.sources == places).sum() if shares else len(pack)) <= budget
        assert (pack.advantages_of_labels // 10 == rows[pack.labelled]).all()
