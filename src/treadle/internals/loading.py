"""The private attributes of `DataLoader` that treadle uses."""

import copy
from typing import Any

from torch.utils.data import DataLoader


def yields_collated(loader: Any) -> bool:
    """Return whether a loader, perhaps of a subclass, yields just what its `collate_fn` returns."""
    kind = type(loader)
    return kind.__iter__ is DataLoader.__iter__ and kind._get_iterator is DataLoader._get_iterator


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
