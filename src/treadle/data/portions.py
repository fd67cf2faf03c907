"""Which rows of a batch fall to one process."""

import copy
import dataclasses
from collections.abc import Mapping, MutableMapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from treadle.data.source import Order
from treadle.nested import leaves


@dataclass(frozen=True)
class Portion:
    """One process's part of every batch: `least` rows or more, or else none."""

    rank: int
    size: int
    least: int = 1

    def of(self, rows: int) -> tuple[slice, bool]:
        """Give the rows, and whether they count. A process with none gets a stand-in.

        >>> [Portion(rank, 3, least=2).of(5) for rank in range(3)]
        [(slice(0, 3, None), True), (slice(3, 5, None), True), (slice(0, 2, None), False)]
        """
        takers = max(min(self.size, rows // self.least), 1)
        if self.rank >= takers:
            return slice(0, min(self.least, rows)), False
        each, more = divmod(rows, takers)
        start = self.rank * each + min(self.rank, more)
        return slice(start, start + each + (self.rank < more)), True


class PortionOrder(Order):
    """An order with only one process's rows of each batch, so that no others are read."""

    def __init__(self, whole: Order, portion: Portion) -> None:
        self._whole = whole
        self.rows, self.batches = whole.rows, whole.batches
        self._last_edge = whole.edge(whole.batches - 1)
        self._usual, self._usual_counts = portion.of(whole.size)
        self._last, self._last_counts = portion.of(whole.rows - self._last_edge)
        self.size = self._usual.stop - self._usual.start

    def counts(self, batch: int) -> bool:
        """Tell whether the rows of batch number `batch` are no stand-in."""
        return self._last_counts if batch == self.batches - 1 else self._usual_counts

    def of_epoch(self, epoch: int) -> Tensor:
        rows = self._whole.of_epoch(epoch)
        usual = rows[: self._last_edge].view(-1, self._whole.size)[:, self._usual]
        return torch.cat([usual.flatten(), rows[self._last_edge :][self._last]])

    def edge(self, batch: int) -> int:
        if batch < self.batches:
            return batch * self.size
        return (self.batches - 1) * self.size + self._last.stop - self._last.start

    def fingerprint(self) -> dict[str, Any]:
        return self._whole.fingerprint()


def can_cut(batch: Any, rows: int) -> bool:
    """Tell whether everything in a batch has a row for each sample, or is a plain constant."""
    if isinstance(batch, Tensor):
        return not batch.ndim or (batch.shape[0] == rows and batch.layout is torch.strided)
    if isinstance(batch, PackedSequence):
        return False
    if _lists_samples(batch):
        return len(batch) == rows
    if dataclasses.is_dataclass(batch) and hasattr(batch, "__dict__"):
        batch = vars(batch)
    if isinstance(batch, Mapping | tuple | list):
        items = batch.values() if isinstance(batch, Mapping) else batch
        # A list of tensors may have one for each sample, whatever their sizes happen to be.
        return all(
            can_cut(item, rows) and not (type(item) is list and len(item) == rows and leaves(item))
            for item in items
        )
    return isinstance(batch, str | int | float | None)


def cut(batch: Any, rows: slice) -> Any:
    """Give some rows of a batch that `can_cut`.

    >>> cut((torch.arange(3), {"text": ["a", "b", "c"]}), slice(1, 3))
    (tensor([1, 2]), {'text': ['b', 'c']})
    """
    if _lists_samples(batch) or (isinstance(batch, Tensor) and batch.ndim):
        return batch[rows]
    if isinstance(batch, tuple | list):
        items = [cut(item, rows) for item in batch]
        return type(batch)(*items) if hasattr(batch, "_fields") else type(batch)(items)
    if isinstance(batch, Mapping):
        same = copy.copy(batch) if isinstance(batch, MutableMapping) else {}
        for key, item in batch.items():
            same[key] = cut(item, rows)
        return same
    if dataclasses.is_dataclass(batch):
        batch = copy.copy(batch)
        vars(batch).update(cut(vars(batch), rows))
    return batch


def _lists_samples(value: Any) -> bool:
    """Tell whether `value` is a list of raw samples, such as texts."""
    return type(value) in (list, tuple) and not any(
        isinstance(item, Tensor | Mapping) or leaves(item) for item in value
    )
