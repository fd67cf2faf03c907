"""What treadle needs to know of `DataLoader`'s insides."""

import copy
from typing import Any

from torch.utils.data import DataLoader


def yields_collated(loader: Any) -> bool:
    """Return whether a loader, perhaps of a subclass, yields just what its `collate_fn` returns."""
    kind = type(loader)
    return kind.__iter__ is DataLoader.__iter__ and kind._get_iterator is DataLoader._get_iterator


def fresh_copy(loader: Any) -> Any:
    """Return a shallow copy of a loader that does not share its persistent workers."""
    twin = copy.copy(loader)
    twin._iterator = None
    return twin
