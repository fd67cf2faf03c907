"""Wrappers that tell a distributed strategy how data is spread across ranks."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Sharded:
    """Mark data as already sharded: each rank passes its own part, and treadle does not split it.

    `batch_size` is still the global batch size. In a single process the wrapper has no effect.

    Args:
        data: This rank's shard, in any form that `fit` accepts.

    Without the wrapper, arrays and map-style Datasets must be equal on all ranks, while a loader,
    stream or list may differ in its batches and their number. Predictions then come batch by batch,
    in the order of the ranks. A `DistributedSampler`'s padding is dropped, evaluation follows the
    data set's order, and a resume may change the world size if the global batch stays the same. A
    batch whose tensors differ in their first axis, such as a graph's, goes whole to one rank at a
    time, with a warning. A rank without rows runs a dummy batch that does not count.
    `trainer.explain()` says which case applied.

    Unwrapped data that differs between ranks but has many samples in common is refused, as an
    unseeded split. For a loader over a map-style Dataset, the indices of a `Subset` or
    `SubsetRandomSampler` are compared, and `8 * sqrt(n)` samples (at least 256) with their
    augmentation fixed. Unless a sampler covers a whole Dataset, so are each rank's first 131,072
    rows in the first epoch.

    >>> import torch
    >>> rank, world_size, x = 0, 2, torch.arange(10.0)
    >>> train = Sharded((x[rank::world_size], 2 * x[rank::world_size]))
    """

    data: Any


@dataclass(frozen=True)
class Replicated:
    """Mark data as replicated: every rank gets every batch in full."""

    data: Any


def unmarked(data: Any) -> Any:
    """Return the data inside `Sharded` or `Replicated`."""
    return unmarked(data.data) if isinstance(data, Sharded | Replicated) else data
