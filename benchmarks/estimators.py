"""A fit of `MLP` by each scikit-learn estimator, beside skorch with the same network and epochs.

skorch gets the same optimizer (fused), batch size, schedule and validation share, and data that is
already scaled and in float32. treadle's time includes its checks and its scaling.
"""

import math
import statistics

import numpy as np
import torch
from sklearn.datasets import make_classification, make_friedman1
from sklearn.preprocessing import scale
from torch import nn

from benchmarks.race import alternate, heading, row, speed
from treadle.sklearn import MLP, Classifier, Regressor

ROUNDS = 3
TARGET = 2


def with_skorch(fitted, x, y):
    """Return a function that trains in skorch as `fitted` was trained, for as many epochs."""
    import skorch

    rows = len(x) - round(len(x) * fitted.validation_fraction)
    arguments = fitted._fit_arguments(rows, partial=False, stops=False, table_network=False)
    steps = arguments["epochs"] * math.ceil(rows / arguments["batch_size"])
    cycle = skorch.callbacks.LRScheduler(
        torch.optim.lr_scheduler.OneCycleLR, step_every="batch", max_lr=arguments["lr"],
        total_steps=steps + 1,
    )  # fmt: skip
    classifies = isinstance(fitted, Classifier)
    net = skorch.NeuralNet(
        MLP, nn.CrossEntropyLoss if classifies else nn.MSELoss,
        module__n_features=x.shape[1], module__n_outputs=fitted.n_outputs_,
        optimizer=torch.optim.AdamW, optimizer__fused=True,
        optimizer__weight_decay=fitted._adamw_decay,
        max_epochs=len(fitted.history_.rows), batch_size=arguments["batch_size"],
        iterator_train__shuffle=True, callbacks=[cycle], verbose=0,
        train_split=skorch.dataset.ValidSplit(fitted.validation_fraction),
    )  # fmt: skip
    data = scale(x).astype(np.float32), y if classifies else scale(y).astype(np.float32)[:, None]
    return lambda: net.fit(*data)


def compare(title, estimator, x, y):
    estimator.fit(x, y)
    theirs, ours = alternate([with_skorch(estimator, x, y), lambda: estimator.fit(x, y)], ROUNDS)
    seconds = (f"{statistics.median(times):.2f}" for times in (theirs, ours))
    row(title, str(len(estimator.history_.rows)), *seconds, speed(theirs, ours)[1], f"{TARGET}x")


def main():
    heading("A fit of MLP", "epochs", "skorch, s", "treadle, s", "speed (quartiles)", "target")
    small = make_classification(1_000, 20, random_state=0)
    compare("Classifier, 1,000 x 20", Classifier(MLP, random_state=0), *small)
    large = make_friedman1(16_000, 13, noise=1, random_state=0)
    compare("Regressor, 16,000 x 13", Regressor(MLP, random_state=0), *large)


if __name__ == "__main__":
    main()
