"""What the classifier and the regressor share: validate, split and scale data, then train."""

import functools
import math
from abc import ABC, abstractmethod
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy import sparse
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted
from torch import Tensor, nn

from treadle.copies import Detaching, deep_copy
from treadle.errors import DataError, SettingError
from treadle.history import History
from treadle.randomness import derive_seed, seeded
from treadle.sklearn.columns import Columns, as_frame
from treadle.sklearn.encoding import Encoding
from treadle.sklearn.inputs import as_table, checked_features, checked_weights, not_finite, refuse
from treadle.sklearn.members import Members
from treadle.sklearn.modules import MLP, build_module, takes_indices
from treadle.sklearn.objective import Objective
from treadle.sklearn.parameters import LARGEST_BATCH, PREFIX, Parameters
from treadle.sklearn.scaling import FeatureScale, RankScale
from treadle.sklearn.table_network import TableNetwork

Array = NDArray[Any]
# With fewer validation rows than this, early_stopping="auto" trains on all the rows.
MIN_VALIDATION_ROWS = 20


class Estimator(Parameters, ABC):
    """Builds, trains and runs the modules. A subclass encodes the targets and picks the loss."""

    _members: Members | None = None
    _built_from: dict[str, Any] | None = None
    # An older pickle lacks these.
    _columns: Columns | None = None
    _encoding: Encoding | None = None
    _target_names: list[Any] | None = None

    def fit(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        *,
        X_val: Any = None,
        y_val: Any = None,
        sample_weight_val: Any = None,
    ) -> Self:
        """Train new modules, or with `warm_start` continue training the current ones.

        Args:
            X: A pandas or polars DataFrame, an array or a sparse matrix, with a row for each
                sample. A table may hold text, categories, booleans, dates and missing values.
            y: The target of each row, in one column or several.
            sample_weight: A weight for each row, in the loss, the scaling and the medians that
                fill gaps. Rows of weight 0 are left out.
            X_val, y_val, sample_weight_val: A validation set, in place of a random part of `X`.
                With `early_stopping=False` it is only scored, in `history_`.

        Returns:
            The estimator.
        """
        if not self.warm_start:
            self._members = None
        given = X_val, y_val, sample_weight_val
        validation = given if any(part is not None for part in given) else None
        return self._fit(X, y, sample_weight, partial=False, validation=validation)

    def explain(self) -> str:
        """Return how the latest fit ran, compiled or eager and why, and how it read each column."""
        lines = [self._fitted().explanation]
        if self._columns is not None and self._encoding is not None:
            names: dict[str, list[Any]] = {}
            for place, kind in enumerate(self._columns.kinds):
                unused = kind == "category" and place not in self._encoding.categories
                name = self._columns.names[place]
                names.setdefault("ignored" if unused else kind, []).append(name)
            lines += [f"{kind}: {', '.join(map(str, each))}" for kind, each in names.items()]
        return "\n".join(lines)

    @property
    def members_(self) -> list[nn.Module]:
        """The trained modules. They take encoded, scaled features, and return scaled targets."""
        return self._fitted().modules

    @property
    def module_(self) -> nn.Module:
        """The trained module, or the first of several."""
        return self.members_[0]

    @property
    def histories_(self) -> list[History]:
        """The `td.History` of each member."""
        return self._fitted().histories

    @property
    def history_(self) -> History:
        """The `td.History` of `module_`."""
        return self.histories_[0]

    def _fitted(self) -> Members:
        check_is_fitted(self)
        assert self._members is not None
        return self._members

    def _fit(
        self,
        X: Any,
        y: Any,
        sample_weight: Any,
        partial: bool,
        classes: Any = None,
        validation: tuple[Any, Any, Any] | None = None,
    ) -> Self:
        self._check_choices()
        members = self._members
        design = {"module": self.module, "n_members": self.n_members} | self._module_options
        if members is None:
            self._built_from = design
            self._seed = int(check_random_state(self.random_state).randint(2**31 - 1))
        _check_unchanged(self._built_from or design, design)
        features = self._read_features(X, fresh=members is None)
        y = self._ordered_target(y, fresh=members is None)
        target = self._read_target(y, features.shape[0], members is None, classes)
        weights = self._row_weights(target, checked_weights(sample_weight, len(target)))
        if members is None and self._columns is not None and not weights.all():
            kept = _weighted(weights)  # The others have no say in what a column holds.
            features = self._read_features(_take(as_table(X, None), kept), fresh=True)
            target, weights = target[kept], weights[kept]
        task = self._objective(target)
        holds_out = not partial and validation is None
        train, valid = self._split(weights, target if task.exclusive else None, holds_out)

        if members is None:
            self.n_outputs_ = task.outputs
            members = self._build(_take(features, train), weights[train])
            self._fit_target_scale(target[train], weights[train], members.modules[0])
            self._sanity_check(members, task, self._scaled_features(_take(features, train[:2])))
        task.units = None if self.monitor == "loss" else self._target_units()
        data = self._scaled_features(features), self._scaled_target(target)
        held = _rows_of(data, weights, valid) if len(valid) else None
        if validation is not None:
            held = self._read_validation(*validation)
        stops = held is not None and bool(self.early_stopping)
        table_network = type(members.modules[0]) is TableNetwork
        members.fit(
            task,
            self._trainer_arguments(table_network),
            train=_rows_of(data, weights, train),
            valid=held,
            **self._fit_arguments(len(train), partial, stops, table_network),
        )
        self._members, self._task = members, task
        return self

    def _outputs(self, X: Any) -> Array:
        """Return the modules' outputs, of shape `(members, rows, outputs)`."""
        members = self._fitted()
        features = self._scaled_features(self._read_features(X, fresh=False))
        size = LARGEST_BATCH if self.batch_size == "auto" else self.batch_size
        return members.predict(features, self._task, self.device, size)

    def _read_features(self, X: Any, fresh: bool) -> Any:
        if fresh:
            table = as_table(X, None)
            is_frame = isinstance(table, pd.DataFrame)
            self._columns = Columns(table, self.module is not None) if is_frame else None
        else:
            names = getattr(self._columns, "names", getattr(self, "feature_names_in_", None))
            table = as_table(X, None if names is None else list(names))
        features = checked_features(self, table, self._columns, reset=fresh)
        if fresh:
            self._shape = features.shape[1:]
        elif features.shape[1:] != self._shape:
            raise DataError(
                f"A row of X has shape {features.shape[1:]}, but had {self._shape} in the first "
                "fit. Pass rows of that shape."
            )
        return features

    def _ordered_target(self, y: Any, fresh: bool) -> Any:
        """Return `y` with its columns in the first fit's order, if they have the same names."""
        frame = as_frame(y)
        names = None if frame is None else list(frame.columns)
        if fresh:
            self._target_names = names
        first = self._target_names
        return as_table(y, first) if names and first and set(names) == set(first) else y

    def _read_validation(self, X: Any, y: Any, sample_weight: Any) -> tuple[Any, ...]:
        if X is None or y is None:
            raise DataError("A validation set needs both X_val and y_val. Pass both, or neither.")
        try:
            features = self._scaled_features(self._read_features(X, fresh=False))
            target = self._read_target(self._ordered_target(y, False), features.shape[0], False)
            weights = self._row_weights(target, checked_weights(sample_weight, len(target)))
            return _rows_of((features, self._scaled_target(target)), weights, _weighted(weights))
        except DataError as error:
            raise DataError(f"In X_val and y_val: {error}") from error

    def _split(self, weights: Array, labels: Array | None, holds_out: bool) -> tuple[Array, Array]:
        """Return the training and the validation rows, stratified by `labels`."""
        rows = _weighted(weights)
        optional = self.early_stopping == "auto" and self.monitor == "loss"
        few = optional and len(rows) * self.validation_fraction < MIN_VALIDATION_ROWS
        if not holds_out or few or not self.early_stopping:
            return rows, rows[:0]
        mixed = np.random.default_rng(derive_seed(self._seed, "split")).permutation(rows)
        groups = [mixed] if labels is None else [mixed[labels[mixed] == c] for c in set(labels)]
        # Each class keeps a row to train on. A metric such as AUROC needs one to score, too.
        least = 0 if self.monitor == "loss" else 1
        wanted = [max(round(len(g) * self.validation_fraction), least) for g in groups]
        sizes = [min(size, len(g) - 1) for g, size in zip(groups, wanted, strict=True)]
        valid = np.sort(np.concatenate([g[:size] for g, size in zip(groups, sizes, strict=True)]))
        if not len(valid) and not optional:
            raise DataError(
                f"validation_fraction={self.validation_fraction} of {len(rows)} sample(s) leaves "
                "none to validate on. Raise it, or set early_stopping=False."
            )
        return np.setdiff1d(rows, valid, assume_unique=True), valid

    def _build(self, table: Any, weights: Array) -> Members:
        """Fit the encoding and the scale to the training rows, and build modules for them."""
        is_table = table.ndim == 2 and not sparse.issparse(table)
        uneven = None if weights.min() == weights.max() else weights
        self._encoding = Encoding(table, self.module is not None, uneven) if is_table else None
        features = table if self._encoding is None else self._encoding(table)
        make: Any = MLP if self.module is None else self.module
        self._feature_scale: FeatureScale | RankScale | None = None
        if self._encoding is not None and self.module is None:
            counts = [len(each) for each in self._encoding.categories.values()]
            if self._scales("features", auto=True):
                self._feature_scale = RankScale(features, features.shape[1] - len(counts), uneven)
                features = self._feature_scale(features)
            defaults: Any = {"dropout": self._table.dropout, "detail": self._table.detail}
            make = functools.partial(TableNetwork, features, counts, row_weights=uneven, **defaults)

        options = {name.removeprefix(PREFIX): value for name, value in self._module_options.items()}
        sizes = {"n_features": math.prod(features.shape[1:]), "n_outputs": self.n_outputs_}
        seeds = [derive_seed(self._seed, "member", number) for number in range(self.n_members)]
        modules = []
        for seed in seeds:
            with seeded(seed):
                modules.append(build_module(make, options, sizes))

        indexed = takes_indices(modules[0])
        if indexed:  # A median or a one-hot column would pass for an index.
            self._encoding, features = None, self._encoded(table, None)
        self._keeps_integers = indexed and features.dtype.kind != "f"
        if type(modules[0]) is not TableNetwork and self._scales("features", auto=not indexed):
            # As td.Standardize does: by the last axis, but for images by channel.
            axis = 1 if features.ndim > 3 else features.ndim - 1
            flat = features.ndim == 2 or type(modules[0]) is MLP
            self._feature_scale = FeatureScale(features, weights, None if flat else axis)
        return Members(modules, seeds)

    def _sanity_check(self, members: Members, task: Objective, features: Any) -> None:
        """Run a copy of a module on a few rows, so that errors come before any training."""
        module = members.modules[0]
        if type(module) not in (MLP, TableNetwork):
            trial = Members([deep_copy(module)], members.seeds[:1])
            self._check_module(module, trial.predict(features, task, self.device, None)[0])

    def _encoded(self, table: Any, encoding: Encoding | None) -> Any:
        if encoding is not None:
            return encoding(table.toarray() if sparse.issparse(table) else table)
        if isinstance(table, pd.DataFrame):
            raise DataError(
                "X has categories, and the module has an nn.Embedding. Encode them as the indices "
                "that it expects, with scikit-learn's OrdinalEncoder in a Pipeline."
            )
        refuse(not_finite, table, getattr(self, "feature_names_in_", None))
        return table

    def _scaled_features(self, table: Any) -> Any:
        features = self._encoded(table, self._encoding)
        if self._feature_scale is not None:
            return self._feature_scale(features)
        if self._keeps_integers:
            if (features != features.astype(np.int64)).sum():
                raise DataError("X holds fractions, but held indices in the first fit. Pass those.")
            return features.astype(np.int64)
        return features if features.dtype.kind == "f" else features.astype(np.float64)

    @abstractmethod
    def _read_target(self, y: Any, rows: int, fresh: bool, classes: Any = None) -> Array:
        """Validate `y`, and return it as the loss takes it, but unscaled."""

    @abstractmethod
    def _objective(self, target: Array) -> Objective:
        """Return the task for this target."""

    def _row_weights(self, target: Array, weights: Array) -> Array:
        return weights

    def _fit_target_scale(self, target: Array, weights: Array, module: nn.Module) -> None:
        """Learn the scale of the target from the training rows."""

    def _scaled_target(self, target: Array) -> Array:
        return target

    def _target_units(self) -> Tensor | None:
        """Return the scale and the mean that undo `_scaled_target`."""

    def _check_module(self, module: nn.Module, scores: Array) -> None:
        """Raise if the module's `scores` on a few rows are of the wrong kind."""

    def __sklearn_clone__(self) -> Any:
        with Detaching():
            return super().__sklearn_clone__()

    def __sklearn_is_fitted__(self) -> bool:
        return self._members is not None

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = tags.input_tags.three_d_array = True
        tags.input_tags.allow_nan = True
        return tags


def _check_unchanged(old: dict[str, Any], new: dict[str, Any]) -> None:
    """Raise if a continued fit would have to ignore new settings for its modules."""
    for name in old | new:
        was, now = old.get(name), new.get(name)
        # Two modules that print alike may hold other weights.
        same = was is now or (not isinstance(was, nn.Module) and str(was) == str(now))
        if not same or name not in old:
            before = f"{was!r:.80}" if name in old else "not set"
            raise SettingError(
                f"{name} was {before} when the modules were built, and warm_start and partial_fit "
                "continue with those. To change it, fit a clone."
            )


def _take(features: Any, rows: Array) -> Any:
    return features.iloc[rows] if isinstance(features, pd.DataFrame) else features[rows]


def _weighted(weights: Array) -> Array:
    """Return the rows whose weight is not zero."""
    if not weights.any():
        raise DataError("Every row has a weight of zero. Give some a positive weight.")
    return np.flatnonzero(weights)


def _rows_of(data: tuple[Any, Array], weights: Array, rows: Array) -> tuple[Any, ...]:
    """Return some rows as the Trainer takes them, with weights of mean 1 unless all are equal."""
    chosen = data if len(rows) == len(weights) else tuple(part[rows] for part in data)
    weights = weights[rows]
    return chosen if weights.min() == weights.max() else (*chosen, weights / weights.mean())
