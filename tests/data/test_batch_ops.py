from collections import namedtuple
from itertools import pairwise

import pytest
import torch
from data.sources import plain
from hypothesis import given
from hypothesis import strategies as st

from treadle.data.batch_ops import BatchAxisError, join, take

Pair = namedtuple("Pair", "first second")


@given(st.sets(st.integers(1, 6), min_size=1))
def test_joining_the_parts_of_a_batch_restores_it(cuts):
    values = torch.arange(56.0).view(7, 8)
    batch = {"pair": Pair(values, values.T), "names": list("abcdefg"), "scale": 2}, values[:, 0]
    spans = [range(first, end) for first, end in pairwise([0, *sorted(cuts), 7])]
    parts = [take(batch, span, 7) for span in spans]
    assert plain([join(parts, list(map(len, spans)))]) == plain([batch])


@pytest.mark.parametrize(
    "parts",
    [
        [{"a": torch.ones(2)}, {"b": torch.ones(3)}],
        [(torch.ones(2),), (torch.ones(3), torch.ones(3))],
        [{"scale": 1}, {"scale": 2}],
        [torch.ones(2, 2), torch.ones(3, 3)],
    ],
)
def test_outputs_without_a_batch_axis_are_not_joined(parts):
    with pytest.raises(BatchAxisError):
        join(parts, [2, 3])
