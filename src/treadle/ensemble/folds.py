"""Split the rows of a dataset into cross-validation folds that do not leak into each other."""

from collections.abc import Iterable, Mapping
from numbers import Integral
from typing import Any

import numpy as np

from treadle.data.arrays import tensors_of
from treadle.data.splitting import split
from treadle.data.windows import Windows
from treadle.ensemble.arguments import Rows, checked_rows, row_count
from treadle.errors import DataError, SettingError
from treadle.randomness import derive_seed
from treadle.tasks.supervised import TARGET_KEYS

Fold = tuple[Rows, Rows]


def make_folds(data: Any, cv: Any, groups: Any, seed: int) -> list[Fold]:
    """Return each fold's training rows and held-out rows."""
    total = row_count(data)
    if groups is not None and not hasattr(cv, "split"):
        raise SettingError("groups needs a splitter that takes them: cv=GroupKFold(5).")
    if isinstance(cv, Integral) and 2 <= int(cv) <= total:
        order = np.random.default_rng(derive_seed(seed, "folds")).permutation(total)
        tests = np.array_split(order, int(cv))
        cv = [(np.setdiff1d(order, test), np.sort(test)) for test in tests]
    if isinstance(cv, str) or not (hasattr(cv, "split") or isinstance(cv, Iterable)):
        raise SettingError(
            f"cv={cv!r} must be a number of folds from 2 to {total}, a scikit-learn splitter, or "
            "pairs of training rows and held-out rows."
        )
    pairs = cv.split(np.zeros((total, 1)), _target(data), groups) if hasattr(cv, "split") else cv
    folds = []
    for at, (train, test) in enumerate(pairs):
        fold = checked_rows(train, f"Fold {at}", total), checked_rows(test, f"Fold {at}", total)
        if len(both := np.intersect1d(*fold)):
            raise DataError(
                f"Fold {at} both trains on row {both[0]} and holds it out. Make them disjoint."
            )
        if isinstance(data, Windows):
            _check_windows(data, at, *fold)
        folds.append(fold)
    if not folds:
        raise SettingError("cv gave no folds. If it is a generator, it has been used up.")
    return folds


def _check_windows(data: Windows, at: int, train: Rows, test: Rows) -> None:
    """Refuse a fold in which a training window holds a row that a held-out one is scored on."""
    behind, ahead = _reach(data)
    ordered = np.sort(train)
    if (ordered.searchsorted(test - behind) < ordered.searchsorted(test + ahead, "right")).any():
        raise DataError(
            f"Windows overlap, so fold {at} would train on its held-out targets. Split them by "
            f"time, with a gap: cv=TimeSeriesSplit(5, gap={behind})."
        )


def _reach(data: Windows) -> tuple[int, int]:
    """Count the windows, before and after one, that hold a row which it is scored on."""
    spans = data.horizon or data.length, data.length + data.horizon
    return (spans[0] - 1) // data.stride, (spans[1] - 1) // data.stride


def _target(data: Any) -> Any:
    """Return the labels that a stratifying splitter needs, where they are at hand."""
    items = tensors_of(data) or data
    if isinstance(items, Mapping):
        items = None, *(items[key] for key in TARGET_KEYS if key in items)
    if not isinstance(items, tuple) or len(items) < 2 or isinstance(items[-1], tuple | Mapping):
        return None
    labels = items[-1][:]
    return np.asarray(labels.detach().cpu() if hasattr(labels, "detach") else labels)


def holdout_split(data: Any, rows: Rows, share: float, groups: Any, seed: int) -> Fold:
    """Split rows into training and validation rows, without a leak from one into the other."""
    kept, aside = split(rows, share, seed=seed)
    if groups is not None:
        names, own = np.unique(np.asarray(groups)[rows], return_inverse=True)
        if len(names) < 2:
            raise DataError("holdout sets whole groups aside, but a fold trains on only one.")
        count = min(max(round(len(names) * len(aside) / len(rows)), 1), len(names) - 1)
        held = np.isin(own, split(np.arange(len(names)), count, seed=seed)[1])
        return rows[~held], rows[held]
    if not isinstance(data, Windows):
        return kept, aside
    earlier, latest = np.split(np.sort(rows), [len(kept)])
    return earlier[earlier < latest[0] - _reach(data)[0]], latest
