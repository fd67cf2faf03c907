"""Metrics whose value is that of the whole set, however it was cut into batches."""

from treadle.metrics.metric_set import MetricSet
from treadle.metrics.sklearn_adapter import from_sklearn

__all__ = ["MetricSet", "from_sklearn"]
