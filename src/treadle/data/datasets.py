"""Batch a map-style Dataset or an IterableDataset, in this process or in workers."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass
from functools import partial
from itertools import islice
from types import NoneType
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset, default_collate

from treadle.data.arrays import from_numpy, imported_types, is_numbers
from treadle.data.counting import ARRAYS, CollatedBatch, CountingCollate
from treadle.data.fingerprints import describe_content
from treadle.data.lengths import GroupedOrder, check_grouping, read_lengths
from treadle.data.source import Order, OrderedSource, Settings, describe_dropping, no_full_batch
from treadle.data.streams import Opened, StreamSource, iterate, iterate_with_rng
from treadle.data.tables import NUMERIC_KINDS
from treadle.data.workers import read_in_workers
from treadle.errors import DataError, SettingError
from treadle.nested import leaves
from treadle.randomness import RandomStream, derive_seed

DEFAULT_BATCH_SIZE = 64
# Returns the batch of the samples at some indices.
Read = Callable[[Sequence[Any]], CollatedBatch]


@dataclass(frozen=True)
class Batches:
    """A Dataset with DataLoader-like options. The batch size and shuffling come from `fit`.

    Unlike a DataLoader, a map-style Dataset in `Batches` resumes mid-epoch without replaying, and
    its batches do not depend on the number of workers.

    Args:
        dataset: A map-style Dataset, an IterableDataset (torch's or Hugging Face's), or a list of
            samples.
        collate: Turns a list of samples into a batch, like `collate_fn`. By default they are
            stacked. A batch for which it returns `None` is skipped.
        workers: The number of worker processes, like `num_workers`; 0 loads in this process.
        batch_sampler: Yields each batch's indices, replacing the batch size and shuffling.
        group_by_length: Train on batches of samples of similar length, which need less padding.
            `True` measures a sample's `input_ids`, or its first item, or itself. Or pass the key of
            a sequence or of a length, a function of a sample, or the lengths of all samples.
            Evaluation and prediction keep the Dataset's order.

    Default stacking keeps tuples and dicts, takes a list of numbers for one row, and leaves strings
    in a list. A Dataset's `__getitems__` is used if it has one. An `IterableDataset` that has not
    read `get_worker_info().id` by its first sample is read by one worker only, with a warning.

    Grouping loads every sample once when a fit starts, unless the lengths are given or can be read
    from an Arrow table. Each epoch shuffles the samples, sorts pools of up to 50 batches, and
    shuffles the batches, with the longest first so that a lack of memory shows at once. With
    `shuffle=False` the pools are only sorted. The batches follow from the seed, the epoch and
    `batch_size`, at any world size. Under accumulation each micro-batch is grouped by itself.

    >>> import torch
    >>> from torch.nn.utils.rnn import pad_sequence
    >>> texts = [torch.ones(length) for length in (2, 5, 3)]
    >>> train = Batches(texts, collate=lambda samples: pad_sequence(samples, batch_first=True))
    >>> grouped = Batches(texts, train.collate, group_by_length=True)
    """

    dataset: Any
    collate: Callable[[list[Any]], Any] | None = None
    workers: int = 0
    batch_sampler: Iterable[Sequence[Any]] | None = None
    group_by_length: Any = False

    @property
    def is_grouped(self) -> bool:
        """Whether training batches are grouped by length."""
        return self.group_by_length is not False and self.group_by_length is not None

    def __post_init__(self) -> None:
        check_not_splits(self.dataset, "dataset")
        if not (is_map_style(self.dataset) or isinstance(self.dataset, IterableDataset)):
            raise DataError(
                f"td.Batches needs a Dataset, but got a {type(self.dataset).__name__}. Pass an "
                "IterableDataset, or an object with __len__ and __getitem__."
            )
        if type(self.workers) is not int or self.workers < 0:
            raise SettingError(f"workers={self.workers!r} must be a whole number, 0 or more.")
        if self.collate is not None and not callable(self.collate):
            raise SettingError(f"collate={self.collate!r} must be a function of a list of samples.")
        if self.batch_sampler is not None and isinstance(self.dataset, IterableDataset):
            raise SettingError("An IterableDataset has no indices to sample. Drop batch_sampler.")
        if self.is_grouped:
            if self.batch_sampler is not None or isinstance(self.dataset, IterableDataset):
                raise SettingError(
                    "group_by_length chooses the samples of each batch, which a batch_sampler or "
                    "an IterableDataset does itself. Pass a map-style Dataset and no batch_sampler."
                )
            check_grouping(self.group_by_length, len(self.dataset))


class DatasetSource(StreamSource, OrderedSource):
    """A map-style Dataset. Each batch has its own seed, so a resume can jump to any batch."""

    kind = "Dataset"

    def __init__(self, data: Batches, settings: Settings) -> None:
        self._data = data
        self._set_order(len(data.dataset), settings)
        super().__init__(data, settings)
        self._read = self._reader()
        self.stacks = data.collate is None and fetches_singly(data.dataset)
        self.ordered = data.batch_sampler is None
        if self.ordered:
            self.samples, self.shuffled = self.order.rows, settings.shuffle

    def _make_order(self, rows: int, settings: Settings) -> Order:
        data = self._data
        if not (data.is_grouped and settings.training and rows):
            return Order(rows, settings)
        return GroupedOrder(read_lengths(data.dataset, data.group_by_length, settings), settings)

    def _reader(self) -> Read:
        return partial(read_batch, self._data.dataset, self._data.collate or stack_samples)

    def fingerprint(self) -> dict[str, Any]:
        content = describe_content(self._data.dataset, self._settings)
        if self._data.batch_sampler is None:
            return {"kind": self.kind, **self.order.fingerprint(), **content}
        return {**super().fingerprint(), "rows": self.order.rows, **content}

    def rows(self, epoch: int, batch: int) -> list[int] | None:
        own = self._data.batch_sampler or self._data.collate  # A collate may sort its samples.
        return None if own else self.order.of_batch(epoch, batch)

    def _repeat_first_sample(self, count: int) -> Any:
        return self._fetcher(self._random)[0, [0] * count]

    def _fetcher(self, random: RandomStream) -> "_BatchFetcher":
        return _BatchFetcher(self._data.dataset, self._read, random)

    def _count_batches(self) -> int | None:
        sampler = self._data.batch_sampler
        if sampler is None:
            return self.order.batches
        return len(sampler) if isinstance(sampler, Sized) else None

    def _set_epoch(self, epoch: int) -> None:
        super()._set_epoch(epoch)
        if self.ordered and (rows := len(self._data.dataset)) != self.order.rows:
            self._set_order(rows, self._settings)
            self.samples = rows

    def _skip(self) -> None:
        if self._shard is not None:  # This rank would get a batch ahead of the others.
            raise DataError(
                f"The collate function of `{self._settings.name}` returned None for one rank's "
                "shard of a batch. Pass a DataLoader without a DistributedSampler, so that all "
                "ranks skip the same batches."
            )
        super()._skip()

    def _latest_digest(self) -> None:
        return None  # A batch follows from its seed, so there is nothing to compare.

    def _open(self, epoch: int, start: int) -> Opened:
        # The Dataset's own RNGs need a replay, unless their state in this process is current.
        as_left = (epoch, start) == (self._epoch, self._taken)
        in_place = as_left and not self._data.workers and self._data.batch_sampler is None
        first = 0 if self._generators[self._num_sampler_generators :] and not in_place else start
        made = first and first + len(self._skipped)
        self._start_epoch(epoch)
        jobs = (
            (derive_seed(self._settings.seed, "batch", epoch, number), indices)
            for number, indices in enumerate(self._indices(epoch, made), made)
        )
        if not self._data.workers:
            return map(self._fetcher(self._random).__getitem__, jobs), start - first
        # A worker must not touch the accelerator's RNG.
        fetcher = self._fetcher(RandomStream(0))
        workers = self._data.workers
        loader = DataLoader(fetcher, None, sampler=jobs, num_workers=workers, collate_fn=_as_is)
        return iter(loader), start - first

    def _indices(self, epoch: int, start: int) -> Iterator[Sequence[Any]]:
        if self._data.batch_sampler is not None:
            random = RandomStream(derive_seed(self._settings.seed, "sampler", epoch))
            return islice(
                iterate_with_rng(random, self._with_order_check(self._data.batch_sampler)),
                start,
                None,
            )
        order, rows = self.order, self.order.of_epoch(epoch)
        return (
            rows[order.edge(number) : order.edge(number + 1)].tolist()
            for number in range(start, order.batches)
        )


class IterableDatasetSource(StreamSource):
    """An `IterableDataset`, whose samples are batched in the order that they come."""

    kind = "IterableDataset"

    def __init__(self, data: Batches, settings: Settings) -> None:
        super().__init__(data, settings)
        self.stacks = data.collate is None
        self._collate: Callable[[list[Any]], Any] = data.collate or stack_samples

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"read_once": not self._may_end_early}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        if state and not state.get("read_once") and self._data.workers > 1:
            self._may_end_early = True
            self._warn_inexact(
                "the run began under treadle 0.1.0, where every worker repeated a stream that "
                "does not shard itself, and such a stream is now read once per epoch"
            )

    def fingerprint(self) -> dict[str, Any]:
        size, workers = self._settings.batch_size, self._data.workers
        described = {"kind": self.kind, "batch size": size, "workers": workers}
        return described | describe_dropping(self._settings)

    def _iterate(self) -> Iterator[Any]:
        data, size, name = self._data, self._settings.batch_size, self._settings.name
        if data.workers:
            samples = read_in_workers(data.dataset, data.workers, size or DEFAULT_BATCH_SIZE, name)
        else:
            samples = iterate(data.dataset)

        # Looking two samples ahead shows whether the last batch would have exactly one.
        dropping = self._settings.drop_last and size is not None
        ahead = 2 if self._settings.training and size != 1 and not dropping else 0
        held: list[Any] = []
        first = True
        while held := held + list(islice(samples, size and size + ahead - len(held))):
            count = size if size and len(held) == size + ahead else len(held)
            if dropping and count != size:
                if first and not self._is_shard:
                    raise no_full_batch(self._settings, count)
                return
            yield CountingCollate(self._collate)(held[:count])
            held, first = held[count:], False


class _BatchFetcher(Dataset[Any]):
    """Loads and collates the batch for a seed and indices, in this process or in a worker."""

    def __init__(self, dataset: Any, read: Read, random: RandomStream) -> None:
        self.dataset, self._read, self._random = dataset, read, random

    def __getitem__(self, job: tuple[int, Sequence[Any]]) -> Any:
        seed, indices = job
        self._random.reseed(seed)
        return self._read(indices)


def read_batch(dataset: Any, collate: Callable[[Any], Any], indices: Any) -> CollatedBatch:
    """Load the samples at `indices`, and collate them."""
    fetch = getattr(dataset, "__getitems__", None)
    return CountingCollate(collate)(fetch(indices) if fetch else [dataset[at] for at in indices])


def check_not_splits(data: Any, name: str) -> None:
    """Raise if `data` is a Hugging Face dict of splits."""
    if isinstance(data, imported_types("datasets", "DatasetDict", "IterableDatasetDict")):
        raise DataError(
            f"`{name}` is a {type(data).__name__}, with the splits {list(data)}. Pass one of "
            f"them, such as dataset[{next(iter(data), 'train')!r}]."
        )


def is_map_style(data: Any) -> bool:
    """Return whether `data` is a map-style Dataset: it has `__len__` and `__getitem__`."""
    indexed = isinstance(data, Sized) and hasattr(data, "__getitem__")
    return indexed and not isinstance(data, (IterableDataset, str, bytes))


def fetches_singly(dataset: Any) -> bool:
    """Return whether no `__getitems__` can make a sample depend on its batch, as padding does."""
    if type(dataset) is Subset:
        return fetches_singly(dataset.dataset)
    return not getattr(dataset, "__getitems__", None)


def stack_samples(samples: Sequence[Any]) -> Any:
    """Stack samples into a batch of the same structure. Non-numeric fields become lists.

    Unlike `default_collate`, it keeps tuples as tuples and takes a list of numbers as one row.

    >>> stack_samples([([1, 2], "a"), ([3, 4], "b")])
    (tensor([[1, 2],
            [3, 4]]), ['a', 'b'])
    """
    first = samples[0]
    if NoneType in map(type, samples) and leaves(list(samples), ARRAYS):
        raise DataError(
            "The samples of a batch cannot be stacked, as some are None. Pass td.Batches(dataset, "
            "collate=...) with a function that drops them, and returns None if none is left."
        )
    try:
        if isinstance(first, Tensor):
            return default_collate(list(samples))  # In a worker, straight into shared memory.
        if isinstance(first, Mapping):
            return {key: stack_samples([sample[key] for sample in samples]) for key in first}
        if hasattr(first, "__array__") or (is_numbers(first) and not leaves(first)):
            array = np.asarray(samples)
            return from_numpy(array) if array.dtype.kind in NUMERIC_KINDS else list(samples)
        if not isinstance(first, tuple) and not (isinstance(first, list) and leaves(first, ARRAYS)):
            return list(samples)
        fields = list(zip(*samples, strict=True))
    except DataError:
        raise
    except (RuntimeError, ValueError, TypeError, KeyError) as error:
        raise DataError(
            f"The samples of a batch cannot be stacked: {error!r}. Give them one shape, or pass "
            "td.Batches(dataset, collate=...) with a function that pads them."
        ) from error
    items = map(stack_samples, fields)
    return type(first)(*items) if hasattr(first, "_fields") else type(first)(items)


def _as_is(batch: Any) -> Any:
    return batch
