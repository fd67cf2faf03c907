import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from sklearn import metrics as sk

from treadle.errors import DataError

ALL = ["regression", "max_error", "pearson", "spearman"]


def reference(prediction, target):
    guess, truth = (
        values.double().reshape(len(values), -1).numpy() for values in (prediction, target)
    )
    pairs = list(zip(guess.T, truth.T, strict=True))
    return {
        "mae": sk.mean_absolute_error(truth, guess),
        "mse": sk.mean_squared_error(truth, guess),
        "rmse": sk.mean_squared_error(truth, guess) ** 0.5,
        "r2": sk.r2_score(truth, guess),
        "max_error": sk.max_error(truth.ravel(), guess.ravel()),
        "pearson": np.mean([stats.pearsonr(*pair).statistic for pair in pairs]),
        "spearman": np.mean([stats.spearmanr(*pair).statistic for pair in pairs]),
    }


@given(st.integers(1, 45), st.integers(0, 999), st.sampled_from([0, 1e4, 1e8]), st.integers(1, 3))
def test_values_match_sklearn_and_scipy_far_from_zero_too(score, size, seed, offset, outputs):
    torch.manual_seed(seed)
    target = torch.randn(40, outputs, dtype=torch.float64).round(decimals=1) + offset
    prediction = target + 0.3 * torch.randn(40, outputs)
    assert score(ALL, prediction, target, size) == pytest.approx(
        reference(prediction, target), 1e-7
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.int64])
def test_narrow_types_add_up_in_float64(score, dtype):
    target = 10_000 + 300 * torch.randn(2000)
    prediction = (target + 100 * torch.randn(2000)).to(dtype)
    assert score(ALL, prediction, target, 500) == pytest.approx(
        reference(prediction, target), 1e-11
    )


def test_a_column_is_aligned_with_a_vector(score):
    prediction, target = torch.randn(2, 15)
    expected = score(ALL, prediction, target)
    assert score(ALL, prediction[:, None], target) == expected
    assert score(ALL, prediction, target[:, None]) == expected


@pytest.mark.parametrize("shape", [(4,), (4, 1), (1, 4)])
def test_other_broadcasts_are_refused(score, shape):
    with pytest.raises(DataError, match=r"prediction of shape \(4, 4\) with a target of shape"):
        score("mae", torch.ones(4, 4), torch.ones(shape))


@pytest.mark.parametrize("outputs", [(), (2,)])
def test_sequences_of_varying_length(score, outputs):
    prediction, target = torch.randn(2, 24, *outputs)
    batches = [
        (prediction[start:end].view(2, -1, *outputs), target[start:end].view(2, -1, *outputs))
        for start, end in [(0, 6), (6, 12), (12, 20), (20, 24)]
    ]
    assert score.batches(ALL, batches) == pytest.approx(reference(prediction, target), 1e-12)


def test_a_constant_target(score):
    target = torch.full((10,), 0.1, dtype=torch.float64)
    assert score("r2", target, target, 3)["r2"] == 1
    assert score("r2", target + 1, target, 3)["r2"] == 0
    assert math.isnan(score("pearson", torch.randn(10), target, 3)["pearson"])
    assert math.isnan(score("r2", target * math.nan, target, 3)["r2"])


@pytest.mark.parametrize("row", [0, 19])
def test_a_nan_prediction_gives_nan(score, row):
    prediction, target = torch.randn(2, 20)
    prediction[row] = math.nan
    assert all(map(math.isnan, score(ALL, prediction, target).values()))
