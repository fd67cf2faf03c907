"""Read the Arrow table behind a Hugging Face `datasets.Dataset`, without a Python loop over rows.

Only `datasets` makes such objects, so pyarrow is installed wherever this runs.
"""

import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from treadle.data.arrays import imported_types

# Arrow's `take` first concatenates a table's chunks. Up to this size that is done once, in memory.
COMBINED_BYTES = 2**28
# The formats in which a sample holds what is stored, with the dtype of its floating-point values.
FLOAT_TYPES = {None: np.float64, "torch": np.float32, "numpy": np.float32}


def is_arrow_dataset(data: Any) -> bool:
    """Return whether `data` is a `datasets.Dataset` whose samples are the rows of its table."""
    if type(data) not in imported_types("datasets", "Dataset"):  # A subclass may do anything.
        return False
    form = data.format
    return form["type"] in FLOAT_TYPES and not (form["format_kwargs"] or form["output_all_columns"])


class ArrowRows:
    """Random access to some columns of a `datasets.Dataset`, in the order of its rows.

    Args:
        repeated: Whether many batches will be read, so that a copy of a small table pays off.
    """

    def __init__(self, dataset: Any, columns: Sequence[str], repeated: bool = False) -> None:
        self._table = dataset.data.select(list(columns))
        self._mapping = _row_mapping(dataset)
        small = repeated and self._table.nbytes <= COMBINED_BYTES
        self._combined = self._table.table.combine_chunks() if small else None

    def take(self, rows: Any) -> Any:
        """Return these rows as an Arrow table."""
        rows = np.asarray(rows, dtype=np.int64)
        if self._mapping is None:
            rows = np.where(rows < 0, rows + len(self._table), rows)
        else:
            rows = self._mapping[rows]
        if self._combined is None:
            return self._table.fast_gather(rows).combine_chunks()
        return self._combined.take(rows)


def is_plain(kind: Any) -> bool:
    """Return whether an Arrow type holds numbers or texts, alone or in lists."""
    from pyarrow import types

    stored = getattr(kind, "storage_type", kind)  # Array2D and the like are stored as lists.
    if _is_list(stored):
        return is_plain(stored.value_type)
    return _is_number(kind) or types.is_string(kind) or types.is_large_string(kind)


def stack_column(column: Any, floats: Any) -> NDArray[Any] | None:
    """Return a column as one array, or `None` unless it is numbers of one shape, none missing."""
    values, lengths = _flatten(column)
    ragged = any(not len(each) or max(each.max(), 0) != each.min() for each in lengths)
    if ragged or values.null_count or not _is_number(values.type):
        return None
    array = values.to_numpy(zero_copy_only=False)
    dtype = {"f": floats, "i": np.int64, "u": np.int64}.get(array.dtype.kind, array.dtype)
    if array.dtype != np.uint64:  # Its values may not fit.
        array = array.astype(dtype)
    return array.reshape(len(column), *(each[0] for each in lengths))


def read_column(dataset: Any, name: str, lengths: bool = False) -> NDArray[Any] | None:
    """Return a column of numbers; with `lengths`, also a column of lists, as their lengths."""
    column = dataset.data.column(name)
    if lengths and _is_list(column.type):
        import pyarrow.compute

        column = pyarrow.compute.list_value_length(column)
    if not _is_number(column.type):
        return None
    mapping = _row_mapping(dataset)
    return column.to_numpy() if mapping is None else column.to_numpy()[mapping]


def checksum_rows(dataset: Any, rows: Any) -> str:
    """Return a checksum of the numbers and texts in these rows, however they are stored."""
    names = sorted(field.name for field in dataset.data.schema if is_plain(field.type))
    checksum = 0
    for column in ArrowRows(dataset, names).take(rows).columns if names else ():
        values, lengths = _flatten(column)
        if _is_number(values.type):
            content = values.to_numpy(zero_copy_only=False).tobytes()
        else:
            content = "\0".join(map(str, values.to_pylist())).encode()
        checksum = zlib.crc32(b"".join([*(each.tobytes() for each in lengths), content]), checksum)
    return f"{checksum:08x}"


def _row_mapping(dataset: Any) -> NDArray[Any] | None:
    """Return the table's row for each sample, after `shuffle`, `select` or `filter`."""
    indices = dataset._indices  # The public `flatten_indices` would write a copy of the table.
    return None if indices is None else indices.column(0).to_numpy().astype(np.int64)


def _flatten(column: Any) -> tuple[Any, list[NDArray[Any]]]:
    """Return the values in nested lists, and the lists' lengths at each depth (-1 if missing)."""
    values, lengths = column.combine_chunks(), []
    while _is_list(getattr(values.type, "storage_type", values.type)):
        values = getattr(values, "storage", values)
        lengths.append(values.value_lengths().fill_null(-1).to_numpy().astype(np.int64))
        values = values.flatten()
    return values, lengths


def _is_list(kind: Any) -> bool:
    from pyarrow import types

    return types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind)


def _is_number(kind: Any) -> bool:
    from pyarrow import types

    return types.is_integer(kind) or types.is_floating(kind) or types.is_boolean(kind)
