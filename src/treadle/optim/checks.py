"""Validate numeric arguments and names, raising `SettingError`."""

import difflib
import math
import numbers
from collections.abc import Iterable

from torch import Tensor

from treadle.errors import SettingError


def number(name: str, value: object, low: float = 0.0, high: float = math.inf) -> float:
    """Return `value` as a float, if it is a finite number from `low` to `high`."""
    if isinstance(value, Tensor) and value.numel() == 1:
        value = value.item()
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        result = float(value)
        if math.isfinite(result) and low <= result <= high:
            return result
    span = f" from {low:g} to {high:g}" if high < math.inf else f", {low:g} or more"
    raise SettingError(
        f"{name} must be a finite number{span if low > -math.inf else ''}, but it is {value!r}."
    )


def positive(name: str, value: object, high: float = math.inf) -> float:
    """Return `value` as a float, if it is a finite number above 0 and up to `high`."""
    result = number(name, value, high=high)
    if result == 0:
        raise SettingError(f"{name} must be above 0, but it is {value!r}.")
    return result


def count(name: str, value: object, low: int = 0) -> int:
    """Return `value` as an int, if it is an integer of at least `low`."""
    if isinstance(value, numbers.Integral) and not isinstance(value, bool) and int(value) >= low:
        return int(value)
    raise SettingError(f"{name} must be an int, {low} or more, but it is {value!r}.")


def choices(wrong: object, names: Iterable[str]) -> str:
    """Return the end of an error message: the closest of `names`, and all of them.

    >>> choices("adma", ["adam", "sgd"])
    "Did you mean 'adam'? Choose from: adam, sgd."
    """
    names = list(names)
    near = difflib.get_close_matches(str(wrong).lower(), names, n=1)
    return (f"Did you mean {near[0]!r}? " if near else "") + f"Choose from: {', '.join(names)}."
