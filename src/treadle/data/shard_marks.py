"""Say how data is to be shared out among processes."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Sharded:
    """Data of which each process was given its own part. In one process it is just the data.

    `batch_size` is still that of all processes together.

    >>> import torch
    >>> rank, processes, x = 0, 2, torch.arange(10.0)
    >>> train = Sharded((x[rank::processes], 2 * x[rank::processes]))
    """

    data: Any


@dataclass(frozen=True)
class Everywhere:
    """Data of which every process is to see every batch whole."""

    data: Any


def unmarked(data: Any) -> Any:
    """Give the data inside `Sharded` or `Everywhere`."""
    return unmarked(data.data) if isinstance(data, Sharded | Everywhere) else data
