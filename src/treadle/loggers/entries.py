"""Turn logged values into the entries that a logger writes."""

import struct
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from treadle.loggers.images import png_of
from treadle.metrics.histograms import PooledHistogram
from treadle.metrics.logs import read_logs


class Picture(NamedTuple):
    """An image or a figure as it looked when it was logged."""

    png: bytes
    width: int
    height: int


class Entry(NamedTuple):
    """One logged value. A dict is the settings of a fit."""

    step: int
    name: str
    value: float | str | PooledHistogram | Picture | dict[str, Any]


def entries_of(step: int, name: str, value: Any) -> list[Entry]:
    """Return the entries for a value. They hold copies, since its owner may change it later.

    >>> entries_of(3, "parts", {"kl": np.float32(0.5)})
    [Entry(step=3, name='parts/kl', value=0.5)]
    """
    if isinstance(value, str):
        return [Entry(step, name, value)]
    if isinstance(value, Mapping):
        return [e for key, item in value.items() for e in entries_of(step, f"{name}/{key}", item)]
    if png := png_of(name, value):
        return [Entry(step, name, Picture(png, *struct.unpack(">II", png[16:24])))]
    read = read_logs({name: np.array(value) if isinstance(value, list | tuple) else value})[name]
    if isinstance(read, PooledHistogram):
        read = PooledHistogram.from_state(read.state_dict())
    return [Entry(step, name, read)]
