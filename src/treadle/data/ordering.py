"""Check that a sampler keeps the order of its Dataset."""

from collections.abc import Iterator
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import BatchSampler, SequentialSampler

from treadle.errors import DataError


@dataclass(frozen=True)
class AscendingSampler:
    """Yields what a sampler or a batch sampler yields, and raises `refusal` if an index falls."""

    sampler: Any
    refusal: str

    def __iter__(self) -> Iterator[Any]:
        latest: Any = None
        for keys in self.sampler:
            indices = keys.tolist() if isinstance(keys, (Tensor, np.ndarray)) else keys
            for index in indices if isinstance(indices, (list, range)) else [indices]:
                # Other keys, such as names, have no order to keep.
                if isinstance(index, Integral) or (isinstance(index, Tensor) and not index.ndim):
                    if latest is not None and int(index) < latest:
                        raise DataError(self.refusal)
                    latest = int(index)
            yield keys


def has_known_order(sampler: Any) -> bool:
    """Return whether a sampler is sequential, or is the indices themselves."""
    if type(sampler) is BatchSampler:
        return has_known_order(sampler.sampler)
    listed = isinstance(sampler, (list, tuple, range, np.ndarray, Tensor))
    return listed or type(sampler) is SequentialSampler
