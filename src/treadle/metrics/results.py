"""Flatten what a metric returns into named numbers and arrays."""

from collections.abc import Mapping
from numbers import Real
from typing import Any

import numpy as np
from torch import Tensor

from treadle.errors import SettingError
from treadle.metrics.chunks import upcast_half

# A longer vector stays an array, where a shorter one becomes a column for each entry.
MOST_COLUMNS = 100


def flatten_result(name: str, value: Any) -> dict[str, Any]:
    """Return floats under `name`, `name/key` or `name/index`, and matrices as NumPy arrays.

    >>> flatten_result("m", {"all": 1, "each": np.array([0.5, 2]), "row": np.ones((1, 2))})
    {'m/all': 1.0, 'm/each/0': 0.5, 'm/each/1': 2.0, 'm/row': array([[1., 1.]])}
    """
    if isinstance(value, Tensor):
        value = upcast_half(value).numpy(force=True)
    elif isinstance(value, list) and all(isinstance(item, Real | list) for item in value):
        value = np.array(value)
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf":
        if value.size == 1:
            return {name: float(value.item())}
        if value.ndim > 1 or value.size > MOST_COLUMNS:
            return {name: np.array(value)}
        value = tuple(value.tolist())
    if isinstance(value, Real):
        return {name: float(value)}
    if not isinstance(value, Mapping | tuple | list):
        raise SettingError(
            f"The metric {name!r} gave a {type(value).__name__}. Return a number, a tensor or "
            "array of numbers, or a dict of those."
        )
    items = value.items() if isinstance(value, Mapping) else enumerate(value)
    return {k: v for key, item in items for k, v in flatten_result(f"{name}/{key}", item).items()}
