"""Tensors in any memory layout, for the tests of decompositions."""

import torch


def laid_out(random, *shape):
    """Return random float64 values: contiguous, channels-last, or with the dimensions reversed."""
    dims = list(range(len(shape)))
    order = random.choice([dims, [0, *dims[2:], 1], dims[::-1]])
    return torch.empty_permuted(shape, order, dtype=torch.float64).normal_()


def assert_same(found, expected):
    """Compare values, and the strides that later views depend on."""
    torch.testing.assert_close(found, expected, equal_nan=True)
    if expected is not None:
        assert found.squeeze().stride() == expected.squeeze().stride()
