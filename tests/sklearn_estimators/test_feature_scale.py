import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy import sparse

from treadle.sklearn.scaling import FeatureScale

VALUES = st.sampled_from([0.0, 0.0, 1.0, -3.0, 250.0])


@given(arrays(float, st.tuples(st.integers(1, 8), st.integers(1, 4)), elements=VALUES))
def test_sparse_equals_dense_and_at_most_doubles_in_size(table):
    matrix = sparse.csr_array(table)
    scaled = FeatureScale(matrix, None, None)(matrix)
    np.testing.assert_allclose(scaled.toarray(), FeatureScale(table, None, None)(table), atol=1e-9)
    assert scaled.nnz <= 2 * matrix.nnz
    np.testing.assert_array_equal(matrix.toarray(), table)


def test_indicators_stay_as_they_are():
    table = np.eye(3)[[0] * 50 + [1]]
    np.testing.assert_allclose(FeatureScale(table, None, None)(table), table)


def test_images_are_scaled_by_channel():
    images = np.random.default_rng(0).normal(5, 2, (6, 2, 3, 4))
    mean, deviation = images.mean((0, 2, 3), keepdims=True), images.std((0, 2, 3), keepdims=True)
    np.testing.assert_allclose(FeatureScale(images, None, 1)(images), (images - mean) / deviation)
