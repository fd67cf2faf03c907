"""Turn arrays, Datasets, DataLoaders and iterables into resumable sources of batches.

`open_source` picks the `Source` for each form of data:

- `memory`: arrays, tensors and DataFrames, batched by indexing.
- `datasets`: a Dataset, which treadle batches.
- `huggingface`: a Hugging Face dataset, without the columns that the model does not take.
- `loaders`, `streams`: a DataLoader or another iterable, which batches itself.
- `zipped`: a tuple or dict of any of these, with a batch of each in every step.
"""

from treadle.data.arrays import RowView
from treadle.data.counting import batch_length
from treadle.data.datasets import Batches
from treadle.data.factory import is_batched, open_source
from treadle.data.source import Source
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
