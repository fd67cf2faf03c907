"""What the estimators refuse, and what they then say."""

import numpy as np
import pytest
from sklearn.exceptions import NotFittedError
from torch import nn

import treadle as td
from treadle.sklearn import Classifier, Regressor

X = np.random.default_rng(0).normal(size=(90, 3))
Y = X @ [1.0, -2.0, 0.5] + np.random.default_rng(1).normal(size=90)
LABELS = np.digitize(X[:, 0], [-0.5, 0.5])
QUICK = {"epochs": 3, "random_state": 0}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"module_width": 3}, "write module__width"),
        ({"epoch": 3}, "Did you mean 'epochs'"),
        ({"module__widht": 3}, "Its arguments are"),
        ({"module": nn.Linear(3, 3), "module__bias": False}, "already built"),
        ({"module": nn.Linear(3, 5)}, r"y calls for \(2, 3\)"),
        ({"module": nn.Sequential(nn.Linear(3, 3), nn.Softmax(1))}, "logits are needed"),
        ({"callbacks": [td.EMA()]}, "transform EMA"),
        ({"class_weight": {"0": 2}}, "the classes are"),
        ({"class_weight": {0: 2}, "loss": lambda a, b: a.sum()}, "loss of each row"),
        ({"early_stopping": True, "validation_fraction": 0.001}, "none to validate on"),
        ({"validation_fraction": 1}, "below 1"),
        ({"optimizer": td.Optimizer(), "weight_decay": 0.1}, "Set it in"),
        ({"scale": "yes"}, "scale='yes' is unknown"),
        ({"monitor": "auc"}, "Did you mean 'auroc'"),
        ({"monitor": "classification"}, "or one metric"),
        ({"module__heads": 0}, "heads"),
        ({"lr": "fast"}, "lr must be"),
        ({"loss": "hinge"}, "must be a function"),
        ({"module": "mlp"}, "must be an nn.Module"),
        ({"class_weight": "equal"}, "must be 'balanced', a dict or None"),
    ],
)
def test_bad_settings(settings, message):
    with pytest.raises(td.TreadleError, match=message):
        Classifier(**settings).fit(X, LABELS)


def test_bad_labels_and_weights():
    with pytest.raises(td.DataError, match=r"y holds \[2\]"):
        Classifier().partial_fit(X, LABELS, classes=[0, 1])
    with pytest.raises(td.DataError, match="MultiOutputClassifier"):
        Classifier().fit(X, np.stack([LABELS, LABELS], 1))
    with pytest.raises(td.DataError, match="negative"):
        Regressor().fit(X, Y, sample_weight=-np.ones(90))


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: Regressor().fit(X, Y[1:]), "X has 90 rows, but y has 89"),
        (lambda: Regressor().fit(X, Y, X_val=X), "both X_val and y_val"),
        (lambda: Regressor().fit(X, Y, X_val=X[:, :2], y_val=Y), "In X_val.* 2 features"),
        (lambda: Classifier().fit(X[:2], ["a", None]), "y holds None"),
        (lambda: Classifier().partial_fit(X, LABELS), "classes must be passed"),
        (lambda: Classifier(class_weight="balanced").partial_fit(X, LABELS), "sees only some"),
        (lambda: Classifier(class_weight={0: 2}).fit(X, X > 0), "Pass sample_weight"),
        (lambda: Regressor().partial_fit(X, Y).partial_fit(X, X), "3 columns, but had 1"),
        (lambda: Regressor(epochs=1).fit(X, Y).predict(X, return_std=True), "n_members=2"),
        (
            lambda: Regressor().partial_fit(X, Y).set_params(n_members=2).partial_fit(X, Y),
            "n_members was 1",
        ),
    ],
)
def test_calls_that_cannot_work_say_why(mistake, message):
    with pytest.raises(td.TreadleError, match=message):
        mistake()


def test_a_failed_fit_leaves_the_estimator_unfitted():
    fitted = Classifier(**QUICK).fit(X, LABELS)
    with pytest.raises(td.DataError, match="one class"):
        fitted.fit(X[:, :2], np.zeros(90))
    with pytest.raises(NotFittedError):
        fitted.predict(X)
