import numpy as np
from hypothesis import given
from hypothesis import strategies as st

import treadle as td


@given(st.lists(st.lists(st.floats(width=32), max_size=20), min_size=1, max_size=5))
def test_pooled_counts_are_those_of_all_values_at_once(pieces):
    pooled = td.PooledHistogram()
    for piece in pieces:
        pooled.merge(td.PooledHistogram.of(np.array(piece)))
    values = np.concatenate(pieces)
    finite = values[np.isfinite(values)]
    assert (pooled.count, pooled.non_finite) == (len(finite), len(values) - len(finite))
    assert len(pooled.counts) <= 128
    if len(finite):
        assert pooled.counts.tolist() == np.histogram(finite, pooled.edges)[0].tolist()
        assert (pooled.minimum, pooled.maximum) == (finite.min(), finite.max())
