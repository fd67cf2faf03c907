"""Split data into training and validation sets."""

import mmap
from collections.abc import Mapping
from dataclasses import replace
from numbers import Integral, Real
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import Subset

from treadle.data.arrays import RowView, imported_types, pandas_types, sparse_types, tensors_of
from treadle.data.arrow import read_column
from treadle.data.datasets import Batches, check_not_splits, is_map_style
from treadle.data.factory import is_in_memory
from treadle.data.huggingface import is_huggingface
from treadle.data.lengths import are_lengths
from treadle.data.memory import count_rows, map_arrays
from treadle.data.windows import Windows
from treadle.errors import DataError, SettingError
from treadle.randomness import RandomStream, derive_seed


def split(
    data: Any, valid: float = 0.2, *, seed: int = 0, stratify: Any = False
) -> tuple[Any, Any]:
    """Split data at random into a training set and a validation set, each in the original order.

    Args:
        data: Arrays (alone or in tuples and dicts), a map-style Dataset, or `td.Batches`.
        valid: The fraction to hold out, or a number of samples.
        seed: The random seed. The same seed makes the same split.
        stratify: Keep the class proportions in both sets. `True` takes the labels from the last
            item of the data, or from the label column of a Hugging Face dataset. Or pass the name
            of such a column, or a label for each sample.

    Returns:
        `(train, valid)`, each with the structure of `data`. A Dataset becomes two `Subset`s, a
        Hugging Face dataset two of its kind, and a memory map lazy views.

    Labels may be strings or one-hot rows. On a Dataset, `stratify=True` loads every sample once. On
    a Hugging Face dataset it takes the column `label` or `labels`, or else the only `ClassLabel`.
    Arrays and DataFrames are copied into the parts; `np.asarray` loads a memory map's view.

    >>> x, y = np.zeros((10, 3)), np.array([0, 1] * 5)
    >>> (x_train, y_train), (x_valid, y_valid) = split((x, y), stratify=True)
    >>> x_train.shape, sorted(y_valid.tolist())
    ((8, 3), [0, 1])
    """
    check_not_splits(data, "data")
    if isinstance(data, Windows):
        raise DataError(
            "Windows overlap, so a random split would train on the validation targets. Split them "
            "by time: windows.split(0.8)."
        )
    if isinstance(data, Batches):
        if data.batch_sampler is not None:
            raise DataError(
                "A batch_sampler's indices would not fit the parts. Split the Dataset first."
            )
        held = _held_out(data.dataset, valid, seed, stratify)
    else:
        held = _held_out(data, valid, seed, stratify)
    return select(data, np.flatnonzero(~held)), select(data, np.flatnonzero(held))


def _held_out(data: Any, valid: Any, seed: int, stratify: Any) -> NDArray[np.bool_]:
    """Return a mask of the validation rows."""
    if not (is_in_memory(data) or is_map_style(data)):
        raise DataError(
            f"td.split needs arrays or a map-style Dataset, but `data` is a {type(data).__name__}."
            " Split the data that it reads from."
        )
    if isinstance(data, list) and data and hasattr(data[0], "__array__") and len(data) == 2:
        raise DataError("`data` is a list of 2 bare arrays. For inputs and a target, pass (x, y).")

    rows = count_rows(data, "data") if is_in_memory(data) else len(data)
    count = _count_held_out(valid, rows)
    order = np.random.default_rng(derive_seed(seed, "split")).permutation(rows)
    held = np.zeros(rows, dtype=bool)
    if stratify is False or stratify is None:
        held[order[:count]] = True
    else:
        if (stratify is True or isinstance(stratify, str)) and is_huggingface(data):
            stratify = _label_column(data, stratify)
        elif stratify is not True and is_in_memory(data):
            count_rows({"data": data, "stratify": stratify}, "split's arguments")
        classes = _classes(_targets(data, seed) if stratify is True else stratify, rows)
        held[_stratified(order, classes, count)] = True
    return held


def _count_held_out(valid: Any, rows: int) -> int:
    if isinstance(valid, Integral) and not isinstance(valid, bool):
        count = int(valid)
    elif isinstance(valid, Real) and 0 < float(valid) < 1:
        count = max(1, round(float(valid) * rows))
    elif getattr(valid, "ndim", 0):
        raise SettingError(
            "valid is an array, not the fraction to hold out. Pass inputs and target as one tuple: "
            "td.split((x, y), 0.2)."
        )
    else:
        raise SettingError(
            f"valid={valid!r} must be a fraction between 0 and 1, or a number of samples."
        )
    if not 0 < count < rows:
        raise DataError(
            f"valid={valid!r} holds out {count} of {rows} samples. Each part needs at least one."
        )
    return count


def _targets(data: Any, seed: int) -> Any:
    if is_in_memory(data):
        return _last_item(data)
    if tensors := tensors_of(data):
        return _last_item(tensors)[:]
    with RandomStream(seed):  # Loading a sample may use the global RNGs.
        return [np.asarray(_last_item(data[row])) for row in range(len(data))]


def _label_column(data: Any, name: Any) -> Any:
    """Return a column of a Hugging Face dataset: for `True`, the one that holds the labels."""
    if type(data) is Subset:
        return np.asarray(_label_column(data.dataset, name))[list(data.indices)]
    names = [name]
    if name is True:
        kind = imported_types("datasets", "ClassLabel")
        names = [each for each in ("label", "labels") if each in data.column_names]
        names = names or [key for key, each in data.features.items() if isinstance(each, kind)]
    if len(names) != 1 or names[0] not in data.column_names:
        raise SettingError(
            f"stratify={name!r} does not single out one of the columns {data.column_names}. Pass "
            "the name of the column that holds the labels."
        )
    if (labels := read_column(data, names[0])) is not None:
        return labels
    labels = data.select_columns(names).with_format(None)[:][names[0]]
    if len({len(each) if isinstance(each, list) else None for each in labels}) > 1:
        raise DataError(
            f"The column {names[0]!r} holds lists of different lengths, not a class for each "
            "sample. Pass another column or the classes as stratify, or leave it out."
        )
    return labels


def _last_item(data: Any) -> Any:
    paired = isinstance(data, (tuple, list)) and len(data) > 1
    if paired and not isinstance(data[-1], (tuple, Mapping)):
        return data[-1]
    raise SettingError(
        "stratify=True needs data of the form (inputs, target), with one target. Pass the labels "
        "themselves: stratify=labels."
    )


def _classes(labels: Any, rows: int) -> NDArray[Any]:
    """Encode the labels as integers from 0."""
    import pandas as pd

    labels = np.asarray(labels.detach().cpu() if isinstance(labels, Tensor) else labels)
    if labels.shape[:1] != (rows,):
        raise DataError(
            f"stratify has shape {labels.shape}, but the data has {rows} samples. Pass one label "
            "for each."
        )
    # One-hot and multi-label rows are classes as a whole.
    columns = [pd.factorize(column)[0] for column in labels.reshape(rows, -1).T]
    classes = np.unique(np.stack(columns, axis=1), axis=0, return_inverse=True)[1].reshape(-1)
    if labels.dtype.kind == "f" and classes.max() >= rows // 2 and np.any(labels % 1 > 0):
        raise DataError(
            f"stratify needs classes, but found {classes.max() + 1} distinct values in {rows} "
            "samples. Bin a continuous target first: stratify=pd.qcut(y, 10, labels=False)."
        )
    return classes


def _stratified(order: NDArray[Any], classes: NDArray[Any], count: int) -> NDArray[Any]:
    """Choose `count` rows in proportion to the class sizes, by the largest remainder method."""
    sizes = np.bincount(classes)
    quotas, remainders = np.divmod(sizes * count, len(order))
    # A class's last training sample is the last to go.
    ranking = np.lexsort((-remainders, quotas + 1 == sizes))
    quotas[ranking[: count - quotas.sum()]] += 1
    by_class = order[np.argsort(classes[order], kind="stable")]
    place_in_class = np.arange(len(order)) - np.repeat(sizes.cumsum() - sizes, sizes)
    return by_class[place_in_class < np.repeat(quotas, sizes)]


def select(data: Any, rows: NDArray[Any]) -> Any:
    """Return some rows of arrays or of a map-style Dataset, with the structure of `data`."""
    if isinstance(data, Batches):
        by = data.group_by_length
        by = np.asarray(by)[rows] if are_lengths(by) else by
        return replace(data, dataset=select(data.dataset, rows), group_by_length=by)
    if type(data) in imported_types("datasets", "Dataset"):
        return data.select(rows)
    if is_in_memory(data) or isinstance(data, list):
        return map_arrays(lambda array, _: _select_rows(array, rows), data, "data")
    return Subset(data, rows.tolist())


def _select_rows(array: Any, rows: NDArray[Any]) -> Any:
    if isinstance(array, (list, range)):
        return [array[row] for row in rows]
    if isinstance(array, RowView):
        return RowView(array.array, array.rows[rows])
    if isinstance(array, Tensor):
        return array.detach()[torch.from_numpy(rows)]
    if isinstance(array, pandas_types()):
        return array.iloc[rows]
    if isinstance(array, sparse_types()):
        return array.tocsr()[rows]
    return RowView(array, rows) if _is_memory_mapped(array) else array[rows]


def _is_memory_mapped(array: Any) -> bool:
    while isinstance(array, np.ndarray):
        array = array.base
    return isinstance(array, mmap.mmap)
