"""Split a batch into one shard for each rank."""

import dataclasses
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence
from torch.utils.data import BatchSampler

from treadle.data.arrays import imported_types
from treadle.data.batch_ops import lists_samples, take
from treadle.data.counting import ZippedCount, are_alike
from treadle.data.source import Order
from treadle.nested import leaves


@dataclass(frozen=True)
class Shard:
    """One rank's shard of every batch: `least` rows or more, or else none."""

    rank: int
    world_size: int
    least: int = 1

    def of(self, rows: int) -> tuple[slice, bool]:
        """Return the rows, and whether they count. A rank with none gets a dummy batch.

        >>> [Shard(rank, 3, least=2).of(5) for rank in range(3)]
        [(slice(0, 3, None), True), (slice(3, 5, None), True), (slice(0, 2, None), False)]
        """
        ranks = max(min(self.world_size, rows // self.least), 1)
        if self.rank >= ranks:
            return slice(0, min(self.least, rows)), False
        each, more = divmod(rows, ranks)
        start = self.rank * each + min(self.rank, more)
        return slice(start, start + each + (self.rank < more)), True


class ShardOrder(Order):
    """An order with only one rank's rows of each batch, so that no others are read."""

    def __init__(self, whole: Order, shard: Shard) -> None:
        self._whole = whole
        self.rows, self.batches = whole.rows, whole.batches
        self._last_edge = whole.edge(whole.batches - 1)
        self._usual, self._usual_counts = shard.of(whole.size)
        self._last, self._last_counts = shard.of(whole.edge(whole.batches) - self._last_edge)
        self.size = self._usual.stop - self._usual.start

    def counts(self, batch: int) -> bool:
        """Return whether the rows of batch number `batch` are real, and not a dummy batch."""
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


class UnpaddedBatches(BatchSampler):
    """A `DistributedSampler`'s batches, without the samples that it repeats as padding."""

    def __init__(self, batcher: Any, least: int) -> None:
        super().__init__(batcher.sampler, batcher.batch_size, batcher.drop_last)
        self._least = least

    def __iter__(self) -> Iterator[list[int]]:
        left = real_samples(self.sampler)
        for indices in super().__iter__():
            if left > 0:
                yield indices[:left] if left >= self._least else indices
            left -= len(indices)


def real_samples(sampler: Any) -> int:
    """Return how many of a `DistributedSampler`'s indices come before its padding."""
    return len(range(sampler.rank, len(sampler.dataset), sampler.num_replicas))


def can_cut(batch: Any, rows: int, outermost: bool = True) -> bool:
    """Return whether each part of a batch plainly holds the samples, or is a constant."""
    if isinstance(rows, ZippedCount):
        return all(map(can_cut, batch.values() if isinstance(batch, dict) else batch, rows.counts))
    if isinstance(batch, Tensor):
        return not batch.ndim or (batch.shape[0] == rows and batch.layout is torch.strided)
    if isinstance(batch, PackedSequence):
        return False
    if isinstance(batch, imported_types("torch_geometric.data", "Batch")):
        return getattr(batch, "num_graphs", None) == rows and _splits_again(batch)
    if type(batch) in (list, tuple) and not leaves(batch, (Tensor, Mapping)):  # Such as texts.
        return len(batch) == rows
    if isinstance(batch, tuple | list) and lists_samples(batch, rows, outermost):
        return are_alike(batch)
    if type(batch) is list and len(batch) == rows:  # Its items may be samples or fields.
        return False
    if dataclasses.is_dataclass(batch) and hasattr(batch, "__dict__"):
        batch = vars(batch)
    if isinstance(batch, Mapping | tuple | list):
        items = batch.values() if isinstance(batch, Mapping) else batch
        return all(can_cut(item, rows, False) for item in items)
    return isinstance(batch, str | int | float | None)


def may_be_time_first(batch: Any, rows: int, counted: bool) -> bool:
    """Return whether the shapes allow that the samples are on the second axis.

    `counted` says that `rows` is the number of samples collated, and not just the first axis.

    >>> ids, labels = torch.zeros(9, 4), torch.zeros(9)
    >>> may_be_time_first((ids, ids), 9, False), may_be_time_first((ids, labels), 9, False)
    (True, False)
    """
    if isinstance(rows, ZippedCount):
        members = batch.values() if isinstance(batch, dict) else batch
        pairs = zip(members, rows.counts, strict=True)
        return any(may_be_time_first(member, count, counted) for member, count in pairs)
    second = {tensor.shape[1:2] for tensor in leaves(batch) if tensor.ndim}
    return (rows,) in second or (not counted and len(second) == 1 and () not in second)


def cut(batch: Any, part: slice, rows: int) -> Any:
    """Return a part of a batch of so many `rows` that `can_cut`.

    >>> cut((torch.arange(3), {"text": ["a", "b", "c"]}), slice(1, 3), 3)
    (tensor([1, 2]), {'text': ['b', 'c']})
    """
    return take(batch, range(rows)[part], rows)


def _splits_again(graphs: Any) -> bool:
    """Return whether PyG can take a batch apart: not if keys were added to it after collating."""
    try:
        return set(type(graphs).from_data_list([graphs[0]]).keys()) == set(graphs.keys())
    except (RuntimeError, KeyError):
        return False
