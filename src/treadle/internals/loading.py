"""The private attributes of `DataLoader` and `from_pretrained` that treadle uses."""

import copy
from collections.abc import Iterator
from itertools import repeat, starmap
from typing import Any

import torch
from torch.utils.data import DataLoader


def yields_collated(loader: Any) -> bool:
    """Return whether a loader, perhaps of a subclass, yields just what its `collate_fn` returns."""
    kind = type(loader)
    return kind.__iter__ is DataLoader.__iter__ and kind._get_iterator is DataLoader._get_iterator


def iterate_without_profiling(loader: Any) -> Iterator[Any]:
    """Return `iter(loader)`, less the profiler's label on each batch if the profiler is off.

    The label takes a fifteenth of a small model's update.
    """
    batches: Any = iter(loader)
    if type(loader) is not DataLoader or loader.num_workers:
        return batches
    # Its `__next__` would also warn of a stream that is longer than it has claimed.
    if batches._IterableDataset_len_called is not None or torch._C._autograd._profiler_enabled():
        return batches
    return starmap(batches._next_data, repeat(()))


def fresh_copy(loader: Any, **attributes: Any) -> Any:
    """Return a shallow copy of a loader, with these attributes and without its workers."""
    twin = copy.copy(loader)
    vars(twin).update(attributes, _iterator=None)  # A loader refuses to have some of them set.
    return twin


def has_workers(loader: Any) -> bool:
    """Return whether a loader's persistent workers have been started."""
    return loader._iterator is not None


def stop_workers(loader: Any) -> None:
    """Release a loader's persistent workers, so that its next pass starts new ones."""
    loader._iterator = None


def is_from_pretrained(tensor: object) -> bool:
    """Return whether transformers read a tensor from a checkpoint, and did not initialize it."""
    return getattr(tensor, "_is_hf_initialized", False)
