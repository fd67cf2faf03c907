"""Join what a model gave for each batch into what it would give for all of them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from treadle.errors import ModelError
from treadle.metrics.pieces import unsqueeze_to, upcast_half
from treadle.nested import leaves, map_leaves, named_items, sequence_like, with_items

ARRAYS = (Tensor, np.ndarray)


class PerSample(list[Any]):
    """A list that is known to have an item for each sample."""


class Concatenator:
    """Keeps a copy of each batch's value, whose tensors are on the CPU, and joins them in the end.

    A value may be a view of something far larger, or memory that the model fills again. While
    each is one tensor of like rows, they go into one growing block, which becomes the result.
    """

    def __init__(self) -> None:
        self._block = bytearray()
        self._form: tuple[Any, ...] | None = None
        self._parts: list[Any] = []
        self._rows: list[int] = []
        self._trial: tuple[Any, int] | None = None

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
        self._parts = self._each()
        self._parts.append(map_leaves(_copy, value))
        self._rows.append(rows)

    def _each(self) -> list[Any]:
        if self._parts or not self._rows:
            return self._parts
        return list(torch.from_numpy(self._whole()).split(self._rows))

    def _whole(self) -> Any:
        assert self._form is not None
        dtype, shape = self._form
        return np.ndarray((sum(self._rows), *shape), dtype, self._block)

    def doubtful_size(self) -> int:
        """Return the size of all batches if their shapes leave open where the samples are, or 0."""
        rows = self._rows[0] if len(self._rows) > 1 and len(set(self._rows)) == 1 else 0
        if self._parts or self._form is None:
            return rows if rows and _coincides(self._parts[0], rows) else 0
        return rows if rows in self._form[1] else 0

    def compare(self, value: Any, rows: int) -> None:
        """Take the value for a batch of another size, which only shows where the samples are."""
        self._trial = value, rows

    def __len__(self) -> int:
        return len(self._rows)

    def join(self) -> Any:
        """Give what `join_batches` makes of the values."""
        if self._trial is not None:
            value, rows = self._trial
            return join_batches([*self._each(), value], [*self._rows, rows], slice(-1))
        return join_batches(self._parts, self._rows) if self._parts else self._whole()


def join_batches(parts: Sequence[Any], rows: Sequence[int], real: slice = slice(None)) -> Any:
    """Give one value of the structure of the parts, with NumPy arrays for their CPU tensors.

    Args:
        parts: A value for each batch.
        rows: The number of samples in each batch.
        real: The parts to join. The others only show what follows the batch size.

    >>> join_batches([(torch.ones(2), ["a", "b"]), (torch.zeros(1), ["c"])], [2, 1])
    (array([1., 1., 0.], dtype=float32), ['a', 'b', 'c'])
    """
    first = parts[0]
    if isinstance(first, Tensor):
        return _join_tensors(parts, rows, real)
    if isinstance(first, np.ndarray):
        arrays = [np.atleast_1d(part) for part in parts]
        return np.concatenate(arrays[real], _axis_of_samples([a.shape for a in arrays], rows, real))
    if (named := named_items(first)) is not None:
        tables: list[Any] = [named_items(part) or {} for part in parts]
        _one_structure({frozenset(table) for table in tables})
        columns = {key: [table[key] for table in tables] for key in named}
        return with_items(first, {key: join_batches(columns[key], rows, real) for key in named})
    if not isinstance(first, (tuple, list)):
        return None if first is None else list(parts[real])
    if _lists_samples(parts, rows):
        return map_leaves(_to_numpy, [item for part in parts[real] for item in part])
    _one_structure({len(part) for part in parts})
    first = list(first) if type(first) is PerSample else first
    joined = [join_batches(column, rows, real) for column in zip(*parts, strict=True)]
    return sequence_like(first, joined)


def _coincides(value: Any, rows: int) -> bool:
    """Return whether one batch's value could hold its samples in more than one way."""
    if isinstance(value, ARRAYS):
        first, later = (value.shape or (1,))[0], value.shape[1:]
        squeezed = rows == 1 and first > 1 and bool(later)
        return squeezed or (first % rows == 0 and rows in later) or later.count(rows) > 1
    if (named := named_items(value)) is not None:
        return any(_coincides(item, rows) for item in named.values())
    if not isinstance(value, (tuple, list)) or type(value) is PerSample:
        return False
    listed = len(value) == rows and type(value) in (tuple, list) and bool(leaves(value, ARRAYS))
    return listed or any(_coincides(item, rows) for item in value)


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


def _axis_of_samples(shapes: Sequence[Sequence[int]], rows: Sequence[int], real: slice) -> int:
    """Return the first axis if it has as many rows for each sample, or one that has just one."""
    pairs = list(zip(shapes, rows, strict=True))
    each = {shape[0] / count for shape, count in pairs if count}
    if len(each) <= 1 and all(map(float.is_integer, each)):
        return 0
    fitting = (a for a in range(min(map(len, shapes))) if all(s[a] == n for s, n in pairs))
    return next((axis for axis in fitting if len(_besides(shapes[real], axis)) == 1), 0)


def _besides(shapes: Sequence[Sequence[int]], axis: int) -> set[tuple[int, ...]]:
    return {(*shape[:axis], *shape[axis + 1 :]) for shape in shapes}


def _join_tensors(parts: Sequence[Tensor], rows: Sequence[int], real: slice) -> Any:
    rank = max(1, *(part.ndim for part in parts))
    if rank == 1 and max(rows) == 1 and parts[0].numel() > 1:
        rank = 2
    ranked = unsqueeze_to(parts, rank)
    axis = _axis_of_samples([part.shape for part in ranked], rows, real)
    if axis == 0 and _differ_in_length(parts[real], rows[real]):
        return [sample for part in parts[real] for sample in _to_numpy(part)]
    if len(others := _besides([part.shape for part in ranked[real]], axis)) > 1:
        raise ModelError(
            f"The outputs for one sample have several shapes ({sorted(others)[:3]}), so they do "
            "not make one array. Pad them to one length, or collect them in a callback's "
            "after_batch."
        )
    return _to_numpy(torch.cat(ranked[real], axis))


def _to_numpy(tensor: Tensor) -> Any:
    return upcast_half(tensor).numpy(force=True)


def _copy(tensor: Tensor) -> Tensor:
    return tensor.detach().clone()


def _one_structure(structures: set[Any]) -> None:
    if len(structures) > 1:
        raise ModelError(
            "The model's outputs have other keys, or another number of items, from one batch to "
            "the next. Give them one structure, or collect them in a callback's after_batch."
        )
