"""Read an IterableDataset in worker processes without duplicating its samples."""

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
    stream: IterableDataset[Any], workers: int, batch_size: int, name: str
) -> Iterator[Any]:
    """Yield a stream's samples. If it does not shard itself, only the first worker reads it."""
    # DataLoader shards a DataPipe itself.
    guard = None if workers == 1 or isinstance(stream, IterDataPipe) else _ShardingGuard(stream)
    loader = DataLoader(guard or stream, batch_size, num_workers=workers, collate_fn=list)
    for number, samples in enumerate(loader):
        if number == 0 and guard is not None and not guard.shards.is_set():
            warnings.warn(
                f"`{name}` does not ask which worker it is in, so every worker would yield every "
                f"sample. One of the {workers} reads it alone. To use them all, have its __iter__ "
                "shard the samples by the `id` of torch.utils.data.get_worker_info().",
                TreadleWarning,
                stacklevel=2,
            )
        yield from samples


class _ShardingGuard(IterableDataset[Any]):
    """Lets the other workers read only if the stream has asked worker 0 for its id."""

    def __init__(self, stream: IterableDataset[Any]) -> None:
        self._stream = stream
        self._known, self.shards = multiprocessing.Event(), multiprocessing.Event()

    def __iter__(self) -> Iterator[Any]:
        info: Any = get_worker_info()
        set_worker_info(_WatchedInfo(info, self._stream, self.shards))
        if info.id:
            self._known.wait()
            yield from iterate(self._stream) if self.shards.is_set() else ()
            return
        try:
            samples = iterate(self._stream)
            first = list(islice(samples, 1))
        finally:
            self._known.set()
        yield from first
        yield from samples


class _WatchedInfo:
    """A proxy for `WorkerInfo` that sets an event when its `id` is read."""

    def __init__(self, info: Any, dataset: Any, asked: Any) -> None:
        self._info, self.dataset, self._asked, self._seen = info, dataset, asked, False

    def __getattr__(self, name: str) -> Any:
        if name == "id" and not self._seen:  # Setting the event takes a lock, so do it once.
            self._seen = True
            self._asked.set()
        return getattr(self._info, name)
