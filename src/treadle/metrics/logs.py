"""Convert a task's logs to a flat dict of floats and histograms."""

from collections.abc import Mapping
from numbers import Real
from typing import Any

import numpy as np
from torch import Tensor

from treadle.errors import ModelError
from treadle.metrics.histograms import Histogram, PooledHistogram
from treadle.metrics.loss_meter import Logs


def read_logs(logs: Mapping[str, Any], prefix: str = "") -> Logs:
    """Return nested logs as floats and histograms under flat names. It syncs with the GPU.

    >>> read_logs({"log_det": {"first": np.float32(1.5)}, "z": np.arange(3)})
    {'log_det/first': 1.5, 'z': PooledHistogram(3 values from 0 to 2)}
    """
    read: Logs = {}
    for key, value in logs.items():
        name = f"{prefix}{key}"
        if isinstance(value, (Tensor, np.ndarray, np.generic)):
            single = value.shape in ((), (1,))
            read[name] = float(value.item()) if single else PooledHistogram.of(value)
        elif isinstance(value, Real):
            read[name] = float(value)
        elif isinstance(value, Mapping):
            read |= read_logs(value, f"{name}/")
        elif isinstance(value, Histogram):
            read[name] = PooledHistogram.of(value.values)
        elif isinstance(value, PooledHistogram):  # From the batches of one update.
            read[name] = value
        else:
            raise ModelError(
                f"The task's log {name!r} is {value!r:.60}. Log a number, a tensor, a "
                "td.Histogram, or a dict of them."
            )
    return read


def scalars(logs: Mapping[str, Any]) -> dict[str, float]:
    """Return the values that are neither histograms nor arrays."""
    return {k: v for k, v in logs.items() if not isinstance(v, (PooledHistogram, np.ndarray))}
