"""Turn data, in whatever form it comes, into batches on a device."""

from treadle.data.arrays import RowView
from treadle.data.datasets import Batches
from treadle.data.opening import is_batched, open_source
from treadle.data.source import Source, batch_length
from treadle.data.splitting import split
from treadle.data.windows import Windows

__all__ = [
    "Batches",
    "RowView",
    "Source",
    "Windows",
    "batch_length",
    "is_batched",
    "open_source",
    "split",
]
