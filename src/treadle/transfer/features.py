"""The feature cache, and the row indices by which each batch finds its features."""

from collections.abc import Callable, Generator, Iterator
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from treadle.data import Source
from treadle.data.memory import MemorySource
from treadle.nested import leaves
from treadle.transfer.backbone_search import NoReuse, is_close, with_tensors
from treadle.transfer.chain import Dropped


class IndexedSource(Source):
    """Yields in-memory data unchanged, and calls `listener(batch, row indices)` for each batch."""

    in_memory = stacks = True

    def __init__(self, source: MemorySource, listener: Callable[[Any, Tensor], None]) -> None:
        self.source, self._listener = source, listener
        self.batches, self.samples = source.batches, source.samples
        self.columns, self.shuffled = source.columns, source.shuffled

    def epoch(self, epoch: int, start: int = 0) -> Generator[Any, None, None]:
        for batch, rows in _with_rows(self.source, epoch, start):
            self._listener(batch, rows)
            yield batch

    def rows(self, epoch: int, batch: int) -> list[int] | None:
        return self.source.rows(epoch, batch)

    def chunks(self, light: bool = True) -> Iterator[Any]:
        return self.source.chunks(light)

    def fingerprint(self) -> dict[str, Any]:
        return self.source.fingerprint()


def _with_rows(source: MemorySource, epoch: int, start: int) -> Iterator[tuple[Any, Tensor]]:
    order, rows = source.order, source.order.of_epoch(epoch)
    for at, batch in enumerate(source.epoch(epoch, start), start):
        yield batch, rows[order.edge(at) : order.edge(at + 1)]


class FeatureCache:
    """The output of `compute` for each row of `data`, in CPU memory.

    It is computed all at once, in the first epoch's batches, so that it rounds the same way
    wherever a fit is resumed.

    Args:
        kept: Which of the output's tensors to cache.
    """

    def __init__(self, data: MemorySource, compute: Callable[[Any], Any], kept: list[bool]) -> None:
        self._tables: list[Tensor | None] = []
        dropped = data.order.of_epoch(0)[data.order.edge(data.order.batches) :]  # By `drop_last`.
        rest = [(data.take(dropped), dropped)] if len(dropped) else []
        for batch, rows in chain(_with_rows(data, 0, 0), rest):
            output = compute(batch)
            tensors = leaves(output)
            if not self._tables:
                self._devices = [tensor.device for tensor in tensors]
                self._structure = with_tensors(output, [torch.empty(0)] * len(tensors))
                self._tables = [
                    t.new_empty((data.samples or 0, *t.shape[1:]), device="cpu") if keep else None
                    for t, keep in zip(tensors, kept, strict=True)
                ]
            for table, tensor in zip(self._tables, tensors, strict=True):
                if table is not None:
                    if tensor.shape != (len(rows), *table.shape[1:]):
                        raise NoReuse("the shape of a row's features varies from batch to batch")
                    table[rows] = tensor.cpu()
        self.size = sum(table.nbytes for table in self._tables if table is not None)

    def agree(self, rows: Tensor, output: Any, tolerance: float) -> bool:
        """Return whether the cached features of these rows equal `output`, up to rounding."""
        pairs = zip(leaves(output), self._tables, strict=True)
        kept = [tensor for tensor, table in pairs if table is not None]
        return is_close(self.of(rows), kept, tolerance)

    def of(self, rows: Tensor) -> Any:
        """Return the output for these rows."""
        tensors = [
            Dropped() if table is None else table.index_select(0, rows).to(device)
            for table, device in zip(self._tables, self._devices, strict=True)
        ]
        return with_tensors(self._structure, tensors)
