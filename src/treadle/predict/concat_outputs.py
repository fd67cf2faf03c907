"""Concatenate the model's outputs for each batch into its output for the whole set."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from treadle.data.batch_ops import BatchAxisError, map_fields
from treadle.errors import ModelError
from treadle.metrics.chunks import unsqueeze_to, upcast_half
from treadle.nested import leaves, map_leaves, named_items

ARRAYS = (Tensor, np.ndarray)


class PerSample(list[Any]):
    """A list that is known to have an item for each sample."""


class Concatenator:
    """Collects a copy of each batch's output, already on the CPU, and concatenates them.

    It copies because an output may be a view of something far larger, or a buffer that the model
    reuses. While all outputs are single tensors with one row shape, they are appended to one block
    that becomes the result, which halves the peak memory.
    """

    def __init__(self) -> None:
        self._block = bytearray()
        self._form: tuple[Any, ...] | None = None
        self._parts: list[Any] = []
        self._rows: list[int] = []
        self._probe: tuple[Any, int] | None = None

    def add(self, value: Any, rows: int) -> None:
        """Add the output of a batch of `rows` samples."""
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
        self._parts.append(map_leaves(lambda tensor: tensor.detach().clone(), value))
        self._rows.append(rows)

    def _each(self) -> list[Any]:
        if self._parts or not self._rows:
            return self._parts
        return list(torch.from_numpy(self._whole()).split(self._rows))

    def _whole(self) -> Any:
        assert self._form is not None
        dtype, shape = self._form
        return np.ndarray((sum(self._rows), *shape), dtype, self._block)

    def ambiguous_batch_size(self) -> int:
        """Return the common batch size if the shapes leave the batch axis ambiguous, else 0."""
        rows = self._rows[0] if len(self._rows) > 1 and len(set(self._rows)) == 1 else 0
        if self._parts or self._form is None:
            return rows if rows and _is_ambiguous(self._parts[0], rows) else 0
        return rows if rows in self._form[1] else 0

    def add_probe(self, value: Any, rows: int) -> None:
        """Add the output of a batch of another size, used only to find the batch axis."""
        self._probe = value, rows

    def __len__(self) -> int:
        return len(self._rows)

    def join(self) -> Any:
        """Return the concatenated outputs."""
        try:
            if self._probe is not None:
                value, rows = self._probe
                return join_batches([*self._each(), value], [*self._rows, rows], slice(-1))
            return join_batches(self._parts, self._rows) if self._parts else self._whole()
        except BatchAxisError:
            raise ModelError(
                "The model's outputs have other keys, or another number of items, from one batch "
                "to the next. Give them one structure, or collect them in a callback's after_batch."
            ) from None


def join_batches(parts: Sequence[Any], rows: Sequence[int], real: slice = slice(None)) -> Any:
    """Concatenate nested outputs field by field. Tensors become NumPy arrays.

    Args:
        parts: A value for each batch.
        rows: The number of samples in each batch.
        real: The parts to concatenate. The others only help to find the batch axis.

    >>> join_batches([(torch.ones(2), ["a", "b"]), (torch.zeros(1), ["c"])], [2, 1])
    (array([1., 1., 0.], dtype=float32), ['a', 'b', 'c'])
    """
    first = parts[0]
    if isinstance(first, Tensor):
        return _join_tensors(parts, rows, real)
    if isinstance(first, np.ndarray):
        arrays = [np.atleast_1d(part) for part in parts]
        return np.concatenate(arrays[real], _batch_axis([a.shape for a in arrays], rows, real))
    if named_items(first) is None:
        if not isinstance(first, (tuple, list)):
            return None if first is None else list(parts[real])
        if _lists_samples(parts, rows):
            return map_leaves(_to_numpy, [item for part in parts[real] for item in part])
    joined = map_fields(lambda column: join_batches(column, rows, real), parts)
    return list(joined) if type(joined) is PerSample else joined


def _is_ambiguous(value: Any, rows: int) -> bool:
    """Return whether more than one axis or list in a batch's output could index its samples."""
    if isinstance(value, ARRAYS):
        first, later = (value.shape or (1,))[0], value.shape[1:]
        squeezed = rows == 1 and first > 1 and bool(later)
        return squeezed or (first % rows == 0 and rows in later) or later.count(rows) > 1
    if (named := named_items(value)) is not None:
        return any(_is_ambiguous(item, rows) for item in named.values())
    if not isinstance(value, (tuple, list)) or type(value) is PerSample:
        return False
    listed = len(value) == rows and type(value) in (tuple, list) and bool(leaves(value, ARRAYS))
    return listed or any(_is_ambiguous(item, rows) for item in value)


def _lists_samples(parts: Sequence[Any], rows: Sequence[int]) -> bool:
    """Return whether each part lists samples, as a detector's output does, and not fields."""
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
    """Return whether the parts are batches of sequences, each padded to its own length."""
    pairs = zip(parts, rows, strict=True)
    if any(part.ndim != parts[0].ndim or part.shape[:1] != (count,) for part, count in pairs):
        return False
    # An axis that always has the batch's size holds samples too, as in a table of similarities.
    sizes = [[part.shape[axis] for part in parts] for axis in range(1, parts[0].ndim)]
    varying = [size for size in sizes if len(set(size)) > 1]
    return bool(varying) and list(rows) not in varying


def _batch_axis(shapes: Sequence[Sequence[int]], rows: Sequence[int], real: slice) -> int:
    """Return 0 if axis 0 is a fixed multiple of the batch size, else an axis that equals it."""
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
    axis = _batch_axis([part.shape for part in ranked], rows, real)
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
