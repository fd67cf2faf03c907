"""Wrappers that tell a distributed strategy how data is spread across ranks."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Sharded:
    """Mark data as already sharded: each rank passes its own part, and treadle does not split it.

    `batch_size` is still the global batch size. In a single process the wrapper has no effect.

    Args:
        data: This rank's shard, in any form that `fit` accepts.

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
