"""Stored features, and the row numbers by which a batch finds its own."""

from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from typing import Any

import torch
from torch import Tensor

from treadle.data import Source
from treadle.nested import leaves
from treadle.transfer.backbone_search import NoReuse, is_close, with_tensors
from treadle.transfer.chain import Dropped


class Numbered(Source):
    """In-memory data, unchanged, which tells `listener` the row numbers of each batch.

    Args:
        numbers: The row numbers, batched and shuffled as `source` is.
    """

    def __init__(
        self, source: Source, numbers: Source, listener: Callable[[Any, Tensor], None]
    ) -> None:
        self.source = source
        self.numbers = numbers
        self._listener = listener
        self.batches, self.samples, self.columns = source.batches, source.samples, source.columns
        self.in_memory, self.shuffled = source.in_memory, source.shuffled
        self.stacks = source.stacks

    def epoch(self, epoch: int, start: int = 0) -> Generator[Any, None, None]:
        with closing(self.source.epoch(epoch, start)) as batches:
            for batch, rows in zip(batches, self.numbers.epoch(epoch, start), strict=True):
                self._listener(batch, rows)
                yield batch

    def rows(self, epoch: int, batch: int) -> list[int] | None:
        return self.source.rows(epoch, batch)

    def chunks(self, light: bool = True) -> Iterator[Any]:
        return self.source.chunks(light)

    def fingerprint(self) -> dict[str, Any]:
        return self.source.fingerprint()


class Features:
    """What `compute` gives for each row of `data`, in the host's memory.

    They are computed all at once, in the batches of the first epoch. So they round the same way
    wherever a fit is resumed.

    Args:
        kept: Which of the output's tensors to store.
    """

    def __init__(self, data: Numbered, compute: Callable[[Any], Any], kept: list[bool]) -> None:
        self._tables: list[Tensor | None] = []
        for batch, rows in zip(data.source.once(), data.numbers.once(), strict=True):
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
                    table[rows.cpu()] = tensor.cpu()
        self.size = sum(table.nbytes for table in self._tables if table is not None)

    def agree(self, rows: Tensor, output: Any, tolerance: float) -> bool:
        """Return whether what is stored for these rows is `output`, but for rounding."""
        pairs = zip(leaves(output), self._tables, strict=True)
        kept = [tensor for tensor, table in pairs if table is not None]
        return is_close(self.of(rows), kept, tolerance)

    def of(self, rows: Tensor) -> Any:
        """Return the output for these rows."""
        index = rows.cpu()
        tensors = [
            Dropped() if table is None else table.index_select(0, index).to(device)
            for table, device in zip(self._tables, self._devices, strict=True)
        ]
        return with_tensors(self._structure, tensors)
