"""Reject ids and timestamps that a cast to float32 would corrupt."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from treadle.data.arrays import from_numpy, pandas_types, table_types
from treadle.data.columns import column_names
from treadle.data.source import Settings
from treadle.errors import DataError

# Above this, float32 cannot represent every integer.
LARGEST_EXACT = 2**24
# The largest rounding error allowed, as a fraction of the column's range.
MAX_RELATIVE_ERROR = 1e-3


def _rounds(settings: Settings) -> bool:
    return not settings.keep_float64 and settings.dtype != torch.float64


def check_integers(table: Any, name: str, settings: Settings) -> None:
    """Raise if casting a table to float32 would change one of its integers, which may be ids."""
    if not (_rounds(settings) and isinstance(table, table_types()) and len(table.shape) == 2):
        return
    pandas = isinstance(table, pandas_types())
    kinds = table.dtypes if hasattr(type(table), "dtypes") else table.schema.types
    for at, (title, kind) in enumerate(zip(column_names(table), kinds, strict=True)):
        if str(kind).lower().startswith(("float", "double")):
            continue
        values = np.asarray(table.iloc[:, at] if pandas else table[title])
        large = values[np.abs(values) > LARGEST_EXACT] if values.dtype.kind in "iu" else values[:0]
        if len(changed := large[large.astype(np.float32).astype(large.dtype) != large]):
            raise DataError(
                f"Column {title!r} of `{name}` holds the integer {changed[0]}, which would be "
                "rounded, as the table becomes one float32 tensor. If it holds ids, pass it as an "
                "input of its own. If it holds amounts, use td.Standardize or .astype(float)."
            )


def check_floats(array: Any, settings: Settings) -> None:
    """Apply `check_float32_cast` to an array that will be cast but may not be a model input."""
    if _rounds(settings):
        remedy = "set takes_float64 = True on your task or transform to get them as they are"
        check_float32_cast(array, f"`{settings.name}`", remedy)


def check_float32_cast(array: Any, name: str, remedy: str) -> None:
    """Raise if float32 would lose the differences between large float64 values."""
    if array.dtype not in (torch.float64, np.float64) or not array.ndim:
        return
    values = array if isinstance(array, Tensor) else from_numpy(array)
    if values.layout != torch.strided or not (large := values.abs() > LARGEST_EXACT).any():
        return
    spread = values.amax(0) - values.amin(0)
    ruined = large & (spread > 0) & ((values.float() - values).abs() > MAX_RELATIVE_ERROR * spread)
    if ruined.any():
        raise DataError(
            f"{name} holds float64 values near {values[ruined][0]:.3g}, whose differences would "
            f"be lost in float32. Subtract their offset, or {remedy}."
        )
