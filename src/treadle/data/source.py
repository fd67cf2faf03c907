"""The `Source` interface, its settings, and the order in which rows are batched."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Generator, Iterator
from contextlib import AbstractContextManager, closing, nullcontext
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor

from treadle.data.batch_ops import take
from treadle.data.columns import Columns
from treadle.data.counting import batch_length, count_samples
from treadle.data.model_inputs import Consumer
from treadle.errors import DataError
from treadle.protocols import Stateful
from treadle.randomness import derive_seed


@dataclass(frozen=True)
class Settings:
    """How a source makes its batches.

    Attributes:
        name: The argument's name in error messages, such as `train`.
        batch_size: `None` is the whole set.
        shuffle: Whether to reshuffle each epoch. Streams and batched data keep their own order.
        training: Whether this is training data, where a last batch of one joins the one before.
        seed: Seeds the order and all randomness in loading code.
        device: The device of the batches.
        dtype: The dtype that floating-point values are cast to.
        keep_float64: Whether to keep all float64 values, for a transform that casts them itself.
        window: How many of the latest batches `samples_in` may be asked about.
        exact: Returns the part of a batch that stays float64 in any case.
        unknown_roles: Whether it is unknown which parts of a batch are model inputs. If so, float64
            values that the cast would corrupt raise an error.
        on_columns: Called with the column names in a stream's first batch, if it has tables.
        skip_set_epoch: The `set_epoch_ids` of the training data, while a fit is using it.
        drop_last: Whether to leave out each epoch's last batch if it is incomplete.
        consumer: What the batches go to, if that is known.
    """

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
    on_columns: Callable[[Columns], None] | None = None
    skip_set_epoch: Collection[int] = ()
    drop_last: bool = False
    consumer: Consumer | None = None


class Source(Stateful, ABC):
    """A sequence of batches that can resume at any batch of any epoch.

    Attributes:
        batches: The number of batches in the current epoch; `None` if unknown.
        samples: The number of samples in one epoch; `None` if unknown.
        in_memory: Whether batches are made without running user code.
        ordered: Whether treadle chooses the rows of each batch.
        stacks: Whether a batch is known to be its samples stacked in order, so that concatenating
            two batches makes the larger batch. Non-numeric fields are lists.
        shuffled: Whether samples are known to come in a random order.
        free_size: Whether `batch_size` was `"auto"`, so that evaluation may enlarge it.
        columns: The column names of each table in the data, by its position there.
        set_epoch_ids: The ids of the loader, samplers and datasets whose `set_epoch` is called.
    """

    batches: int | None = None
    samples: int | None = None
    in_memory = False
    ordered = False
    stacks = False
    shuffled = False
    free_size = False
    columns: Columns = MappingProxyType({})
    set_epoch_ids: Collection[int] = ()

    @property
    def is_uniform(self) -> bool:
        """Whether the batches so far ran no user code, and differ only in values and sizes."""
        return self.in_memory

    @abstractmethod
    def epoch(self, epoch: int, start: int = 0) -> Generator[Any, None, None]:
        """Yield the batches of `epoch` on the device, starting at batch index `start`."""

    def once(self) -> Generator[Any, None, None]:
        """Yield every batch for an evaluation, without affecting the training order."""
        return self.epoch(0)

    def rows(self, epoch: int, batch: int) -> list[int] | None:
        """Return the dataset indices of a batch's samples, if they are known."""
        return None

    def peek(self) -> Any:
        """Return the first batch, or `None` if reading it might affect later reads."""
        with closing(self.once()) as batches:
            return next(batches)

    @abstractmethod
    def fingerprint(self) -> dict[str, Any]:
        """Return a JSON-serializable description, by which a resume detects changed data."""

    def chunks(self, light: bool = True) -> Iterator[Any]:
        """Yield all rows in order, in large batches. Only in-memory data yields any.

        With `light`, a wide array outside the last top-level item is left as `None`.
        """
        return iter(())

    def narrow(self, change: Callable[["Order"], "Order"]) -> None:
        """Read only the rows of `change(order)` from now on. It shards an `ordered` source."""
        raise NotImplementedError

    def samples_in(self, batch: Any) -> int | None:
        """Return the number of samples in a recent batch, or `None` if that is unknown."""
        return batch_length(batch) if self.in_memory else count_samples(batch)

    def resized(self, batch: Any, samples: int, count: int) -> Any:
        """Return a batch of `count` samples made from `batch`, which has `samples`. May raise."""
        return take(batch, [row % samples for row in range(count)], samples)

    def require_order(self, result: str, other_remedy: str) -> None:
        """Raise, now or while iterating, if the samples are not in dataset order.

        Args:
            result: What the caller returns for each sample, for the error message.
            other_remedy: Text appended to the message's remedy.
        """
        if self.shuffled:
            raise DataError(
                f"`data` is a loader that shuffles, so it is unknown which {result} is whose. "
                f"Pass one with shuffle=False, or its dataset{other_remedy}."
            )

    def counts(self, batch: Any) -> bool:
        """Return whether a recent batch is real, not a placeholder for a rank with no shard."""
        return True

    def pooled(self, take: Callable[..., None]) -> AbstractContextManager[Callable[..., None]]:
        """Return a context that yields a function to pass every rank's results to `take`."""
        return nullcontext(take)


class Order:
    """The row indices of each batch, as a pure function of the seed and the epoch."""

    def __init__(self, rows: int, settings: Settings) -> None:
        if rows == 0:
            raise DataError(f"`{settings.name}` is empty: it has 0 samples. Pass at least one.")
        self._settings = settings
        self.rows = rows
        self.size = min(settings.batch_size or rows, rows)
        self.batches = -(-rows // self.size)
        self._end = rows
        if settings.drop_last:
            if rows < (settings.batch_size or 0):
                raise no_full_batch(settings, rows)
            self.batches, self._end = rows // self.size, rows - rows % self.size
        elif settings.training and rows % self.size == 1:
            self.batches -= 1  # BatchNorm cannot train on one sample, so it joins the batch before.

    def of_epoch(self, epoch: int) -> Tensor:
        """Return all row indices in the order of `epoch`. Any that are dropped come last."""
        if not self._settings.shuffle:
            return torch.arange(self.rows, device="cpu")
        return self._permutation(self.rows, "order", epoch)

    def _permutation(self, count: int, purpose: str, epoch: int) -> Tensor:
        generator = torch.Generator().manual_seed(derive_seed(self._settings.seed, purpose, epoch))
        return torch.randperm(count, generator=generator, device="cpu")

    def of_batch(self, epoch: int, batch: int) -> list[int]:
        """Return the row indices of one batch of `epoch`."""
        return self.of_epoch(epoch)[self.edge(batch) : self.edge(batch + 1)].tolist()

    def edge(self, batch: int) -> int:
        """Return the offset in the epoch's order at which `batch` starts."""
        return batch * self.size if batch < self.batches else self._end

    def fingerprint(self) -> dict[str, Any]:
        """Return what the order depends on, other than the seed."""
        described = {"rows": self.rows, "batch size": self.size, "shuffle": self._settings.shuffle}
        return described | describe_dropping(self._settings)


def describe_dropping(settings: Settings) -> dict[str, Any]:
    """Return `drop_last` for a fingerprint, only if it is set: older runs have no such key."""
    return {"drop_last": True} if settings.drop_last else {}


def no_full_batch(settings: Settings, samples: int) -> DataError:
    """Return the error for data that `drop_last` would leave nothing of."""
    return DataError(
        f"`{settings.name}` has {samples} samples, fewer than batch_size={settings.batch_size}, so "
        "drop_last=True would drop them all. Lower batch_size, or leave drop_last out."
    )


class OrderedSource(Source):
    """A source whose rows treadle chooses. It stays sharded if the number of rows changes."""

    ordered = True
    order: Order
    _shard: Callable[[Order], Order] | None = None

    def narrow(self, change: Callable[[Order], Order]) -> None:
        self.order, self._shard = change(self.order), change

    def _set_order(self, rows: int, settings: Settings) -> None:
        order = self._make_order(rows, settings)
        self.order = order if self._shard is None else self._shard(order)

    def _make_order(self, rows: int, settings: Settings) -> Order:
        return Order(rows, settings)
