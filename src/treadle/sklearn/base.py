"""What the classifier and the regressor share: validate, split and scale data, then train."""

import math
from abc import ABC, abstractmethod
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted
from torch import nn

from treadle.copies import Detaching, deep_copy
from treadle.errors import DataError, SettingError
from treadle.history import History
from treadle.randomness import derive_seed, seeded
from treadle.sklearn.inputs import checked_features, checked_weights
from treadle.sklearn.members import Members
from treadle.sklearn.modules import MLP, build_module, takes_indices
from treadle.sklearn.objective import Objective
from treadle.sklearn.parameters import LARGEST_BATCH, PREFIX, Parameters
from treadle.sklearn.scaling import FeatureScale

Array = NDArray[Any]
# With fewer validation rows than this, early_stopping="auto" trains on all the rows.
MIN_VALIDATION_ROWS = 20


class Estimator(Parameters, ABC):
    """Builds, trains and runs the modules. A subclass encodes the targets and picks the loss."""

    _members: Members | None = None
    _built_from: dict[str, Any] | None = None

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Train new modules, or with `warm_start` continue training the current ones.

        Args:
            X: An array, a DataFrame or a sparse matrix, with a row for each sample.
            y: The target of each row, in one column or several.
            sample_weight: A weight for each row. Rows of weight 0 are left out.

        Returns:
            The estimator.
        """
        if not self.warm_start:
            self._members = None
        return self._fit(X, y, sample_weight, partial=False)

    @property
    def members_(self) -> list[nn.Module]:
        """The trained modules. They take scaled features, and return scaled targets."""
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

    def _fit(self, X: Any, y: Any, sample_weight: Any, partial: bool, classes: Any = None) -> Self:
        self._check_choices()
        members = self._members
        design = {"module": self.module, "n_members": self.n_members} | self._module_options
        if members is None:
            self._built_from = design
            self._seed = int(check_random_state(self.random_state).randint(2**31 - 1))
        _check_unchanged(self._built_from or design, design)
        features = self._read_features(X, fresh=members is None)
        target = self._read_target(y, features.shape[0], members is None, classes)
        weights = self._row_weights(target, checked_weights(sample_weight, len(target)))
        task = self._objective(target)
        train, valid = self._split(weights, target if task.exclusive else None, partial)

        if members is None:
            self.n_outputs_ = task.outputs
            members = self._build()
            self._fit_feature_scale(features[train], weights[train], members.modules[0])
            self._fit_target_scale(target[train], weights[train], members.modules[0])
            self._sanity_check(members, task, self._scaled_features(features[train[:2]]))
        data = self._scaled_features(features), self._scaled_target(target)
        members.fit(
            task,
            self._trainer_arguments(),
            train=_rows_of(data, weights, train),
            valid=_rows_of(data, weights, valid) if len(valid) else None,
            **self._fit_arguments(len(train), partial, validates=len(valid) > 0),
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
        features = checked_features(self, X, reset=fresh)
        if fresh:
            self._shape = features.shape[1:]
        elif features.shape[1:] != self._shape:
            raise DataError(
                f"A row of X has shape {features.shape[1:]}, but had {self._shape} in the first "
                "fit. Pass rows of that shape."
            )
        return features

    def _split(self, weights: Array, labels: Array | None, partial: bool) -> tuple[Array, Array]:
        """Return the training and the validation rows, stratified by `labels`."""
        rows = np.flatnonzero(weights)
        if not len(rows):
            raise DataError("Every row has a weight of zero. Give some a positive weight.")
        few = (
            self.early_stopping == "auto"
            and len(rows) * self.validation_fraction < MIN_VALIDATION_ROWS
        )
        if partial or few or not self.early_stopping:
            return rows, rows[:0]
        mixed = np.random.default_rng(derive_seed(self._seed, "split")).permutation(rows)
        groups = [mixed] if labels is None else [mixed[labels[mixed] == c] for c in set(labels)]
        # Each class keeps a row to train on.
        sizes = [min(round(len(g) * self.validation_fraction), len(g) - 1) for g in groups]
        valid = np.sort(np.concatenate([g[:size] for g, size in zip(groups, sizes, strict=True)]))
        if not len(valid) and self.early_stopping != "auto":
            raise DataError(
                f"validation_fraction={self.validation_fraction} of {len(rows)} sample(s) leaves "
                "none to validate on. Raise it, or set early_stopping=False."
            )
        return np.setdiff1d(rows, valid, assume_unique=True), valid

    def _build(self) -> Members:
        options = {name.removeprefix(PREFIX): value for name, value in self._module_options.items()}
        sizes = {"n_features": math.prod(self._shape), "n_outputs": self.n_outputs_}
        seeds = [derive_seed(self._seed, "member", number) for number in range(self.n_members)]
        modules = []
        for seed in seeds:
            with seeded(seed):
                modules.append(build_module(self.module, options, sizes))
        return Members(modules, seeds)

    def _sanity_check(self, members: Members, task: Objective, features: Any) -> None:
        """Run a copy of a module on a few rows, so that errors come before any training."""
        module = members.modules[0]
        if type(module) is not MLP:
            trial = Members([deep_copy(module)], members.seeds[:1])
            self._check_module(module, trial.predict(features, task, self.device, None)[0])

    def _fit_feature_scale(self, features: Any, weights: Array, module: nn.Module) -> None:
        self._keeps_integers = takes_indices(module) and features.dtype.kind != "f"
        self._feature_scale: FeatureScale | None = None
        if self._scales("features", auto=not takes_indices(module)):
            # As td.Standardize does: by the last axis, but for images by channel.
            axis = 1 if features.ndim > 3 else features.ndim - 1
            flat = features.ndim == 2 or type(module) is MLP
            self._feature_scale = FeatureScale(features, weights, None if flat else axis)

    def _scaled_features(self, features: Any) -> Any:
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


def _rows_of(data: tuple[Any, Array], weights: Array, rows: Array) -> tuple[Any, ...]:
    """Return some rows as the Trainer takes them, with weights of mean 1 unless all are equal."""
    chosen = data if len(rows) == len(weights) else tuple(part[rows] for part in data)
    weights = weights[rows]
    return chosen if weights.min() == weights.max() else (*chosen, weights / weights.mean())
