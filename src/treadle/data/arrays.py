"""Read rows of a tensor, array, table or sparse matrix by index, without copying all of it."""

import math
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import Subset, TensorDataset

from treadle.data.tables import numpy_reader, pandas_reader
from treadle.errors import DataError
from treadle.internals import version

WIDER = {torch.uint16: torch.int32, torch.uint32: torch.int64, torch.uint64: torch.int64}


class RowView:
    """A lazy view of some rows of an array. `np.asarray(view)` loads them.

    >>> view = RowView(np.arange(10) * 10, [7, 2, 4])
    >>> len(view), view[:2], np.asarray(view)
    (3, array([70, 20]), array([70, 20, 40]))
    """

    def __init__(self, array: Any, rows: Any) -> None:
        self.array = array
        self.rows = np.asarray(rows, dtype=np.int64)
        self.shape = (len(self.rows), *array.shape[1:])
        self.ndim = len(self.shape)
        self.dtype = array.dtype

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, key: Any) -> Any:
        first, *others = key if isinstance(key, tuple) else (key,)
        if first is Ellipsis or first is None:
            return np.asarray(self)[key]
        rows = self.rows[first]
        if not isinstance(first, slice):
            return self.array[(rows, *others)]
        return self.array[rows][(slice(None), *others)]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        return np.asarray(self.array[self.rows], dtype=dtype)

    def __repr__(self) -> str:
        return f"RowView(shape={self.shape}, dtype={self.dtype})"


@dataclass(frozen=True)
class Reader:
    """Random access to the rows of one array.

    Attributes:
        name: The array's name in error messages, such as `train[0]`.
        take: Returns the rows at the given indices as a new contiguous tensor.
        basis: The array to fingerprint instead of this one, such as the series under its windows.
        version: Returns the version counter, which in-place changes increase, if there is one.
    """

    name: str
    shape: tuple[int, ...]
    take: Callable[[Tensor], Tensor]
    basis: "Reader | None" = None
    version: Callable[[], int] | None = None

    @property
    def width(self) -> int:
        """The number of elements in one row."""
        return math.prod(self.shape[1:])


def imported_types(module: str, *names: str) -> Any:
    """Return a library's classes, or none if it is not imported and so has no instances."""
    loaded = sys.modules.get(module)
    return tuple(getattr(loaded, name) for name in names) if loaded else ()


def pandas_types() -> Any:
    """Return pandas' DataFrame and Series classes."""
    return imported_types("pandas", "DataFrame", "Series")


def table_types() -> Any:
    """Return the table and column classes of pandas, polars and Arrow."""
    polars = imported_types("polars", "DataFrame", "Series")
    return *pandas_types(), *polars, *imported_types("pyarrow", "Table", "RecordBatch")


def sparse_types() -> Any:
    """Return SciPy's sparse classes."""
    return imported_types("scipy.sparse", "spmatrix", "sparray")


def is_array(value: Any) -> bool:
    """Return whether `value` is a single array, table or tensor."""
    return hasattr(type(value), "__array__") or isinstance(value, sparse_types())


def is_numbers(value: Any) -> bool:
    """Return whether `value` is a number or nested lists of numbers, going by its first item."""
    while isinstance(value, list) and value:
        value = value[0]
    return isinstance(value, (int, float, np.number, np.bool_))


def from_numpy(array: NDArray[Any]) -> Tensor:
    """Convert any numeric array to a contiguous tensor, which may share its memory."""
    dtype = array.dtype.newbyteorder("=")
    if dtype == np.longdouble:
        dtype = np.dtype(np.float64)
    array = np.require(array, dtype, ["C", "W", "A", "E"])
    # NumPy calls an array contiguous even if an axis of length one runs backwards.
    if min(array.strides, default=0) < 0:
        array = array.copy()
    return widen(torch.from_numpy(array))


def widen(tensor: Tensor) -> Tensor:
    """Upcast uint16, uint32 and uint64, which few of torch's operators support."""
    if tensor.dtype not in WIDER:
        return tensor
    wide = tensor.to(WIDER[tensor.dtype])
    if tensor.dtype == torch.uint64 and (wide < 0).any():
        raise DataError(
            f"The data holds the uint64 value {int(wide.min()) + 2**64}, which is too large for "
            "torch's int64. Map such identifiers to small integers first."
        )
    return wide


def open_reader(value: Any, name: str) -> Reader:
    """Return a reader for `value`, or raise `DataError` if it is not a numeric array."""
    if isinstance(value, Reader):
        return replace(value, name=name)
    if isinstance(value, RowView):
        whole, rows = open_reader(value.array, name), torch.from_numpy(value.rows)
        rows = torch.where(rows < 0, rows + whole.shape[0], rows)
        return Reader(name, value.shape, lambda index: whole.take(rows[index]), None, whole.version)
    if isinstance(value, (list, range)):
        value = _from_list(value, name)
    if not is_array(value) or len(getattr(value, "shape", "?")) == 0:
        raise DataError(
            f"`{name}` is {value!r:.60} ({type(value).__name__}), not an array with a row for "
            "each sample. Pass a tensor, a NumPy array, a DataFrame or a Series, or leave it out."
        )
    if isinstance(value, Tensor):
        take = _tensor_reader(value.detach())
        return Reader(name, tuple(value.shape), take, None, partial(version, value))

    if isinstance(value, sparse_types()):
        csr = value.tocsr()
        return Reader(name, value.shape, lambda index: from_numpy(csr[index.numpy()].toarray()))
    if isinstance(value, pandas_types()):
        read = pandas_reader(value, name)
    else:
        if isinstance(value, imported_types("polars", "DataFrame")):
            for column in value:  # Converting the whole frame would turn dates into numbers.
                if not column.dtype.is_numeric():
                    numpy_reader(column.to_numpy(), f"Column {column.name!r} of `{name}`")
        value = np.asanyarray(value)
        read = numpy_reader(value, f"`{name}`")
    return Reader(name, value.shape, lambda index: from_numpy(read(index.numpy())))


def _tensor_reader(tensor: Tensor) -> Callable[[Tensor], Tensor]:
    device = tensor.device
    if tensor.layout != torch.strided:
        sparse = tensor.to_sparse_coo()
        return lambda index: sparse.index_select(0, index.to(device)).to_dense()
    # index_select copies a non-contiguous tensor whole, and has no kernel for uint16 and wider.
    if not tensor.is_contiguous() or tensor.dtype in WIDER:
        return lambda index: widen(tensor[index.to(device)]).contiguous()
    return lambda index: tensor.index_select(0, index.to(device))


def _from_list(items: Any, name: str) -> NDArray[Any]:
    if items and is_array(items[0]) and np.ndim(items[0]):
        raise DataError(
            f"`{name}` is a list of {len(items)} arrays, which could be samples or separate "
            "inputs. Stack samples into one array; put separate inputs in a tuple."
        )
    try:
        return np.asarray(items)
    except ValueError as error:
        raise DataError(
            f"The rows of `{name}` differ in length. Pad them to one length, or pass "
            "td.Batches(samples, collate=...) with a function that pads each batch."
        ) from error


def tensors_of(dataset: Any) -> tuple[Any, ...] | None:
    """Return the arrays behind a plain `TensorDataset` or a `Subset` of one, else `None`."""
    # A subclass may do anything in `__getitem__`.
    if type(dataset) is TensorDataset:
        return tuple(dataset.tensors)
    if type(dataset) is Subset and (tensors := tensors_of(dataset.dataset)):
        views = (RowView(tensor, dataset.indices) for tensor in tensors)
        return tuple(views) if are_rows(dataset.indices) else None
    return None


def are_rows(indices: Any) -> bool:
    """Return whether each index selects one row, unlike a slice or a list."""
    first = indices[0] if len(indices) else 0
    return isinstance(first, int) or getattr(first, "ndim", None) == 0
