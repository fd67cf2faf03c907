"""Join what a model gave for each batch into what it would give for all of them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from treadle.errors import ModelError
from treadle.metrics.pieces import of_rank, widen
from treadle.nested import leaves, map_leaves, named_items, sequence_like, with_items

ARRAYS = (Tensor, np.ndarray)


class PerSample(list[Any]):
    """A list that is known to have an item for each sample."""


class Joiner:
    """Keeps a copy of each batch's value, whose tensors are on the CPU, and joins them in the end.

    A value may be a view of something far larger, or memory that the model fills again. While
    each is one tensor of like rows, they go into one growing block, which becomes the result.
    """

    def __init__(self) -> None:
        self._block = bytearray()
        self._form: tuple[Any, ...] | None = None
        self._parts: list[Any] = []
        self._rows: list[int] = []

    def add(self, value: Any, rows: int) -> None:
        """Take the value for a batch of `rows` samples."""
        if not self._parts and isinstance(value, Tensor):
            array = _to_numpy(value)
            shape = array.shape
            form = array.dtype, shape[1:]
            if shape and shape[0] == rows and (form == self._form or not self._rows):
                self._block += array.tobytes()
                self._form = form
                self._rows.append(rows)
                return
        if self._rows and not self._parts:
            self._parts = list(torch.from_numpy(self.join()).split(self._rows))
        self._parts.append(map_leaves(_copy, value))
        self._rows.append(rows)

    def __len__(self) -> int:
        return len(self._rows)

    def join(self) -> Any:
        """Give what `join_batches` makes of the values."""
        if self._parts or self._form is None:
            return join_batches(self._parts, self._rows)
        dtype, shape = self._form
        return np.ndarray((sum(self._rows), *shape), dtype, self._block)


def join_batches(parts: Sequence[Any], rows: Sequence[int]) -> Any:
    """Give one value of the structure of the parts, with NumPy arrays for their CPU tensors.

    Args:
        parts: A value for each batch.
        rows: The number of samples in each batch.

    >>> join_batches([(torch.ones(2), ["a", "b"]), (torch.zeros(1), ["c"])], [2, 1])
    (array([1., 1., 0.], dtype=float32), ['a', 'b', 'c'])
    """
    first = parts[0]
    if isinstance(first, Tensor):
        if _differ_in_length(parts, rows):
            return [sample for part in parts for sample in _to_numpy(part)]
        return _to_numpy(_join_tensors(parts, rows))
    if isinstance(first, np.ndarray):
        return np.concatenate([np.atleast_1d(part) for part in parts])
    if (named := named_items(first)) is not None:
        tables: list[Any] = [named_items(part) or {} for part in parts]
        _one_structure({frozenset(table) for table in tables})
        columns = {key: [table[key] for table in tables] for key in named}
        return with_items(first, {key: join_batches(columns[key], rows) for key in named})
    if not isinstance(first, (tuple, list)):
        return None if first is None else list(parts)
    if _lists_samples(parts, rows):
        return map_leaves(_to_numpy, [item for part in parts for item in part])
    _one_structure({len(part) for part in parts})
    first = list(first) if type(first) is PerSample else first
    return sequence_like(first, [join_batches(column, rows) for column in zip(*parts, strict=True)])


def _lists_samples(parts: Sequence[Any], rows: Sequence[int]) -> bool:
    """Tell a list with an item for each sample, such as a detector's, from several outputs."""
    if all(type(part) is PerSample for part in parts):
        return True
    pairs = list(zip(parts, rows, strict=True))
    if any(len(part) != count for part, count in pairs):
        return False
    if len(set(rows)) > 1 or not leaves(parts[0], ARRAYS):
        return True
    shapes = (array.shape for array in leaves(parts, ARRAYS))
    return isinstance(parts[0], list) and any(shape[:1] != (rows[0],) for shape in shapes)


def _differ_in_length(parts: Sequence[Tensor], rows: Sequence[int]) -> bool:
    """Tell batches of sequences that were each padded to a length of their own."""
    pairs = zip(parts, rows, strict=True)
    if any(part.ndim != parts[0].ndim or part.shape[:1] != (count,) for part, count in pairs):
        return False
    # An axis that always has the batch's size holds samples too, as in a table of similarities.
    sizes = [[part.shape[axis] for part in parts] for axis in range(1, parts[0].ndim)]
    varying = [size for size in sizes if len(set(size)) > 1]
    return bool(varying) and list(rows) not in varying


def _join_tensors(parts: Sequence[Tensor], rows: Sequence[int]) -> Tensor:
    rank = max(1, *(part.ndim for part in parts))
    if rank == 1 and max(rows) == 1 and parts[0].numel() > 1:
        rank = 2
    parts = of_rank(parts, rank)
    shapes = {(part.shape, count) for part, count in zip(parts, rows, strict=True)}
    axis = 0

    def besides(axis: int) -> set[tuple[int, ...]]:
        return {(*shape[:axis], *shape[axis + 1 :]) for shape, _ in shapes}

    # The samples may lie along a later axis, as in an RNN's state, unless the first one holds the
    # same whole number of rows for each sample.
    each = {shape[0] / count for shape, count in shapes if count}
    if len(each) > 1 or not all(map(float.is_integer, each)):
        fitting = (a for a in range(rank) if all(shape[a] == n for shape, n in shapes))
        axis = next((a for a in fitting if len(besides(a)) == 1), 0)
    if len(others := besides(axis)) > 1:
        raise ModelError(
            f"The outputs for one sample have several shapes ({sorted(others)[:3]}), so they do "
            "not make one array. Pad them to one length, or collect them in a callback's "
            "after_batch."
        )
    return torch.cat(parts, axis)


def _to_numpy(tensor: Tensor) -> Any:
    return widen(tensor).numpy(force=True)


def _copy(tensor: Tensor) -> Tensor:
    return tensor.detach().clone()


def _one_structure(structures: set[Any]) -> None:
    if len(structures) > 1:
        raise ModelError(
            "The model's outputs have other keys, or another number of items, from one batch to "
            "the next. Give them one structure, or collect them in a callback's after_batch."
        )
