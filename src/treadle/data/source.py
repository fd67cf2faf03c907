"""What every source of batches offers, whatever the data behind it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import AbstractContextManager, closing, nullcontext
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from treadle.data.columns import Columns
from treadle.data.counting import count_samples
from treadle.data.rows import take
from treadle.errors import DataError
from treadle.nested import leaves
from treadle.protocols import Stateful
from treadle.randomness import derive_seed


@dataclass(frozen=True)
class Settings:
    """The arguments of `open_source`. A `batch_size` of `None` is the whole set."""

    name: str
    batch_size: int | None
    shuffle: bool
    training: bool
    seed: int
    device: torch.device
    dtype: torch.dtype
    keep_float64: bool = False
    window: int = 1
    exact: Callable[[Any], Any] | None = None
    unknown_roles: bool = False


class Source(Stateful, ABC):
    """Data as a series of batches that can be taken up again at any point.

    Attributes:
        batches: Batches in the current epoch; `None` if unknown.
        samples: Samples in one epoch; `None` if unknown.
        in_memory: Whether batches are made without running any of the user's code.
        ordered: Whether treadle chooses the rows of each batch.
        stacks: Whether a batch is known to be its samples stacked in order, so that two batches
            joined are the larger batch. What is not numeric is a list with an item for each.
        shuffled: Whether samples are known to come in a random order.
        free_size: Whether the user left the batch size to treadle.
        columns: The column names of each table in the data, by its place there.
    """

    batches: int | None = None
    samples: int | None = None
    in_memory = False
    ordered = False
    stacks = False
    shuffled = False
    free_size = False
    columns: Columns = MappingProxyType({})

    @abstractmethod
    def epoch(self, epoch: int, start: int = 0) -> Generator[Any, None, None]:
        """Yield the batches of `epoch` from number `start` on, on the device."""

    def once(self) -> Generator[Any, None, None]:
        """Yield every batch for an evaluation, without changing what training will see."""
        return self.epoch(0)

    def rows(self, epoch: int, batch: int) -> list[int] | None:
        """Give the data set's rows that make up a batch, in its order, if they are known."""
        return None

    def peek(self) -> Any:
        """Give the first batch, or `None` if reading it might change what is read later."""
        with closing(self.once()) as batches:
            return next(batches)

    @abstractmethod
    def fingerprint(self) -> dict[str, Any]:
        """Describe the data in JSON's types, so that a resume can tell other data from it."""

    def chunks(self, light: bool = True) -> Iterator[Any]:
        """Yield all rows in order, in large batches. Only in-memory data yields any.

        With `light`, a wide array outside the last top-level item is left as `None`.
        """
        return iter(())

    def narrow(self, change: Callable[["Order"], "Order"]) -> None:
        """From now on, read the rows that `change` makes of the order. For `ordered` sources."""
        raise NotImplementedError

    def samples_in(self, batch: Any) -> int | None:
        """Return the number of samples in a recent batch, or `None` if that is unknown."""
        return batch_length(batch) if self.in_memory else count_samples(batch)

    def resized(self, batch: Any, samples: int, count: int) -> Any:
        """Return a batch of `count` samples, like `batch` of `samples`. It may raise anything."""
        return take(batch, [row % samples for row in range(count)], samples)

    def require_order(self, result: str, other_remedy: str) -> None:
        """Refuse, now or as they come, samples out of order: each is to get a `result`."""
        if self.shuffled:
            raise DataError(
                f"`data` is a loader that shuffles, so nobody could tell which {result} is whose. "
                f"Pass one with shuffle=False, or its dataset{other_remedy}."
            )

    def counts(self, batch: Any) -> bool:
        """Tell whether a recent batch is real, and no stand-in for a process that has no share."""
        return True

    def pooled(self, take: Callable[..., None]) -> AbstractContextManager[Callable[..., None]]:
        """Give what to call with each batch's results, so that `take` gets those of all shares."""
        return nullcontext(take)


class Order:
    """Which rows make up each batch: a pure function of the seed and the epoch."""

    def __init__(self, rows: int, settings: Settings) -> None:
        if rows == 0:
            raise DataError(f"`{settings.name}` is empty: it has 0 samples. Pass at least one.")
        self._settings = settings
        self.rows = rows
        self.size = min(settings.batch_size or rows, rows)
        self.batches = -(-rows // self.size)
        # BatchNorm cannot train on one sample, so a lone last one joins the batch before it.
        if settings.training and rows % self.size == 1:
            self.batches -= 1

    def of_epoch(self, epoch: int) -> Tensor:
        """Give every row number, in the order of `epoch`."""
        if not self._settings.shuffle:
            return torch.arange(self.rows, device="cpu")
        generator = torch.Generator().manual_seed(derive_seed(self._settings.seed, "order", epoch))
        return torch.randperm(self.rows, generator=generator, device="cpu")

    def of_batch(self, epoch: int, batch: int) -> list[int]:
        """Give the row numbers of one batch of `epoch`."""
        return self.of_epoch(epoch)[self.edge(batch) : self.edge(batch + 1)].tolist()

    def edge(self, batch: int) -> int:
        """Give the place in the order at which batch number `batch` begins."""
        return batch * self.size if batch < self.batches else self.rows

    def fingerprint(self) -> dict[str, Any]:
        """Describe what the order depends on, the seed aside."""
        return {"rows": self.rows, "batch size": self.size, "shuffle": self._settings.shuffle}


def batch_length(batch: Any) -> int:
    """Count the samples in a batch: the leading size of its first tensor that has one.

    >>> batch_length(({"ids": torch.zeros(5, 3)}, torch.zeros(5)))
    5
    """
    first = batch[0] if type(batch) is tuple and batch else batch
    if isinstance(first, Tensor) and first.ndim:
        return first.shape[0]
    for leaf in leaves(batch, (Tensor, PackedSequence)):
        if isinstance(leaf, PackedSequence):
            order = leaf.sorted_indices
            return int(leaf.batch_sizes[0]) if order is None else order.shape[0]
        if leaf.ndim:
            return leaf.shape[0]
    # Raw samples, such as texts that the model tokenises itself.
    if isinstance(first, Mapping):
        first = next(iter(first.values()), None)
    if isinstance(first, (list, tuple)):
        return len(first)
    raise DataError(
        f"Cannot count the samples in a batch of type {type(batch).__name__}: it holds no tensor "
        "with a batch dimension. Yield tensors or arrays, alone or in tuples or dicts."
    )
