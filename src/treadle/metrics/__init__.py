"""Metrics whose value is that of the whole set, whatever the batch size.

Named metrics are float64 tensor code rather than torchmetrics, which takes seconds to import and
whose float32 sums are not exact enough. torchmetrics is only used for a user's own objects.
"""

from treadle.metrics.metric_set import MetricSet
from treadle.metrics.model_metric import ModelMetric
from treadle.metrics.sklearn_adapter import from_sklearn

__all__ = ["MetricSet", "ModelMetric", "from_sklearn"]
