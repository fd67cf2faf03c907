"""Batch in-memory arrays, tensors and DataFrames by indexing.

Batches are gathered outside the compiled graph, several with one index operation. That costs about
3 µs a batch, and works alike for memory maps, DataFrames and dtype casts.
"""

from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from itertools import islice, repeat, starmap
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Subset

from treadle.data import transfers
from treadle.data.arrays import Reader, is_array, open_reader, pandas_types, table_types, tensors_of
from treadle.data.columns import column_names, columns_of
from treadle.data.convert import exact_parts, place
from treadle.data.fingerprints import describe_array
from treadle.data.rounding import check_floats, check_integers
from treadle.data.source import OrderedSource, Settings
from treadle.data.tables import check_row_labels
from treadle.data.windows import Windows
from treadle.errors import DataError
from treadle.nested import leaves, map_leaves

# Elements in one gather: enough to amortize its overhead, few enough to fit the CPU cache.
GATHER_VALUES = 2**16
CHUNK_VALUES = 2**21
LIGHT_WIDTH = 64


class MemorySource(OrderedSource):
    """Arrays with a row for each sample, alone or in tuples and dicts; or `Windows`."""

    in_memory = stacks = True

    def __init__(self, data: Any, settings: Settings) -> None:
        # Stored fingerprints have the columns of pandas DataFrames only.
        frames = [table for table in leaves(data, pandas_types()) if table.ndim == 2]
        self.columns, self._described = columns_of(data), list(map(column_names, frames))
        if isinstance(data, Windows):
            self.columns, self._described, data = data.columns, data.described, data.readers()
        self._settings = settings
        self._structure = map_arrays(open_reader, data, settings.name)
        self._readers: list[Reader] = leaves(self._structure, Reader)
        self._set_order(count_rows(data, settings.name), settings)
        self.samples, self.batches = self.order.rows, self.order.batches
        self.shuffled = settings.shuffle
        self._resident: dict[int, Tensor] = {}  # Arrays cached on the GPU, by their reader's id.
        self._versions: dict[int, int | None] = {}
        self._epochs = 0
        self._exact = exact_parts(self._structure, settings)
        self._check_rounding(data)

    def _check_rounding(self, data: Any) -> None:
        for array, reader in zip(_named_arrays(data, "").values(), self._readers, strict=True):
            checked = self._settings.unknown_roles or isinstance(array, table_types())
            if not checked or id(reader) in self._exact:
                continue
            if reader.take(torch.zeros(1, dtype=torch.int64, device="cpu")).dtype == torch.float64:
                check_integers(array, reader.name, self._settings)
                if self._settings.unknown_roles:
                    rows, most = self.order.rows, _rows_within(GATHER_VALUES, [reader]) + 1
                    spread = torch.arange(0, rows, -(-rows // most), device="cpu")
                    check_floats(reader.take(spread), self._settings)

    def _read(self, reader: Reader, index: Tensor) -> Tensor:
        return place(reader.take(index), self._settings, exact=id(reader) in self._exact)

    def epoch(self, epoch: int, start: int = 0) -> Generator[Any, None, None]:
        order, rows = self.order, self.order.of_epoch(epoch)
        self._epochs += 1
        # Evaluation data is cached from its second pass: a single pass gains nothing.
        if self._resident or (self._epochs == (1 if self._settings.training else 2) and self._fits):
            self._upload()
            rows = place(rows, self._settings)
        group = _rows_within(GATHER_VALUES // order.size, self._readers)
        # Groups begin at the same batches whatever `start` is: a batch's memory alignment can
        # change how a matmul rounds, and a resume must be bitwise exact.
        for first in range(start - start % group, order.batches, group):
            end = min(first + group, order.batches)
            index = rows[order.edge(first) : order.edge(end)]
            sizes = [order.size] * (end - first - 1) + [order.edge(end) - order.edge(end - 1)]
            batches = self._gather(index, sizes)
            yield from islice(batches, start - first, None) if start > first else batches

    def rows(self, epoch: int, batch: int) -> list[int]:
        return self.order.of_batch(epoch, batch)

    def take(self, rows: Tensor) -> Any:
        """Return these rows as one batch."""
        return next(iter(self._gather(rows, [len(rows)])))

    def _gather(self, index: Tensor, sizes: list[int]) -> Iterable[Any]:
        def split(reader: Reader) -> Iterable[Tensor]:
            if self._resident:
                cached = self._resident[id(reader)]
                rows = cached.index_select(0, index.to(cached.device))
            else:
                rows = self._read(reader, index)
            # Unlike views, these do not share a version counter, so changing one batch in place
            # does not invalidate another's backward pass.
            return rows.unsafe_split_with_sizes(sizes)

        return _zip_structure(self._structure, split)

    @property
    def _fits(self) -> bool:
        values = sum(reader.shape[0] * reader.width for reader in self._readers)
        return transfers.fits_on(self._settings.device, 8 * values)

    def _upload(self) -> None:
        """Copy to the device each array that may have changed since it was last copied."""
        for reader in self._readers:
            stamp = None if reader.version is None else reader.version()
            if stamp is not None and stamp == self._versions.get(id(reader)):
                continue
            self._versions[id(reader)] = stamp
            self._resident.pop(id(reader), None)
            rows = torch.arange(reader.shape[0], device="cpu")
            chunks = rows.split(_rows_within(CHUNK_VALUES, [reader]))
            self._resident[id(reader)] = torch.cat([self._read(reader, each) for each in chunks])

    def chunks(self, light: bool = True) -> Iterator[Any]:
        items = self._structure
        items = list(items.values()) if isinstance(items, dict) else items
        last = leaves(items if isinstance(items, Reader) else items[-1], Reader)
        wanted = [
            reader
            for reader in self._readers
            if not light or reader.width <= LIGHT_WIDTH or reader in last
        ]

        def read(index: Tensor) -> Any:
            return map_leaves(
                lambda reader: self._read(reader, index) if reader in wanted else None,
                self._structure,
                Reader,
            )

        rows = torch.arange(self.order.rows, device="cpu")
        return map(read, rows.split(_rows_within(CHUNK_VALUES, wanted)))

    def fingerprint(self) -> dict[str, Any]:
        description = {"kind": "arrays", **self.order.fingerprint()}
        if self._described:
            description["columns"] = list(map(list, self._described))
        for reader in self._readers:
            description |= describe_array(reader)
        return description


class TensorDatasetSource(MemorySource):
    """A `TensorDataset` or a `Subset` of one, whose contents may be replaced between epochs."""

    def __init__(self, dataset: Any, settings: Settings) -> None:
        self._dataset, self._contents = dataset, _contents(dataset)
        super().__init__(tensors_of(dataset), settings)

    def epoch(self, epoch: int, start: int = 0) -> Generator[Any, None, None]:
        (tensors, rows), (old_tensors, old_rows) = _contents(self._dataset), self._contents
        if list(map(id, tensors)) != list(map(id, old_tensors)) or rows != old_rows:
            self._contents = tensors, rows
            super().__init__(tensors_of(self._dataset), self._settings)
        return super().epoch(epoch, start)


def _contents(dataset: Any) -> tuple[list[Tensor], list[bytes]]:
    """Return the tensors of a `TensorDataset`, and the indices of each `Subset` around it."""
    if type(dataset) is not Subset:
        return list(dataset.tensors), []
    tensors, rows = _contents(dataset.dataset)
    return tensors, [*rows, np.asarray(dataset.indices).tobytes()]


def map_arrays(function: Callable[[Any, str], Any], data: Any, name: str) -> Any:
    """Apply `function(array, name)` to each array, keeping the tuples and dicts around them."""
    if is_array(data):  # One kind of sparse matrix is a dict.
        return function(data, name)
    if isinstance(data, (tuple, Mapping)) and not data:
        raise DataError(f"`{name}` is an empty {type(data).__name__}. Put arrays in it.")
    if isinstance(data, Mapping):
        return {key: map_arrays(function, item, f"{name}[{key!r}]") for key, item in data.items()}
    if isinstance(data, tuple):
        items = [map_arrays(function, item, f"{name}[{at}]") for at, item in enumerate(data)]
        return type(data)(*items) if hasattr(data, "_fields") else tuple(items)
    return function(data, name)


def _named_arrays(data: Any, name: str) -> dict[str, Any]:
    arrays: dict[str, Any] = {}
    map_arrays(lambda array, path: arrays.setdefault(path, array), data, name)
    return arrays


def count_rows(data: Any, name: str) -> int:
    """Return the number of rows of in-memory data, checking that its arrays line up."""
    arrays = _named_arrays(data, name)
    lengths = {path: _length(array, path) for path, array in arrays.items()}
    if len(set(lengths.values())) > 1:
        found = ", ".join(f"`{path}` has {length}" for path, length in lengths.items())
        raise DataError(
            f"The arrays in `{name}` have different lengths: {found}. Each needs one row for "
            "each sample, along its first axis."
        )
    check_row_labels([item for item in arrays.items() if isinstance(item[1], pandas_types())])
    return next(iter(lengths.values()))


def _length(array: Any, name: str) -> int:
    if isinstance(array, (list, range)):
        return len(array)
    return (getattr(array, "shape", None) or open_reader(array, name).shape)[0]


def _rows_within(values: int, readers: list[Reader]) -> int:
    return max(1, values // max(1, sum(reader.width for reader in readers)))


def _zip_structure(structure: Any, cut: Callable[[Reader], Iterable[Tensor]]) -> Iterable[Any]:
    """Return batches with the nesting of `structure`, running no Python code per batch."""
    if isinstance(structure, Reader):
        return cut(structure)
    items = structure.values() if isinstance(structure, dict) else structure
    rows = zip(*[_zip_structure(item, cut) for item in items], strict=True)
    if isinstance(structure, dict):
        return map(dict, map(zip, repeat(tuple(structure)), rows))
    return rows if type(structure) is tuple else starmap(type(structure), rows)
