"""Cross-validation and hyperparameter sweeps, each trained as one ensemble."""

import inspect
import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from torch import nn

from treadle.copies import deep_copy
from treadle.data.factory import is_batched
from treadle.data.splitting import select
from treadle.engine.evaluation import column_prefix
from treadle.engine.validation_sets import ValidationSet, validation_sets
from treadle.ensemble.arguments import Rows, listed, member_run, row_count
from treadle.ensemble.core import Ensemble, join_arrays
from treadle.ensemble.folds import Fold, holdout_split, make_folds
from treadle.errors import NonFiniteError, SettingError
from treadle.metrics import MetricSet
from treadle.metrics.logs import scalars
from treadle.model.provenance import loaded_keys, note_loaded
from treadle.optim import Improvement
from treadle.optim.monitors import Monitors
from treadle.protocols import Direction
from treadle.randomness import derive_seed, seeded
from treadle.tasks.any_loss import LossFunction
from treadle.trainer import Trainer
from treadle.transforms.scaling import Standardize

if TYPE_CHECKING:
    from pandas import DataFrame

Maker = nn.Module | Callable[[], nn.Module]
_FOR_FIT = set(inspect.signature(Trainer.fit).parameters) - {"train", "valid", "lr", "callbacks"}


@dataclass
class CrossValidation:
    """What `cross_validate` found.

    Attributes:
        scores: The loss and the metrics on each fold's held-out rows; NaN if it diverged.
        predictions: For each row, in order, the mean prediction of the members that held it out;
            NaN if none did.
        folds: Each fold's training rows and held-out rows.
        ensemble: The members, one for each fold.

    >>> import torch
    >>> x = torch.randn(12, 1)
    >>> found = cross_validate(nn.Linear(1, 1), nn.MSELoss(), (x, x), cv=3, progress=False)
    >>> found.scores.shape, list(found.summary)
    ((3, 1), ['mean', 'std'])
    """

    scores: "DataFrame"
    predictions: Any
    folds: list[Fold]
    ensemble: Ensemble

    @property
    def summary(self) -> "DataFrame":
        """The `mean` and the sample standard deviation `std` of each score over the folds."""
        import pandas as pd

        mean, std = self.scores.mean(skipna=False), self.scores.std(skipna=False)
        return pd.DataFrame({"mean": mean, "std": std})

    def __repr__(self) -> str:
        return f"CrossValidation({len(self.folds)} folds)\n{self.summary}"


@dataclass
class Sweep:
    """What `sweep` found.

    Attributes:
        table: A row for each learning rate and weight decay, the best first: the mean of each
            score over seeds and folds, and the monitor's standard deviation. NaN if any of its
            members diverged.
        scores: A row for each member.
        best: The best `lr` and `weight_decay`.
        trainer: The best model's trainer, which predicts through any scaling.
        ensemble: The members, in the order of `scores`.

    >>> import torch
    >>> data = torch.ones(8, 1), torch.ones(8, 1)
    >>> found = sweep(nn.Linear(1, 1), nn.MSELoss(), data, data, lr=[0.01, 0.1], progress=False)
    >>> list(found.table)
    ['lr', 'valid_loss', 'valid_loss_std']
    """

    table: "DataFrame"
    scores: "DataFrame"
    best: dict[str, float | None]
    trainer: Trainer
    ensemble: Ensemble

    @property
    def model(self) -> nn.Module:
        """The best model."""
        return self.trainer.model

    def __repr__(self) -> str:
        return f"Sweep(best={self.best})\n{self.table.to_string(index=False)}"


def cross_validate(
    model: Maker,
    loss: LossFunction | None,
    data: Any,
    *,
    cv: Any = 5,
    groups: Any = None,
    holdout: float | None = None,
    seed: int = 0,
    **arguments: Any,
) -> CrossValidation:
    """Train a member on each fold's training rows, and score it on the rows that it never saw.

    Args:
        model: A module, which is copied, or a function that makes one.
        loss: As for a `Trainer`; `None` with a `task`.
        data: Arrays, DataFrames or a map-style Dataset.
        cv: A number of shuffled folds, a scikit-learn splitter, or pairs of row numbers.
        groups: For a splitter that takes them.
        holdout: The fraction of each fold's training rows to validate on, as early stopping needs.
        seed: Drives the folds, the initial weights and the training.
        **arguments: Those of `Ensemble` and of `fit`. A `td.Standardize` among the callbacks is
            fitted inside each fold.

    Returns:
        The scores of each fold, the out-of-fold predictions and the trained members.

    `holdout` takes random rows, whole groups if there are `groups`, and of `td.Windows` the latest,
    after a gap. A fold whose training windows hold its held-out targets is refused: use
    `TimeSeriesSplit` with a `gap`. `td.Standardize` is refitted even if it was fitted before, so
    with `target=True` the loss is in each fold's own scaled units.

    >>> import torch
    >>> x = torch.linspace(-1, 1, 60)[:, None]
    >>> found = cross_validate(
    ...     lambda: nn.Linear(1, 1), nn.MSELoss(), (x, 3 * x), cv=3, metrics=["r2"],
    ...     optimizer="sgd", lr=0.3, epochs=20, batch_size=10, progress=False,
    ... )
    >>> found.scores["r2"].round(3).tolist(), found.predictions.shape
    ([1.0, 1.0, 1.0], (60, 1))
    """
    import pandas as pd

    folds = make_folds(data, cv, groups, seed)
    seeds = [derive_seed(seed, "fold", at) % 2**31 for at in range(len(folds))]
    rows = [train for train, _ in folds]
    ensemble = _trained(model, loss, data, None, rows, holdout, groups, seeds, arguments)
    tests = [select(data, test) for _, test in folds]
    scores = pd.DataFrame(_scores(ensemble, tests, arguments)).rename_axis("fold")
    options = _scoring_options(data, arguments)
    results = [_predict(ensemble.trainers[at], tests[at], options) for at in ensemble.healthy]
    held, total = np.concatenate([folds[at][1] for at in ensemble.healthy]), row_count(data)

    def by_row(arrays: Sequence[Any]) -> Any:
        values = np.concatenate(arrays)
        sums = np.zeros((total, *values.shape[1:]), np.result_type(values, np.float32))
        np.add.at(sums, held, values)
        counts = np.bincount(held, minlength=total).astype(sums.dtype)
        return (sums.T / np.where(counts, counts, np.nan)).T

    return CrossValidation(scores, join_arrays(results, by_row), folds, ensemble)


def sweep(
    model: Maker,
    loss: LossFunction | None,
    train: Any,
    valid: Any = None,
    *,
    lr: float | Iterable[float] | None = None,
    weight_decay: float | Iterable[float] | None = None,
    seed: int | Iterable[int] = 0,
    cv: Any = None,
    groups: Any = None,
    holdout: float | None = None,
    monitor: str = "valid_loss",
    mode: Direction | None = None,
    **arguments: Any,
) -> Sweep:
    """Train every combination of learning rate, weight decay and seed, and rank the settings.

    With `valid`, the best model is the best seed's at the best setting. With `cv`, each
    combination is trained on every fold, and the best setting then once more on all of `train`.

    Args:
        model: A module, which is copied, or a function that makes one for each seed.
        loss: As for a `Trainer`; `None` with a `task`.
        train: The training data.
        valid: The data that members are compared on, unless there is `cv`.
        lr: The learning rates to try.
        weight_decay: The weight decays to try.
        seed: The seeds to average over.
        cv: As in `cross_validate`, and so are `groups` and `holdout`.
        monitor: `"valid_loss"` or `"valid_<metric>"`.
        mode: `"min"` or `"max"`. By default the metric's own direction.
        **arguments: Those of `Ensemble` and of `fit`.

    Returns:
        The ranked table of settings, the best of them, and its trained model.

    >>> import torch
    >>> x = torch.linspace(-1, 1, 60)[:, None]
    >>> sweep(
    ...     lambda: nn.Linear(1, 1), nn.MSELoss(), (x, 3 * x), cv=3, lr=[1e-4, 0.1],
    ...     epochs=10, batch_size=10, progress=False,
    ... ).best
    {'lr': 0.1, 'weight_decay': None}
    """
    import pandas as pd

    if (valid is None) == (cv is None):
        raise SettingError("sweep compares members on `valid`, or on the folds of `cv`. Pass one.")
    if cv is None and (groups is not None or holdout is not None):
        raise SettingError("groups and holdout go with cv. With `valid`, leave them out.")
    sets = validation_sets(valid, train)
    monitor, direction = _monitored(monitor, mode, sets, arguments)
    seeds = _axis("seed", seed)
    settings = list(itertools.product(_axis("lr", lr), _axis("weight_decay", weight_decay)))
    folds = [] if cv is None else make_folds(train, cv, groups, seeds[0])
    grid = [
        {"lr": rate, "weight_decay": decay, "seed": own} | ({"fold": fold} if folds else {})
        for (rate, decay), own, fold in itertools.product(settings, seeds, range(len(folds) or 1))
    ]
    varied = {name: [member[name] for member in grid] for name in ("lr", "weight_decay")}
    rows = [folds[member["fold"]][0] for member in grid] if folds else None
    own_seeds = [member["seed"] for member in grid]
    ensemble = _trained(
        model, loss, train, valid, rows, holdout, groups, own_seeds, arguments | varied
    )

    tables = []
    for name, each in (sets or {"": ValidationSet(None)}).items():
        tests = [select(train, test) for _, test in folds] or [each.data]
        own = arguments | ({} if each.batch_size == "auto" else {"batch_size": each.batch_size})
        scored = _scores(ensemble, tests * (len(grid) // len(tests)), own, each.metrics)
        tables.append(pd.DataFrame(scored).add_prefix(column_prefix("valid", name)))
    found = pd.concat(tables, axis=1)
    if monitor not in found and len(found.columns):
        raise SettingError(f"monitor={monitor!r} was not reported. Choose from {list(found)}.")
    by_setting: Any = found.groupby(np.arange(len(grid)) // (len(grid) // len(settings)))
    table = pd.DataFrame(settings, columns=list(varied)).dropna(axis=1, how="all")
    table = table.join(by_setting.agg(lambda column: column.mean(skipna=False)))
    table[f"{monitor}_std"] = by_setting[monitor].agg(lambda column: column.std(skipna=False))
    table = table.sort_values(monitor, ascending=direction == "min", kind="stable")
    if np.isnan(table[monitor].iloc[0]):
        raise NonFiniteError(f"{monitor} is NaN at every setting. Try lower learning rates.")
    best = dict(zip(varied, settings[table.index[0]], strict=True))

    if folds:
        again = arguments | best | {"run": member_run(arguments.get("run"), "best")}
        everything = None if holdout is None else [np.arange(row_count(train))]
        refitted = _trained(model, loss, train, None, everything, holdout, groups, seeds[:1], again)
        trainer = refitted.trainers[0]
    else:
        rivals = by_setting.get_group(table.index[0])[monitor]
        trainer = ensemble.trainers[int(rivals.idxmin() if direction == "min" else rivals.idxmax())]
    scores = pd.DataFrame(grid).dropna(axis=1, how="all").join(found).rename_axis("member")
    return Sweep(table.reset_index(drop=True), scores, best, trainer, ensemble)


def _axis(name: str, value: Any) -> list[Any]:
    values = listed(value)
    if values == []:
        raise SettingError(f"{name} is empty. Give at least one value, or leave it out.")
    return values or [value]


def _monitored(
    monitor: str, mode: Direction | None, sets: dict[str, ValidationSet], arguments: dict[str, Any]
) -> tuple[str, Any]:
    """Return the monitor's full name and its direction, before anything is trained."""
    known = Monitors()
    for name, each in (sets or {"": ValidationSet(None)}).items():
        metrics = MetricSet(arguments.get("metrics") if each.metrics is None else each.metrics)
        known.add_stage(column_prefix("valid", name), metrics.directions, arguments.get("task"))
    improvement = Improvement(monitor, mode)
    improvement.check(known)
    return improvement.name, improvement.direction


def _trained(
    model: Maker,
    loss: LossFunction | None,
    train: Any,
    valid: Any,
    rows: list[Rows] | None,
    holdout: float | None,
    groups: Any,
    seeds: list[Any],
    arguments: dict[str, Any],
) -> Ensemble:
    if not callable(model):
        raise SettingError(f"model={model!r:.60} must be a module, or a function that makes one.")
    models = []
    for seed in seeds:
        with seeded(derive_seed(seed, "weights")):
            models.append(_copied(model) if isinstance(model, nn.Module) else model())
    fitting = {name: value for name, value in arguments.items() if name in _FOR_FIT}
    others = {name: value for name, value in arguments.items() if name not in _FOR_FIT}
    ensemble = Ensemble(models, loss, seed=seeds, **others)
    scalings = [c for t in ensemble.trainers for c in t.callbacks if isinstance(c, Standardize)]
    for scaling in scalings if valid is None else ():
        scaling.forget()  # An earlier fit's statistics may come from held-out rows.
    valid_rows = None
    if rows is not None and holdout is not None:
        pairs = zip(rows, seeds, strict=True)
        parts = [holdout_split(train, own, holdout, groups, seed) for own, seed in pairs]
        rows, valid_rows = [first for first, _ in parts], [second for _, second in parts]
    ensemble.fit(train, valid, rows=rows, valid_rows=valid_rows, **fitting)
    return ensemble


def _copied(model: nn.Module) -> nn.Module:
    twin = deep_copy(model)
    note_loaded(twin, loaded_keys(model))
    return twin


def _scoring_options(data: Any, arguments: dict[str, Any]) -> dict[str, Any]:
    names = ["model_kwargs"] if is_batched(data) else ["model_kwargs", "batch_size"]
    return {name: arguments[name] for name in names if name in arguments}


def _scores(
    ensemble: Ensemble, tests: list[Any], arguments: dict[str, Any], metrics: Any = None
) -> list[Any]:
    options = _scoring_options(tests[0], arguments) | {"metrics": metrics}
    return [
        {} if at in ensemble.failures else scalars(trainer.evaluate(test, **options))
        for at, (trainer, test) in enumerate(zip(ensemble.trainers, tests, strict=True))
    ]


def _predict(trainer: Trainer, data: Any, options: dict[str, Any]) -> Any:
    if isinstance(data, tuple) and len(data) > 1:  # Otherwise its target would be an input.
        return trainer.predict(data, with_targets=True, **options)[0]
    return trainer.predict(data, **options)
