"""Lengths of schedules: in steps, in epochs, or as fractions of a fit."""

import numbers
import re
from typing import Any

from treadle.errors import SettingError
from treadle.protocols import Plan

Length = int | float | str

_EPOCHS = re.compile(r"\s*(\d+\.?\d*|\.\d+)\s*epochs?\s*", re.IGNORECASE)


def check_length(name: str, length: Any) -> Length:
    """Validate a length, and return it as a plain int, float or string."""
    if isinstance(length, str):
        if _EPOCHS.fullmatch(length):
            return length
    elif isinstance(length, numbers.Integral):
        if not isinstance(length, bool) and int(length) >= 0:
            return int(length)
    elif isinstance(length, numbers.Real) and 0 <= float(length) <= 1:
        return float(length)
    raise SettingError(
        f"{name} must be an int of steps (100), a float from 0 to 1 for a fraction of the fit "
        f"(0.1), or epochs ('2 epochs'), but it is {length!r}."
    )


class LengthConverter:
    """Converts one schedule's lengths to steps of one fit.

    Attributes:
        needs_length: Whether any conversion so far depends on the length of the fit.
        counts_epochs: Whether any length was in epochs.
    """

    def __init__(self, plan: Plan, schedule: object) -> None:
        self._plan = plan
        self._schedule = schedule
        self.needs_length = self.counts_epochs = False

    def total(self) -> int:
        """Return the number of steps in the fit."""
        if self._plan.steps is None:
            raise SettingError(
                f"{self._schedule!r} needs the number of updates in the fit, but the data has no "
                "length. Give steps=."
            )
        self.needs_length = True
        return max(self._plan.steps, 1)

    def exact(self, length: Length) -> float:
        """Return `length` in steps, unrounded."""
        if isinstance(length, str):
            if self._plan.steps_per_epoch is None:
                raise SettingError(
                    f"{self._schedule!r} has a length of {length!r}, but the number of steps in "
                    "an epoch is not known. Write that length as an int of steps."
                )
            self.counts_epochs = True
            return float(_EPOCHS.sub(r"\1", length)) * self._plan.steps_per_epoch
        return length * self.total() if length and isinstance(length, float) else length

    def steps(self, length: Length) -> int:
        """Return `length` in whole steps."""
        return round(self.exact(length))
