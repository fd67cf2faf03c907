"""`Classifier`: a scikit-learn classifier that trains a PyTorch module."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, Self

import numpy as np
import torch
import torch.nn.functional as F
from scipy.special import log_expit, log_softmax, logsumexp
from sklearn.base import ClassifierMixin
from sklearn.utils import column_or_1d
from sklearn.utils.multiclass import check_classification_targets
from torch import Tensor, nn

from treadle.errors import DataError, ModelError, SettingError
from treadle.optim import OptimizerSpec, ScheduleSpec, checks
from treadle.protocols import Callback
from treadle.sklearn.base import Array, Estimator
from treadle.sklearn.inputs import as_data_errors, checked_target
from treadle.sklearn.modules import last_layer
from treadle.sklearn.objective import Objective
from treadle.sklearn.parameters import Auto, Scaling, TableDefaults


class Classifier(ClassifierMixin, Estimator):  # type: ignore[misc]
    """Train a PyTorch module to predict labels of any type, or multilabel targets of 0 and 1.

    Args:
        module: As for `Regressor`. It returns logits: one for each class, or a single one for two.
            The default has a `dropout` of 0.15, and its epochs fall from 2,500 rows on.
        loss: Called as torch's functional losses are. By default cross-entropy, which is binary
            for multilabel targets.
        weight_decay: As for `Regressor`, but `"auto"` is 0.03 for the default, and otherwise 0.3.
        class_weight: `"balanced"`, or a dict from labels to weights.
        epochs, batch_size, lr, optimizer, schedule: As for `Regressor`.
        early_stopping, validation_fraction, patience: As for `Regressor`; the split is stratified.
        monitor: As for `Regressor`, such as `"auroc"`, `"accuracy"` or `"f1"`.
        scale, n_members, warm_start, callbacks, compile, device, verbose: As for `Regressor`.
        random_state: As for `Regressor`.
        **module__options: `module__width=64` calls `module` with `width=64`.

    Attributes:
        classes_: The labels, in the order of `predict_proba`'s columns.

    >>> X = [[1000], [1010], [1090], [1100]]
    >>> classifier = Classifier(random_state=0).fit(X, ["low", "low", "high", "high"])
    >>> classifier.predict([[1005], [1095]]).tolist()
    ['low', 'high']
    """

    _adamw_decay = 0.3
    _table = TableDefaults(weight_decay=0.03, dropout=0.15, detail=0.1, rows=2_500)

    def __init__(
        self,
        module: nn.Module | Callable[..., nn.Module] | None = None,
        *,
        epochs: int | Auto = "auto",
        batch_size: int | Auto | None = "auto",
        lr: float | Auto = "auto",
        weight_decay: float | Auto = "auto",
        optimizer: OptimizerSpec = "adamw",
        schedule: ScheduleSpec | Auto = "auto",
        loss: Callable[..., Tensor] | None = None,
        early_stopping: bool | Auto = "auto",
        validation_fraction: float = 0.1,
        patience: int | Auto = "auto",
        monitor: str | Callable[..., Any] = "loss",
        scale: Scaling = "auto",
        n_members: int = 1,
        warm_start: bool = False,
        callbacks: Sequence[Callback] = (),
        compile: bool | Auto = "auto",
        device: str | torch.device = "auto",
        verbose: bool = False,
        random_state: int | np.random.RandomState | None = None,
        class_weight: Mapping[Any, float] | Literal["balanced"] | None = None,
        **module__options: Any,
    ) -> None:
        super().__init__(
            module, epochs=epochs, batch_size=batch_size, lr=lr, weight_decay=weight_decay,
            optimizer=optimizer, schedule=schedule, loss=loss, early_stopping=early_stopping,
            validation_fraction=validation_fraction, patience=patience, monitor=monitor,
            scale=scale, n_members=n_members, warm_start=warm_start, callbacks=callbacks,
            compile=compile, device=device, verbose=verbose, random_state=random_state,
            **module__options,
        )  # fmt: skip
        self.class_weight = class_weight

    def partial_fit(self, X: Any, y: Any, classes: Any = None, sample_weight: Any = None) -> Self:
        """Train for one epoch on these rows, with no schedule or validation. Return the estimator.

        Args:
            X, y, sample_weight: As for `fit`. The first call decides the encoding and scaling.
            classes: Every label that will occur. The first call needs it.
        """
        if self.class_weight == "balanced":
            raise SettingError(
                "class_weight='balanced' needs all the labels, and partial_fit sees only some. "
                "Pass a dict of weights."
            )
        if classes is None and not self.__sklearn_is_fitted__():
            raise SettingError("classes must be passed on the first call to partial_fit.")
        return self._fit(X, y, sample_weight, partial=True, classes=classes)

    def predict(self, X: Any) -> Array:
        """Return the likeliest label for each row of `X`, or if multilabel a row of 0 and 1."""
        probabilities = self.predict_proba(X)
        if self._label_type is not None:
            return (probabilities > 0.5).astype(self._label_type)
        return self.classes_[probabilities.argmax(1)]

    def predict_proba(self, X: Any) -> Array:
        """Return the members' mean probabilities for `X`, of shape `(rows, len(classes_))`."""
        return np.exp(self.predict_log_proba(X))

    def predict_log_proba(self, X: Any) -> Array:
        """Return the log of `predict_proba(X)`, which is finite even where that rounds to 0."""
        scores = self._outputs(X)
        each = log_softmax(scores, -1) if self._label_type is None else log_expit(scores)
        return np.minimum(logsumexp(each, 0) - np.log(len(each)), 0)

    def _read_target(self, y: Any, rows: int, fresh: bool, classes: Any = None) -> Array:
        labels = checked_target(self, y, rows, None)
        multilabel = labels.ndim == 2 and labels.shape[1] > 1
        if multilabel:
            if not np.isin(labels, (0, 1)).all():
                raise DataError(
                    "y has several columns, so it must hold only 0 and 1. For several targets "
                    "with more classes, use scikit-learn's MultiOutputClassifier."
                )
            found = np.arange(labels.shape[1])
        else:
            with as_data_errors():
                labels = column_or_1d(labels, warn=True)
                check_classification_targets(labels)
            found = np.unique(labels if classes is None else classes)
        if fresh:
            if len(found) < 2:
                raise DataError(f"There is only one class, {found.tolist()}. Pass two or more.")
            self.classes_, self._label_type = found, labels.dtype if multilabel else None
        if multilabel != (self._label_type is not None) or (
            (multilabel or classes is not None) and not np.array_equal(found, self.classes_)
        ):
            raise DataError(
                f"The classes {found.tolist()} are not the same as on the last call, "
                f"{self.classes_.tolist()}, or y has another form. Pass those, or fit a clone."
            )
        return labels.astype(np.float64) if multilabel else self._indices(labels)

    def _indices(self, labels: Array) -> Array:
        known = {label: index for index, label in enumerate(self.classes_.tolist())}
        distinct, places = np.unique(labels, return_inverse=True)
        if new := [label for label in distinct.tolist() if label not in known]:
            raise DataError(
                f"y holds {new}, which the classes {list(known)} lack. Name every label in "
                "`classes` on the first call to partial_fit, or fit a clone."
            )
        return np.array([known[label] for label in distinct.tolist()], np.int64)[places]

    def _row_weights(self, target: Array, weights: Array) -> Array:
        chosen, labels = self.class_weight, self.classes_.tolist()
        if chosen is None:
            return weights
        if target.ndim == 2:
            raise SettingError("class_weight needs one label a row. Pass sample_weight instead.")
        if chosen == "balanced":
            totals = np.bincount(target, weights)[target]
            return weights / np.where(totals > 0, totals, 1)
        if not isinstance(chosen, Mapping):
            raise SettingError(f"class_weight={chosen!r} must be 'balanced', a dict or None.")
        # A fold may lack a class. But an unknown key beside a class with no key is a typo.
        if (stray := chosen.keys() - set(labels)) and set(labels) - chosen.keys():
            raise SettingError(f"class_weight names {stray}, but the classes are {labels}.")
        each = [checks.number(f"class_weight[{key!r}]", chosen.get(key, 1)) for key in labels]
        return weights * np.array(each)[target]

    def _objective(self, target: Array) -> Objective:
        exclusive = target.ndim == 1
        default = F.cross_entropy if exclusive else F.binary_cross_entropy_with_logits
        return Objective(self.loss or default, len(self.classes_), exclusive, "logits")

    def _check_module(self, module: nn.Module, scores: Array) -> None:
        softmax = (scores > 0).all() and np.allclose(scores.sum(1), 1)
        if softmax or isinstance(last_layer(module), nn.Sigmoid):
            raise ModelError(
                "The module returns probabilities, but logits are needed. Remove its last softmax "
                "or sigmoid."
            )

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags
