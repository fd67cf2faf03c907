"""Count the samples in a batch, and tell a list of samples from a list of fields."""

import math
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence, Sized
from dataclasses import dataclass
from itertools import takewhile
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from treadle.data.arrays import imported_types
from treadle.errors import DataError
from treadle.nested import leaves, named_items

ARRAYS = (Tensor, np.ndarray)


class CollatedBatch(NamedTuple):
    """A batch, with what was observed while collating it.

    Attributes:
        samples: The number of samples passed to the collate function, if known.
        unstacked: Whether the batch holds the samples' own tensors, not stacked copies.
    """

    batch: Any
    samples: int | None = None
    unstacked: bool = False

    @property
    def is_empty(self) -> bool:
        """Whether the batch is `None`, or a collate function's container of `None`s."""
        if self.samples is None or type(self.batch) not in (tuple, list, dict):
            return self.batch is None
        items = self.batch.values() if type(self.batch) is dict else self.batch
        return all(item is None for item in items)


@dataclass(frozen=True)
class CountingCollate:
    """A collate function that also counts its samples, leaving out those that are `None`."""

    collate: Callable[[Any], Any]

    def __call__(self, samples: Any) -> CollatedBatch:
        if type(samples) is not list:  # A Dataset's `__getitems__` may return anything.
            return CollatedBatch(self.collate(samples))
        present = [each for each in samples if each is not None]
        own = leaves(present[:1], ARRAYS)
        batch = self.collate(samples)
        unstacked = not set(map(id, own)).isdisjoint(map(id, leaves(batch, ARRAYS)))
        return CollatedBatch(batch, len(present), unstacked)


class ZippedCount(int):
    """The samples in a batch from several loaders, with the `counts` of each.

    The loss has a mean for each loader, so parts of the batch add up to it only if they keep its
    `proportions`. It is therefore split into `units`, the most such parts that it has.

    >>> count = ZippedCount([4, 12])
    >>> count, count.units, count.proportions
    (16, 4, [1, 3])
    """

    counts: list[int]
    units: int
    proportions: list[int]

    def __new__(cls, counts: Sequence[int]) -> "ZippedCount":
        self = super().__new__(cls, sum(counts))
        self.counts, self.units = list(counts), math.gcd(*counts)
        self.proportions = [each // self.units for each in counts]
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return ZippedCount, (self.counts,)


def check_proportions(samples: Iterable[int | None]) -> None:
    """Raise if batches from several loaders differ in proportions, so that no weights fit all."""
    counts: list[Any] = list(takewhile(lambda each: isinstance(each, ZippedCount), samples))
    if any(each.proportions != counts[0].proportions for each in counts):
        raise DataError(
            f"The loaders gave batches of {[each.counts for each in counts]} samples to one "
            "update. They are out of proportion, so gradient accumulation cannot equal the large "
            "batch. Set drop_last=True, or weight each batch yourself: td.Output(loss, weight=...)."
        )


def units_in(samples: int) -> int:
    """Return how many parts a batch of so many samples can be split into."""
    return samples.units if isinstance(samples, ZippedCount) else samples


def samples_of(units: int, whole: int) -> int:
    """Return the samples in some of the units of a batch that has `whole` samples."""
    if isinstance(whole, ZippedCount):
        return ZippedCount([units * each for each in whole.proportions])
    return units


class SampleCounts:
    """The sample counts of the latest `size` batches, looked up by identity."""

    def __init__(self, size: int) -> None:
        self._entries: deque[tuple[Any, int | None]] = deque(maxlen=size)

    def add(self, batch: Any, count: int | None) -> None:
        """Record a batch's count, dropping the oldest."""
        self._entries.append((batch, count))

    def get(self, batch: Any) -> int | None:
        """Return the count recorded for `batch`, or `None`."""
        for each, count in reversed(self._entries):
            if each is batch:
                return count
        return None


def count_samples(batch: Any, collated: int | None = None) -> int | None:
    """Return the number of samples in a batch, or `None` if that is ambiguous.

    Args:
        batch: Tensors, lists with an item for each sample and objects with a `len`, alone or in
            tuples and dicts.
        collated: The number of samples passed to the collate function. It is returned unless every
            part of the batch shows that the function dropped or added some.

    >>> import torch
    >>> images = [torch.zeros(3, 8, 8), torch.zeros(3, 4, 6)]
    >>> count_samples((images, [{"boxes": torch.zeros(5, 4)}, {"boxes": torch.zeros(1, 4)}]))
    2
    >>> graphs = {"nodes": torch.zeros(9, 4), "labels": torch.zeros(2)}
    >>> count_samples(graphs), count_samples(graphs, collated=2)
    (None, 2)
    """
    if type(batch) is tuple and set(map(type, batch)) == {Tensor}:
        lengths = {each.shape[0] for each in batch if each.ndim}  # The usual batch, quickly.
        if len(lengths) == 1 and (collated is None or collated in lengths):
            return lengths.pop()
    sequence = type(batch) in (tuple, list)
    counts = _shared_counts(batch) if sequence else _possible_counts(batch)
    if counts is None and sequence and all(isinstance(item, str) for item in batch):
        counts = {len(batch)}
    if counts is None or len(counts) != 1:
        return collated
    (count,) = counts
    if collated is None or count == collated:
        return count
    tensors = [each for each in leaves(batch) if each.ndim]
    time_major = tensors and all(each.shape[1:2] == (collated,) for each in tensors)
    listed = sequence and len(batch) == collated and are_alike(batch)
    return collated if time_major or listed else count


def normalize_batch(collated: CollatedBatch) -> Any:
    """Return the batch with its fields in a tuple, and a sequence of samples as a list.

    A model gets a tuple as separate arguments and a list as one. Collate functions use either type
    for either meaning, so this normalizes the batch itself and its first item, the inputs.

    >>> import torch
    >>> ragged, labels = (torch.zeros(5), torch.zeros(3)), torch.zeros(2)
    >>> batch = normalize_batch(CollatedBatch([ragged, labels]))
    >>> type(batch), type(batch[0])
    (<class 'tuple'>, <class 'list'>)
    """
    batch = collated.batch
    if type(batch) not in (tuple, list) or not batch:
        return batch
    if type(batch) is list and len(batch) == collated.samples and are_alike(batch):
        fields = _shared_counts(batch) or set()
        if collated.unstacked or not any(count <= len(batch) for count in fields):
            return batch
    inputs, *others = batch
    if isinstance(inputs, str) and all(isinstance(item, str) for item in others):
        return list(batch)
    if type(inputs) not in (tuple, list) or not leaves(inputs, ARRAYS):
        return tuple(batch)
    count = count_samples(batch, collated.samples)

    def lists_samples(item: Any) -> bool:
        return type(item) in (tuple, list) and len(item) == count

    def lists_fields(item: Any) -> bool:
        return count in (_shared_counts(item) or ())

    listed = lists_samples(inputs)
    if listed == lists_fields(inputs):
        zipped = any(lists_samples(item) and not lists_fields(item) for item in others)
        # torch's default collate makes lists of all tuples, the batch included.
        listed = collated.unstacked or zipped or (type(inputs) is list and type(batch) is tuple)
    if not listed:
        return tuple(inputs), *others
    if type(inputs) is tuple:  # As `zip(*samples)` returns them.
        others = [list(item) if lists_samples(item) else item for item in others]
    return list(inputs), *others


def are_alike(items: Any) -> bool:
    """Return whether items have one structure and one type, as samples do."""
    forms = {(type(item), *((t.dtype, t.ndim) for t in leaves(item))) for item in items}
    return len(forms) == 1


def _possible_counts(value: Any) -> set[int] | None:
    """Return the sample counts that `value` is consistent with. `None` means any."""
    if isinstance(value, ARRAYS):
        return {len(value)} if value.ndim else None
    if isinstance(value, PackedSequence):
        return {int(value.batch_sizes[0])}
    if isinstance(value, (tuple, list)):
        if hasattr(value, "_fields"):
            return _shared_counts(value)
        # Its items are either the samples, or fields that each hold all of the samples.
        return {len(value), *(_shared_counts(value) or ())} if value else None
    if isinstance(value, imported_types("torch_geometric.data", "Batch")):
        return {value.num_graphs} if hasattr(value, "num_graphs") else None
    # The length of a container counts its fields, not its samples.
    if isinstance(value, Sized) and not hasattr(value, "keys"):
        return None if isinstance(value, (str, bytes, set, frozenset)) else {len(value)}
    named = named_items(value)
    return None if named is None else _shared_counts(named.values())


def _shared_counts(fields: Any) -> set[int] | None:
    found = [counts for counts in map(_possible_counts, fields) if counts is not None]
    return set.intersection(*found) if found else None


def batch_length(batch: Any) -> int:
    """Return the leading size of a batch's first tensor. Use it on batches known to be stacked.

    >>> import torch
    >>> batch_length(({"ids": torch.zeros(5, 3)}, torch.zeros(5)))
    5
    """
    first = batch[0] if type(batch) is tuple and batch else batch
    if isinstance(first, Tensor) and first.ndim:
        return first.shape[0]
    for leaf in leaves(batch, (Tensor, PackedSequence)):
        if isinstance(leaf, PackedSequence):
            order = leaf.sorted_indices
            return int(leaf.batch_sizes[0]) if order is None else order.shape[0]
        if leaf.ndim:
            return leaf.shape[0]
    # Raw samples, such as texts that the model tokenizes itself.
    if isinstance(first, Mapping):
        first = next(iter(first.values()), None)
    if isinstance(first, (list, tuple)):
        return len(first)
    raise DataError(
        f"Cannot count the samples in a batch of type {type(batch).__name__}: it holds no tensor "
        "with a batch dimension. Yield tensors or arrays, alone or in tuples or dicts."
    )
