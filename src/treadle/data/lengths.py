"""Group samples of similar length into batches, so that less of each batch is padding."""

from collections.abc import Mapping, Sized
from contextlib import ExitStack
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor

from treadle.data.arrow import is_arrow_dataset, read_column
from treadle.data.fingerprints import digest, private_generators, shallow_copy
from treadle.data.source import Order, Settings
from treadle.errors import DataError, SettingError
from treadle.generators import get_state, set_state
from treadle.randomness import seeded

# More batches in a pool leave less padding, and less variety in which samples meet.
POOL_BATCHES = 50
DEFAULT_KEY = "input_ids"


class GroupedOrder(Order):
    """Shuffles the rows, sorts each pool of them by length, and shuffles the resulting batches.

    An incomplete last batch is not part of any pool, so `drop_last` drops rows of any length.
    """

    def __init__(self, lengths: Tensor, settings: Settings) -> None:
        super().__init__(len(lengths), settings)
        self._lengths = lengths

    def of_epoch(self, epoch: int) -> Tensor:
        rows, full = super().of_epoch(epoch), self.rows // self.size
        full -= self.edge(self.batches) - self.edge(self.batches - 1) > self.size
        if not full:
            return rows
        # Two pools or more, so that a small set's batches also change between epochs.
        pool = self.size * min(POOL_BATCHES, max(full // 2, 2))
        pools = rows[: full * self.size].split(pool)
        ranked = [each[self._lengths[each].argsort(stable=True, descending=True)] for each in pools]
        batches = torch.cat(ranked).view(full, self.size)
        if self._settings.shuffle:
            batches = batches[self._permutation(full, "batch order", epoch)]
            # The longest comes first, so that a lack of memory shows in the first update.
            batches = batches.roll(-int(self._lengths[batches[:, 0]].argmax()), 0)
        return torch.cat([batches.flatten(), rows[full * self.size :]])

    def fingerprint(self) -> dict[str, Any]:
        return super().fingerprint() | {"group_by_length": digest(self._lengths)}


def are_lengths(by: Any) -> bool:
    """Return whether a `group_by_length` value is the lengths themselves."""
    return isinstance(by, Sized) and not isinstance(by, str) and not callable(by)


def check_grouping(by: Any, rows: int) -> None:
    """Raise unless `by` is a valid `group_by_length` for a Dataset of so many rows."""
    if by is True or isinstance(by, str) or callable(by):
        return
    if np.shape(by) != (rows,) or np.asarray(by).dtype.kind not in "iuf":
        raise SettingError(
            f"group_by_length={by!r:.60} must be True, a key of the samples, a function of a "
            f"sample, or a length for each of the {rows} samples."
        )


def read_lengths(dataset: Any, by: Any, settings: Settings) -> Tensor:
    """Return the length of each sample. Outside an Arrow table, every sample is loaded for it."""
    check_grouping(by, len(dataset))
    key = DEFAULT_KEY if by is True else by
    lengths = by if are_lengths(by) else None
    if isinstance(key, str) and is_arrow_dataset(dataset) and key in dataset.column_names:
        lengths = read_column(dataset, key, lengths=True)
    if lengths is None:
        with ExitStack() as undo, seeded(0, settings.device):  # The same on all ranks and resumes.
            for generator in private_generators([dataset]):
                undo.callback(set_state, generator, get_state(generator))
            clone = shallow_copy(dataset)
            lengths = [_length(clone[row], by, settings.name) for row in range(len(dataset))]
    return torch.from_numpy(np.asarray(lengths).astype(np.float64))


def _length(sample: Any, by: Any, name: str) -> float:
    if sample is None:  # The collate function is to drop it.
        return 0
    value = sample
    if callable(by):
        value = by(sample)
    elif isinstance(sample, Mapping) or isinstance(by, str):
        value = sample.get(DEFAULT_KEY if by is True else by) if hasattr(sample, "get") else None
    elif isinstance(sample, tuple):
        value = sample[0]
    is_number = isinstance(value, Real) or getattr(value, "ndim", None) == 0
    if is_number and by is not True:
        return float(value)
    if is_number or not isinstance(value, Sized) or isinstance(value, Mapping):
        found = f"the keys {list(sample)}" if isinstance(sample, Mapping) else f"{sample!r:.60}"
        raise DataError(
            f"group_by_length={by!r:.60} finds no length in a sample of `{name}`, which has "
            f"{found}. Pass the key of its sequence, or a function that returns its length."
        )
    return len(value)
