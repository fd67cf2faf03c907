"""Check the sizes of windows and patches."""

from numbers import Integral
from typing import Any

from treadle.errors import SettingError


def check_count(name: str, value: Any, least: int = 1) -> int:
    """Give `value` as an int, refusing anything but a whole number of at least `least`."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise SettingError(f"{name}={value!r} must be a whole number, {least} or more.")
    return int(value)
