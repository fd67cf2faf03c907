"""The estimators' parameters: stored as given, and turned into Trainer arguments in `fit`."""

import math
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple, Self

import numpy as np
import torch
from sklearn.base import BaseEstimator
from torch import Tensor, nn

from treadle.callbacks.best import EarlyStopping
from treadle.callbacks.checks import checked_callbacks
from treadle.errors import SettingError
from treadle.metrics.registry import named_metrics
from treadle.optim import OneCycle, Optimizer, OptimizerSpec, ScheduleSpec, checks
from treadle.protocols import Callback, Transform

Auto = Literal["auto"]
Scaling = bool | Literal["auto", "features", "target"]
PREFIX = "module__"

# What "auto" stands for.
PEAK_LR, CONSTANT_LR = 1e-2, 1e-3
BATCHES_PER_EPOCH, SMALLEST_BATCH, LARGEST_BATCH = 32, 32, 256
EPOCHS, PATIENCE = 60, 10
TABLE_LR, TABLE_BETAS, LEAST_EPOCHS = 2e-2, (0.9, 0.95), 4


class TableDefaults(NamedTuple):
    """The defaults for a `TableNetwork` that differ between regression and classification."""

    weight_decay: float
    dropout: float
    detail: float
    rows: int  # From so many on, the epochs fall with the square root of the rows.


class Parameters(BaseEstimator):  # type: ignore[misc]
    """scikit-learn's parameters, with the module's own arguments as `module__<name>`."""

    _adamw_decay = 0.1
    _table = TableDefaults(weight_decay=0.02, dropout=0.1, detail=0.3, rows=20_000)
    monitor: str | Callable[..., Any] = "loss"  # An older pickle lacks it.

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
        **module__options: Any,
    ) -> None:
        self.module = module
        self.epochs = epochs
        self.batch_size = batch_size
        self.lr = lr
        self.weight_decay = weight_decay
        self.optimizer = optimizer
        self.schedule = schedule
        self.loss = loss
        self.early_stopping = early_stopping
        self.validation_fraction = validation_fraction
        self.patience = patience
        self.monitor = monitor
        self.scale = scale
        self.n_members = n_members
        self.warm_start = warm_start
        self.callbacks = callbacks
        self.compile = compile
        self.device = device
        self.verbose = verbose
        self.random_state = random_state
        self._module_options = self._checked_options(module__options)

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """Return the parameters, with any `module__<name>`. `deep` is as in scikit-learn."""
        return super().get_params(deep) | self._module_options

    def set_params(self, **params: Any) -> Self:
        """Set `params`, which may include `module__<name>`, and return the estimator."""
        own = {name: params.pop(name) for name in self._get_param_names() if name in params}
        self._module_options = self._module_options | self._checked_options(params)
        return super().set_params(**own)

    def _checked_options(self, options: dict[str, Any]) -> dict[str, Any]:
        for name in options:
            if not name.startswith(PREFIX):
                raise SettingError(
                    f"Invalid parameter {name!r} for {type(self).__name__}. For an argument of the "
                    f"module, write {PREFIX}{name.removeprefix('module_')}. For the estimator's "
                    f"own: {checks.choices(name, self._get_param_names())}"
                )
        return options

    def _check_choices(self) -> None:
        words = {"scale": ("auto", "features", "target"), "early_stopping": ("auto",)}
        for name in ("scale", "early_stopping", "warm_start"):
            value, allowed = getattr(self, name), (True, False, *words.get(name, ()))
            if value not in allowed:
                raise SettingError(f"{name}={value!r} is unknown. Pass one of {allowed}.")
        if self.loss is not None and (isinstance(self.loss, type) or not callable(self.loss)):
            raise SettingError(f"loss={self.loss!r} must be a function such as F.huber_loss.")
        if self.epochs != "auto":
            checks.count("epochs", self.epochs, low=1)
        checks.count("n_members", self.n_members, low=1)
        if checks.positive("validation_fraction", self.validation_fraction, high=1) == 1:
            raise SettingError("validation_fraction must be below 1, to leave rows to train on.")

    def _scales(self, side: str, auto: bool) -> bool:
        """Return whether the `"features"` or the `"target"` are to be scaled."""
        return auto if self.scale == "auto" else self.scale in (True, side)

    def _trainer_arguments(self, table_network: bool) -> dict[str, Any]:
        optimizer, decay = self.optimizer, self.weight_decay
        is_adamw = optimizer is torch.optim.AdamW or str(optimizer).lower() == "adamw"
        if decay == "auto" and is_adamw:
            decay = self._table.weight_decay if table_network else self._adamw_decay
        if decay != "auto":
            if not isinstance(optimizer, (str, type)):
                raise SettingError(
                    f"weight_decay={decay!r} goes with an optimizer's name or class. Set it in "
                    f"{optimizer!r} instead."
                )
            options: dict[str, Any] = {"betas": TABLE_BETAS} if table_network and is_adamw else {}
            decay = checks.number("weight_decay", decay)
            optimizer = Optimizer(optimizer, weight_decay=decay, **options)
        common = {"compile": self.compile, "device": self.device, "metrics": self._metrics()}
        return {"optimizer": optimizer, **common}

    def _metrics(self) -> dict[str, Any]:
        """Return the metric to stop on by its name, or nothing for the loss."""
        metrics = {} if self.monitor == "loss" else named_metrics(self.monitor)
        if self.monitor != "loss" and len(metrics) != 1:
            raise SettingError(f"monitor={self.monitor!r} must be 'loss' or one metric.")
        return metrics

    def _fit_arguments(
        self, rows: int, partial: bool, stops: bool, table_network: bool
    ) -> dict[str, Any]:
        schedule = None if partial else OneCycle() if self.schedule == "auto" else self.schedule
        lr, batch_size, patience, epochs = self.lr, self.batch_size, self.patience, self.epochs
        if epochs == "auto":
            affordable = max(round(EPOCHS * math.sqrt(self._table.rows / rows)), LEAST_EPOCHS)
            epochs = min(EPOCHS, affordable) if table_network else EPOCHS
        if lr == "auto":
            lr = CONSTANT_LR if schedule is None else TABLE_LR if table_network else PEAK_LR
        if batch_size == "auto":
            batch_size = min(max(rows // BATCHES_PER_EPOCH, SMALLEST_BATCH), LARGEST_BATCH)
        if patience == "auto":  # The loss stalls while a schedule is near its peak.
            patience = PATIENCE if schedule is None else max(epochs // 2, PATIENCE)
        callbacks = checked_callbacks(self.callbacks)
        if transforms := [item for item in callbacks if isinstance(item, Transform)]:
            raise SettingError(
                f"callbacks holds the transform {type(transforms[0]).__name__}, which an estimator "
                "would not apply when it predicts. Put it in the module, or use td.Trainer."
            )
        if stops and not any(isinstance(item, EarlyStopping) for item in callbacks):
            name = next(iter(self._metrics()), "loss")
            callbacks.append(EarlyStopping(f"valid_{name}", patience=patience))
        return {
            "epochs": 1 if partial else epochs,
            "batch_size": batch_size,
            "lr": lr,
            "schedule": schedule,
            "callbacks": callbacks,
            "progress": bool(self.verbose),
        }
