"""Estimators that release 0.2.0 pickled still load, predict the same and train the same."""

import lzma
import pickle
import warnings
from pathlib import Path

import numpy as np
import pytest
from fixtures import make_estimators
from sklearn.exceptions import InconsistentVersionWarning

with lzma.open(Path(make_estimators.__file__).with_name("estimators_0_2_0.pickle.xz")) as file:
    CASES = pickle.load(file)


@pytest.mark.parametrize("name", CASES)
def test_loads_predicts_and_trains_further(name):
    stored, before, after = CASES[name]
    with warnings.catch_warnings(action="ignore", category=InconsistentVersionWarning):
        estimator = pickle.loads(stored)
    size = np.abs(before).max()
    np.testing.assert_allclose(make_estimators.predictions(estimator), before, atol=1e-5 * size)

    # Other versions of torch round differently, so compare with how far the training moves them.
    moved = np.abs(np.subtract(after, before)).max()
    assert moved > 1e-4 * size
    found = make_estimators.predictions(make_estimators.train_further(estimator))
    np.testing.assert_allclose(found, after, rtol=0, atol=0.02 * moved)
