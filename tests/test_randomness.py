"""The reference is a set of private generators that nothing disturbs."""

import random

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from treadle.internals import rng_state
from treadle.randomness import RandomStream, seeded

DRAWS = [
    lambda tensors, arrays, numbers: torch.randn(1, generator=tensors).item(),
    lambda tensors, arrays, numbers: arrays.rand(400).sum(),
    lambda tensors, arrays, numbers: numbers.getrandbits(9000),
    lambda tensors, arrays, numbers: numbers.gauss(),
    lambda tensors, arrays, numbers: arrays.standard_normal(),
]
GLOBAL = None, np.random, random


def private(seed, bits=np.random.MT19937):
    return (
        torch.Generator().manual_seed(seed),
        np.random.RandomState(bits(seed)),
        random.Random(seed),
    )


@pytest.mark.parametrize("bits", [np.random.MT19937, np.random.PCG64])
@pytest.mark.parametrize("as_memory", [True, False])
@given(st.lists(st.tuples(st.sampled_from("cccsb"), st.sampled_from(DRAWS)), min_size=10))
def test_the_caller_and_a_stream_draw_as_if_alone(bits, as_memory, turns):
    with seeded(1), pytest.MonkeyPatch.context() as patch:
        np.random.mtrand.set_bit_generator(bits(1))
        patch.setattr(rng_state, "_AS_KNOWN", as_memory)
        stream, callers, streams = RandomStream(2), private(1, bits), private(2)
        for who, draw in turns:
            if who == "c":
                assert draw(*GLOBAL) == draw(*callers)
            elif who == "s" and draw is not DRAWS[-1]:  # A stream drops the second of that pair.
                with stream:
                    assert draw(*GLOBAL) == draw(*streams)
            else:
                with seeded(3):
                    draw(*GLOBAL)


def test_this_python_is_one_whose_generator_is_copied_as_memory():
    assert rng_state._AS_KNOWN


def test_a_block_that_replaces_numpys_generator_is_undone_too():
    np.random.seed(5)
    with seeded(0):
        np.random.mtrand.set_bit_generator(np.random.PCG64(0))
    assert np.random.rand() == np.random.RandomState(5).rand()


@given(st.lists(st.sampled_from(DRAWS[:-1])), st.lists(st.sampled_from(DRAWS), min_size=1))
def test_the_draws_after_a_mark_come_again(before, after):
    with (stream := RandomStream(0)):
        for draw in before:
            draw(*GLOBAL)
        mark, drawn = stream.mark(), [draw(*GLOBAL) for draw in after]
        assert stream.rewind(mark) == (DRAWS[0] in after)
        assert [draw(*GLOBAL) for draw in after] == drawn


@given(st.integers(0, 2**63 - 1) | st.sampled_from([0, 1, 2**32, 2**32 - 1, 7 << 32]))
def test_a_seed_gives_numpys_own_draws(seed):
    reference = np.random.RandomState([seed >> 32, seed & 0xFFFFFFFF])
    with RandomStream(0):
        np.random.standard_normal()  # The second of its pair must not outlive the seeding.
        with seeded(seed):
            assert np.random.standard_normal(701).tolist() == reference.randn(701).tolist()
