import random

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from treadle.diagnose.rewinding import mirrored, same
from treadle.generators import move_to, position

KINDS = {
    "torch": (lambda: torch.Generator().manual_seed(1), lambda g, n: torch.rand(n, generator=g)),
    "numpy": (lambda: np.random.RandomState(1), lambda g, n: g.rand(n)),
    "modern": (lambda: np.random.Generator(np.random.MT19937(1)), lambda g, n: g.random(n)),
    "python": (lambda: random.Random(1), lambda g, n: [g.random() for _ in range(n)]),
}
COUNTS = st.sampled_from([0, 1, 311, 312, 623, 624, 625, 70_000]) | st.integers(0, 3000)


@pytest.mark.parametrize("kind", KINDS)
@given(before=COUNTS, count=COUNTS)
def test_the_same_draws_come_again(kind, before, count):
    make, draw = KINDS[kind]
    generator = make()
    draw(generator, before)
    drawn, now = draw(generator, count), position(generator)
    draw(generator, count)
    move_to(generator, mirrored(now, position(generator)))
    assert np.array_equal(draw(generator, count), drawn)
    assert same(position(generator), now)


def test_an_accelerators_counter_goes_back():
    now, later, earlier = (torch.tensor([7, at]).view(torch.uint8) for at in (40, 52, 28))
    assert same(mirrored(now, later), earlier)


def test_another_kind_of_generator_stays_where_it_is():
    generator = np.random.default_rng(0)
    now = position(generator)
    generator.random()
    assert mirrored(now, position(generator)) is now
