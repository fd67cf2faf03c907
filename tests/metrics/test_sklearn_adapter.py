import math
from functools import partial

import pytest
import torch
from sklearn import metrics as sk

from treadle.errors import DataError, SettingError
from treadle.metrics import MetricSet, from_sklearn


def test_bare_functions_get_their_own_order_and_input(score):
    logits, target = torch.randn(40, 1).double(), torch.arange(40) % 2
    classes, chances = (logits > 0).long(), logits.sigmoid()
    inputs = {
        sk.precision_score: classes,
        sk.matthews_corrcoef: classes,
        sk.cohen_kappa_score: classes,
        sk.roc_auc_score: chances,
        sk.average_precision_score: chances,
        sk.log_loss: chances,
        sk.brier_score_loss: chances,
        sk.r2_score: logits,
        sk.hinge_loss: logits,
    }
    expected = {function.__name__: function(target, x[:, 0]) for function, x in inputs.items()}
    assert score(list(inputs), logits, target) == pytest.approx(expected)


def test_many_classes_with_one_absent_and_some_ignored(score):
    logits, target = torch.randn(40, 4).double(), torch.arange(40) % 3
    expected = {
        "log_loss": torch.nn.functional.cross_entropy(logits[5:], target[5:]).item(),
        "f1_score": sk.f1_score(target[5:], logits[5:].argmax(1), average="weighted"),
    }
    target[:5] = -100
    metrics = [sk.log_loss, partial(sk.f1_score, average="weighted")]
    assert score(metrics, logits, target) == pytest.approx(expected)


def test_a_users_function_goes_by_the_loss(score):
    second = from_sklearn(lambda y_true, y_pred: y_pred[0], name="first")
    logits, target = torch.tensor([0.25, 0.5]), torch.tensor([0.0, 1.0])
    assert score(second, logits, target, scores=None) == {"first": 0.25}
    assert score(second, logits, target, scores="values") == {"first": 0.25}
    assert score(second, logits, target, scores="logits") == {"first": 1}
    with pytest.raises(SettingError, match="input='classes'"):
        score(second, logits, target.long(), scores=None)


def test_directions_come_from_the_functions_name():
    metrics = [sk.f1_score, sk.log_loss, from_sklearn(sk.max_error, name="worst"), sk.auc]
    expected = {"f1_score": "max", "log_loss": "min", "worst": "min", "auc": None}
    assert MetricSet(metrics).directions == expected


def test_nan_gives_nan(score):
    values = score([sk.f1_score, sk.r2_score], torch.tensor([math.nan, 1]), torch.tensor([0, 1]))
    assert all(map(math.isnan, values.values()))


def test_errors(score):
    with pytest.raises(DataError, match=r"'f1_score' refused .* average"):
        score(sk.f1_score, torch.randn(9, 3), torch.arange(9) % 3)
    with pytest.raises(SettingError, match="not a name or a scorer"):
        MetricSet(sk.get_scorer("f1"))
    with pytest.raises(SettingError, match="input is 'labels'"):
        from_sklearn(sk.f1_score, input="labels")


@pytest.mark.parametrize("form", ["one logit", "two logits", "multi-label"])
def test_large_logits_keep_their_order(score, form):
    target = torch.arange(120).view(40, 3) % 2 if form == "multi-label" else torch.arange(40) % 2
    margin = torch.randn(target.shape).double() + target + 98
    logits = torch.stack([-margin / 2, margin / 2], 1) if form == "two logits" else margin
    metrics = [sk.roc_auc_score, sk.average_precision_score]
    expected = {function.__name__: function(target, margin) for function in metrics}
    assert score(metrics, logits, target) == pytest.approx(expected)
