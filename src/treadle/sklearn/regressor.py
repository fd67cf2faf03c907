"""`Regressor`: a scikit-learn regressor that trains a PyTorch module."""

from typing import Any, Self

import numpy as np
import torch
import torch.nn.functional as F
from sklearn.base import RegressorMixin
from sklearn.preprocessing import StandardScaler
from torch import Tensor, nn

from treadle.errors import DataError, SettingError
from treadle.sklearn.base import Array, Estimator
from treadle.sklearn.inputs import checked_target
from treadle.sklearn.modules import last_layer
from treadle.sklearn.objective import Objective

# Losses of the difference alone, which mean the same on a standardized target.
DISTANCES = (
    F.mse_loss, F.l1_loss, F.huber_loss, F.smooth_l1_loss,
    nn.MSELoss, nn.L1Loss, nn.HuberLoss, nn.SmoothL1Loss,
)  # fmt: skip
# Last layers that cannot reach all of a standardized target.
BOUNDED = (nn.ReLU, nn.Sigmoid, nn.Softmax, nn.Softplus, nn.Tanh)


class Regressor(RegressorMixin, Estimator):  # type: ignore[misc]
    """Train a PyTorch module to predict one number for each row, or several.

    Args:
        module: An instance, which is copied; a class or a function, which is passed `n_features`
            and `n_outputs` if it has those parameters; or `None` for the default. For a table
            that is an ensemble of small MLPs on embeddings of the columns, with the options
            `width` (64), `depth` (3), `dropout` (0.1) and `heads` (up to 8). For a sparse matrix
            or an array of more dimensions it is `MLP`.
        epochs: The maximum number of epochs. `"auto"` is 60. For the default on a table of over
            20,000 rows it falls with the square root of the rows, to no fewer than 4.
        batch_size: `"auto"` is a 32nd of the rows, from 32 to 256; `None` is all of them.
        lr: The learning rate. `"auto"` is 0.001 without a schedule. Under one it is a peak of
            0.02 for the default on a table, and otherwise 0.01.
        weight_decay: `"auto"` is 0.02 for the default on a table and 0.1 for other modules, with
            AdamW. Other optimizers keep their own.
        optimizer: A name, a class, a factory or a `td.Optimizer`.
        schedule: The learning rate schedule. `"auto"` is one cycle. `partial_fit` uses none.
        loss: Called as torch's functional losses are. By default the mean squared error. With
            sample weights, it must take `reduction="none"`.
        early_stopping: Whether to hold out `validation_fraction` of the rows, stop after
            `patience` epochs without improvement on them, and restore the best weights. `"auto"`
            does so if that is 20 rows or more, or if `monitor` is a metric.
        validation_fraction: The fraction of the rows to hold out.
        patience: `"auto"` is half of `epochs` under a schedule, and at least 10.
        monitor: What early stopping goes by: `"loss"`, or one of the Trainer's metrics, such as
            `"mae"` or a function from `sklearn.metrics`. A metric ignores sample weights, and
            sees the target in its own units.
        scale: Whether to scale the `"features"`, the `"target"`, both (`True`) or neither.
            `"auto"` skips whatever the module or the loss needs in its original units: the
            features if it has an `nn.Embedding`, and the target if the loss is not one of torch's
            distances or an `nn.Sequential` ends in a bounded activation. The default on a table
            gets features by their ranks. Other modules get them standardized, but an indicator
            stays as it is and a mostly zero feature is not centered.
        n_members: How many modules to train from different seeds, and average. One that
            diverges is dropped, with a warning.
        warm_start: Whether `fit` continues from the latest fit, with its weights, optimizer
            state, encoding and scaling.
        callbacks: As for `td.Trainer`, but no transforms. A `td.EarlyStopping` replaces the
            built-in one.
        compile: As for `td.Trainer`.
        device: Where to train and predict. Between calls the modules are on the CPU.
        verbose: Whether to show a progress bar.
        random_state: Seeds the initial weights, the split, shuffling and dropout.
        **module__options: `module__width=64` calls `module` with `width=64`.

    >>> X = np.linspace(1000, 1001, 50)[:, None]
    >>> regressor = Regressor(module__width=32, random_state=0).fit(X, 1e6 * X[:, 0])
    >>> regressor.score(X, 1e6 * X[:, 0]) > 0.99
    True
    """

    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Train for one epoch on these rows, with no schedule or validation. Return the estimator.

        Args:
            X, y, sample_weight: As for `fit`. The first call decides the encoding and scaling.
        """
        return self._fit(X, y, sample_weight, partial=True)

    def predict(self, X: Any, return_std: bool = False) -> Any:
        """Return the members' mean prediction for `X`, in the shape and units of `y`.

        With `return_std`, return the pair of that and the members' standard deviation.
        """
        outputs = self._outputs(X)
        if self._target_scale is not None:
            outputs = outputs * self._target_scale.scale_ + self._target_scale.mean_
        outputs = outputs.reshape(len(outputs), -1, *self._target_shape)
        if not return_std:
            return outputs.mean(0)
        if len(outputs) < 2:
            raise SettingError("return_std is the spread of the members. Set n_members=2 or more.")
        return outputs.mean(0), outputs.std(0, ddof=1)

    def _read_target(self, y: Any, rows: int, fresh: bool, classes: Any = None) -> Array:
        target = checked_target(self, y, rows, np.float64)
        columns = target.reshape(rows, -1)
        if fresh:
            self._target_shape = target.shape[1:]
        elif columns.shape[1] != self.n_outputs_:
            raise DataError(
                f"y has {columns.shape[1]} columns, but had {self.n_outputs_} in the first fit. "
                "Pass as many, or fit a clone."
            )
        return columns

    def _objective(self, target: Array) -> Objective:
        return Objective(self.loss or F.mse_loss, target.shape[1], False, "values")

    def _fit_target_scale(self, target: Array, weights: Array, module: nn.Module) -> None:
        loss = getattr(self.loss, "func", self.loss or F.mse_loss)
        free = not isinstance(last_layer(module), BOUNDED)
        self._target_scale = None
        if self._scales("target", auto=free and (loss in DISTANCES or type(loss) in DISTANCES)):
            self._target_scale = StandardScaler().set_output(transform="default")
            self._target_scale.fit(target, sample_weight=weights)

    def _scaled_target(self, target: Array) -> Array:
        return target if self._target_scale is None else self._target_scale.transform(target)

    def _target_units(self) -> Tensor | None:
        scaler = self._target_scale
        return None if scaler is None else torch.tensor(np.stack([scaler.scale_, scaler.mean_]))

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags
