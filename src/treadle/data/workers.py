"""Read a stream in worker processes, so that each of its samples comes once."""

import multiprocessing
import warnings
from collections.abc import Iterator
from itertools import islice
from typing import Any

from torch.utils.data import DataLoader, IterableDataset, IterDataPipe, get_worker_info

from treadle.data.streams import iterate
from treadle.errors import TreadleWarning
from treadle.internals import set_worker_info


def read_in_workers(
    stream: IterableDataset[Any], workers: int, batch_size: int, name: str, once: bool
) -> Iterator[Any]:
    """Yield a stream's samples, which the workers take turns to send in parcels of this size.

    With `once`, a stream that does not share itself out is left to the first worker.
    """
    # The loader itself shares out a data pipe.
    guard = (
        _ShardingGuard(stream)
        if once and workers > 1 and not isinstance(stream, IterDataPipe)
        else None
    )
    loader = DataLoader(guard or stream, batch_size, num_workers=workers, collate_fn=list)
    for number, samples in enumerate(loader):
        if number == 0 and guard is not None and not guard.shares.is_set():
            warnings.warn(
                f"`{name}` does not ask which worker it is in, so every worker would yield every "
                f"sample. One of the {workers} reads it alone. To use them all, have its __iter__ "
                "choose samples by the `id` of torch.utils.data.get_worker_info().",
                TreadleWarning,
                stacklevel=2,
            )
        yield from samples


class _ShardingGuard(IterableDataset[Any]):
    """Starts the other workers only if the stream has asked the first one for its number."""

    def __init__(self, stream: IterableDataset[Any]) -> None:
        self._stream = stream
        self._known, self.shares = multiprocessing.Event(), multiprocessing.Event()

    def __iter__(self) -> Iterator[Any]:
        info: Any = get_worker_info()
        set_worker_info(_WatchedInfo(info, self._stream, self.shares))
        if info.id:
            self._known.wait()
            yield from iterate(self._stream) if self.shares.is_set() else ()
            return
        try:
            samples = iterate(self._stream)
            first = list(islice(samples, 1))
        finally:
            self._known.set()
        yield from first
        yield from samples


class _WatchedInfo:
    """Stands in for what `get_worker_info` gives, and sets an event when its `id` is read."""

    def __init__(self, info: Any, dataset: Any, asked: Any) -> None:
        self._info, self.dataset, self._asked = info, dataset, asked
        self._first = True

    def __getattr__(self, name: str) -> Any:
        if name == "id" and self._first:
            self._first = False
            self._asked.set()
        return getattr(self._info, name)
