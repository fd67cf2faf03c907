"""Read chosen rows of one array, of any kind, as a tensor. The array is never copied whole."""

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

from treadle.data.tables import frame_reader, numpy_reader, series_reader
from treadle.errors import DataError
from treadle.internals import version

WIDER = {torch.uint16: torch.int32, torch.uint32: torch.int64, torch.uint64: torch.int64}


class RowView:
    """Some rows of an array, read only when asked for. `np.asarray(view)` loads them all.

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
    """One array of the data.

    Attributes:
        name: How the user would write it, such as `train[0]`.
        take: Gives the rows at an index as a new contiguous tensor.
        basis: A smaller array that this one repeats, as windows repeat their series.
        version: Returns a number that grows with each change in place, if the array has one.
    """

    name: str
    shape: tuple[int, ...]
    take: Callable[[Tensor], Tensor]
    basis: "Reader | None" = None
    version: Callable[[], int] | None = None

    @property
    def width(self) -> int:
        """Values in one row."""
        return math.prod(self.shape[1:])


def imported_types(module: str, *names: str) -> Any:
    """Give a library's classes without importing it: until it is, it has no instances."""
    loaded = sys.modules.get(module)
    return tuple(getattr(loaded, name) for name in names) if loaded else ()


def pandas_types() -> Any:
    """Give the classes that have labelled rows."""
    return imported_types("pandas", "DataFrame", "Series")


def table_types() -> Any:
    """Return the classes that have named columns, or are one."""
    polars = imported_types("polars", "DataFrame", "Series")
    return *pandas_types(), *polars, *imported_types("pyarrow", "Table", "RecordBatch")


def sparse_types() -> Any:
    """Give SciPy's sparse classes."""
    return imported_types("scipy.sparse", "spmatrix", "sparray")


def is_array(value: Any) -> bool:
    """Tell whether `value` is one array, table or tensor."""
    return hasattr(type(value), "__array__") or isinstance(value, sparse_types())


def is_numbers(value: Any) -> bool:
    """Tell, by its first item, whether `value` is a number or lists of numbers."""
    while isinstance(value, list) and value:
        value = value[0]
    return isinstance(value, (int, float, np.number, np.bool_))


def from_numpy(array: NDArray[Any]) -> Tensor:
    """Make a contiguous tensor that torch can compute with. It may share `array`'s memory."""
    dtype = array.dtype.newbyteorder("=")
    if dtype == np.longdouble:
        dtype = np.dtype(np.float64)
    array = np.require(array, dtype, ["C", "W", "A", "E"])
    # NumPy calls an array contiguous even if an axis of length one runs backwards.
    if min(array.strides, default=0) < 0:
        array = array.copy()
    return widen(torch.from_numpy(array))


def widen(tensor: Tensor) -> Tensor:
    """Replace the unsigned types that torch can only store."""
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
    """Check that `value` is an array of numbers with rows, and give its reader."""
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
        read = _sparse_reader(value)
    elif isinstance(value, pandas_types()):
        read = frame_reader(value, name) if value.ndim == 2 else series_reader(value, name)
    else:
        if isinstance(value, imported_types("polars", "DataFrame")):
            for column in value:  # Joining them would turn dates into numbers.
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
    # On other strides index_select copies the whole tensor first; and it lacks the wide unsigned.
    if not tensor.is_contiguous() or tensor.dtype in WIDER:
        return lambda index: widen(tensor[index.to(device)]).contiguous()
    return lambda index: tensor.index_select(0, index.to(device))


def _sparse_reader(matrix: Any) -> Callable[[NDArray[Any]], NDArray[Any]]:
    by_row = matrix.tocsr()
    return lambda index: by_row[index].toarray()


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
