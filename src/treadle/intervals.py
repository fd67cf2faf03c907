"""Intervals in steps, epochs or seconds, as users write them."""

import re
from dataclasses import dataclass
from datetime import timedelta
from numbers import Integral
from typing import Literal

from treadle.errors import SettingError

Unit = Literal["steps", "epochs", "seconds"]

UNITS: dict[str, tuple[Unit, int]] = {
    "steps?|updates?": ("steps", 1),
    "epochs?": ("epochs", 1),
    "s|secs?|seconds?": ("seconds", 1),
    "m|mins?|minutes?": ("seconds", 60),
    "h|hrs?|hours?": ("seconds", 3600),
}


@dataclass(frozen=True)
class Interval:
    """A positive `amount` of `unit`. An amount of steps or epochs is an `int`."""

    amount: float
    unit: Unit


def parse_interval(value: object, argument: str, wanted: str) -> Interval:
    """Read a number of updates, a `timedelta` or text. The error says that `wanted` is taken.

    >>> parse_interval("1.5 min", "limit", "a time")
    Interval(amount=90.0, unit='seconds')
    """
    if isinstance(value, Interval):
        return value
    if isinstance(value, Integral) and not isinstance(value, bool) and int(value) > 0:
        return Interval(int(value), "steps")
    if isinstance(value, timedelta) and value.total_seconds() > 0:
        return Interval(value.total_seconds(), "seconds")
    for spelling, (unit, scale) in UNITS.items() if isinstance(value, str) else ():
        if found := re.fullmatch(rf"\s*(\d*\.?\d+)?\s*(?:{spelling})\s*", str(value), re.I):
            amount = float(found[1] or 1) * scale
            if amount > 0 and (unit == "seconds" or amount.is_integer()):
                return Interval(amount if unit == "seconds" else int(amount), unit)
    raise SettingError(f"{argument} must be {wanted}, not {value!r}.")
