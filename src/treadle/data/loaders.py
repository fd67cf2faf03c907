"""Sources over a DataLoader, and over loaders with a `state_dict`, such as torchdata's."""

import copy
import warnings
from collections.abc import Generator, Iterator, Sized
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
    default_collate,
)

from treadle.data.arrays import RowView, are_rows, tensors_of
from treadle.data.counting import CollatedBatch, CountingCollate, batch_length
from treadle.data.datasets import fetches_singly
from treadle.data.fingerprints import describe_content
from treadle.data.source import Settings
from treadle.data.streams import Opened, StreamSource, parts_of
from treadle.errors import DataError, TreadleWarning
from treadle.internals.loading import (
    fresh_copy,
    has_workers,
    iterate_without_profiling,
    stop_workers,
    yields_collated,
)
from treadle.nested import leaves

Position = dict[str, Any]

RANDOM_SAMPLERS = (RandomSampler, SubsetRandomSampler, WeightedRandomSampler)
ROW_SAMPLERS = (*RANDOM_SAMPLERS, SequentialSampler, DistributedSampler)
# The copies that own persistent workers, which last as long as the user's loader.
_PERSISTENT: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()


class LoaderSource(StreamSource):
    """A `DataLoader`."""

    kind = "DataLoader"

    def __init__(self, data: Any, settings: Settings) -> None:
        self._over_stream = isinstance(data.dataset, IterableDataset)
        self._collates = data.batch_sampler is not None and yields_collated(data)
        super().__init__(data, settings)
        plain = self._collates and data.collate_fn is default_collate
        self.stacks = plain and fetches_singly(data.dataset)
        self._workers_epoch: int | None = None  # The one that started the persistent workers.
        # A worker has a copy of the Dataset, which `set_epoch` does not reach.
        has_set_epoch = any(hasattr(part, "set_epoch") for part in parts_of(data.dataset))
        self._restarts = has_set_epoch and data.persistent_workers and settings.training
        if self._restarts and not yields_collated(data):
            self._restarts = False
            warnings.warn(
                f"`{settings.name}` has persistent_workers=True, so its Dataset's set_epoch may "
                "not reach the workers. Pass persistent_workers=False.",
                TreadleWarning,
                stacklevel=2,
            )
        self.shuffled = any(isinstance(part, RANDOM_SAMPLERS) for part in self._parts)

        batcher = data.batch_sampler
        if self._over_stream:
            if data.drop_last:
                self._warn_dropped(f"up to {data.batch_size - 1} samples of each worker's stream")
        elif _is_plain_batcher(batcher) and isinstance(batcher.sampler, Sized):
            offered = len(batcher.sampler)
            lost = offered % batcher.batch_size if batcher.drop_last else 0
            self.samples = offered - lost
            if lost:
                self._warn_dropped(f"{lost} of its {offered} samples")

    def fingerprint(self) -> dict[str, Any]:
        description = {"batch size": self._data.batch_size, "shuffle": self.shuffled}
        content = describe_content(self._data.dataset, self._settings)
        if self._over_stream:  # The workers take turns, so their number decides the order.
            description["workers"] = self._data.num_workers
        return super().fingerprint() | description | content

    def _count_batches(self) -> int | None:
        if self._over_stream:
            return None
        try:
            return len(self._data)
        except TypeError:  # Its sampler has no length.
            return None

    def samples_in(self, batch: Any) -> int | None:
        stacked = self._collates and self._data.collate_fn is default_collate
        return batch_length(batch) if stacked and leaves(batch) else super().samples_in(batch)

    def require_order(self, result: str, other_remedy: str) -> None:
        super().require_order(result, other_remedy)
        if self._data.num_workers > 1 and not self._data.in_order:
            raise DataError(
                f"`data` is a loader with in_order=False, so it is unknown which {result} is "
                f"whose. Pass in_order=True{other_remedy}."
            )

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"workers_epoch": self._workers_epoch}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._workers_epoch = state.get("workers_epoch")

    def _start_epoch(self, epoch: int) -> None:
        super()._start_epoch(epoch)
        if not self._data.persistent_workers:
            return
        loader, training = self._loader(), self._settings.training
        if yields_collated(loader):
            if training and self._epoch is None and not has_workers(loader):
                self._workers_epoch = epoch
            if self._restarts or epoch == self._workers_epoch:
                stop_workers(loader)
                return
        if not self._over_stream and not has_workers(loader):
            # Starting persistent workers consumes a random number. Start them separately, so
            # that an epoch's order is the same whether or not it is the first after a resume.
            iter(loader)
            self._set_generators(self._generators_at_start)
            super()._start_epoch(epoch)

    def _loader(self) -> Any:
        """Return the loader or, for a custom `collate_fn`, a shallow copy that counts samples."""
        data = self._data
        if not self._collates or data.collate_fn is default_collate:
            return data
        clone = fresh_copy(data, collate_fn=CountingCollate(data.collate_fn))
        return _PERSISTENT.setdefault(data, clone) if data.persistent_workers else clone

    def _iterate(self) -> Iterator[Any]:
        data = self._data
        name = "sampler" if data.batch_sampler is None else "batch_sampler"
        sampler = getattr(data, name)
        if not self._over_stream and (checked := self._with_order_check(sampler)) is not sampler:
            if yields_collated(data):
                return iter(fresh_copy(self._loader(), **{name: checked}))
            if not isinstance(sampler, Iterator):  # A subclass may need its own sampler.
                list(checked)
        columns = tensors_of(data.dataset) if _only_stacks_rows(data) else None
        if not columns or not all(map(_is_dense, columns)):
            return iterate_without_profiling(self._loader())
        # One index operation makes the same batch much faster. DataLoader first draws a base
        # seed for its workers, so draw one here too, to leave the sampler the same RNG state.
        torch.empty((), dtype=torch.int64, device="cpu").random_(generator=data.generator)
        indices = (np.fromiter(rows, np.int64) for rows in sampler)
        return (tuple([column[rows].contiguous() for column in columns]) for rows in indices)

    def _repeat_first_sample(self, count: int) -> Any:
        if self._over_stream:
            return None
        options = {"batch_sampler": [[0] * count], "generator": None, "persistent_workers": False}
        return next(iter(fresh_copy(self._loader(), **options)))

    def _convert(self, collated: CollatedBatch) -> Any:
        batch = collated.batch
        if self._data.collate_fn is default_collate and type(batch) is list:
            # `default_collate` turns a sample's tuples into lists.
            collated = CollatedBatch(
                tuple([tuple(item) if type(item) is list else item for item in batch])
            )
        return super()._convert(collated)

    def _inexact_reason(self) -> str | None:
        if self._data.num_workers and not self._data.in_order:
            return "with in_order=False, the order of its batches depends on timing"
        if self._data.persistent_workers and not self._restarts:
            return "with persistent_workers=True, any random draws in its workers start afresh"
        return None

    def _warn_dropped(self, lost: str) -> None:
        if not self._settings.training:
            warnings.warn(
                f"`{self._settings.name}` is a DataLoader with drop_last=True, which leaves out "
                f"{lost}. Pass drop_last=False to use them all.",
                TreadleWarning,
                stacklevel=2,
            )


class StatefulSource(StreamSource):
    """An iterable with `state_dict` and `load_state_dict`, which resumes without a replay."""

    def __init__(self, data: Any, settings: Settings) -> None:
        super().__init__(data, settings)
        self._position_at_start: Position = {}
        self._iterating = False
        # A loaded position. It reaches the iterable when the next epoch opens, under its seed.
        self._pending: Position = {}

    def epoch(self, epoch: int, start: int = 0) -> Generator[Any, None, None]:
        self._iterating = True
        try:
            yield from super().epoch(epoch, start)
        finally:
            self._iterating = False

    def state_dict(self) -> dict[str, Any]:
        # Asking a DataLoader too early would make it begin an epoch, outside that epoch's seed.
        early = self._epoch is None and isinstance(self._data, DataLoader)
        with self._random:
            position = {} if early else self._pending or self._position()
        positions = {"position": position, "position_at_start": self._position_at_start}
        return super().state_dict() | positions

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._pending = state.get("position", {})
        self._position_at_start = state.get("position_at_start", {})
        if self._epoch is None and self._pending:
            self._load_own(self._pending)
            self._pending = {}

    def _position(self) -> Position:
        return {
            "own": copy.deepcopy(self._data.state_dict()),
            "random": self._random.state_dict(),
            "generators": self._generator_states(),
            "iterating": self._iterating,
        }

    def _load_own(self, position: Position) -> None:
        self._data.load_state_dict(copy.deepcopy(position["own"]))

    def _open(self, epoch: int, start: int) -> Opened:
        pending, self._pending = self._pending, {}
        # Without a position at the start, the state came from other data that this replaces.
        if epoch == self._epoch and self._position_at_start:
            if start == self._taken:
                return self._restore(pending or self._position()), 0
            return self._restore(self._position_at_start), start
        if pending:
            self._finish_saved_epoch(pending)
        opened = super()._open(epoch, start)
        self._position_at_start = self._position()
        return opened

    def _restore(self, position: Position) -> Iterator[Any]:
        """Return an iterator over the current epoch's batches after `position`."""
        # A stateless sampler reshuffles, so it needs the RNG state of the epoch's start.
        self._start_epoch(self._epoch or 0)
        self._load_own(position)
        iterator = self._iterate()
        self._set_generators(position["generators"])
        self._random.load_state_dict(position["random"])
        return iterator

    def _finish_saved_epoch(self, position: Position) -> None:
        """Bring the iterable to the state in which the epoch of `position` left it."""
        if self._finished:
            self._load_own(position)
            # StatefulDataLoader loads a state lazily, and uses its RNG when it does.
            self._data.state_dict()
            self._set_generators(position["generators"])
            return
        iterator = self._restore(position)
        if self.batches is None and position["iterating"]:
            # That batch may have been the last, and the iterable has yet to see its own end.
            next(iterator, None)


class StatefulLoaderSource(StatefulSource, LoaderSource):
    """A `DataLoader` with state, such as torchdata's `StatefulDataLoader`."""

    def _inexact_reason(self) -> str | None:
        if self._data.num_workers and self._taken and not self._finished:
            return super()._inexact_reason() or (
                "its state has the order of the samples, but any random draws in its workers "
                "start afresh"
            )
        return super()._inexact_reason()


def open_loader(data: Any, settings: Settings) -> StreamSource:
    """Return the source for a re-iterable of batches."""
    if not isinstance(data, DataLoader):
        return (StatefulSource if _has_state(data) else StreamSource)(data, settings)
    # With batch_size=None, StatefulDataLoader fast-forwards a stateless sampler too late for it
    # to be seeded as it first was. Replaying is exact.
    replays = (
        data.batch_size is None
        and not isinstance(data.dataset, IterableDataset)
        and not _has_state(data.sampler if data.batch_sampler is None else data.batch_sampler)
    )
    stateful = _has_state(data) and not replays
    return (StatefulLoaderSource if stateful else LoaderSource)(data, settings)


def _only_stacks_rows(loader: Any) -> bool:
    """Return whether a loader only stacks the samples that one of torch's samplers picks."""
    batcher = loader.batch_sampler
    return (
        type(loader) is DataLoader
        and not loader.num_workers
        and loader.collate_fn is default_collate
        and type(batcher) is BatchSampler
        and type(batcher.sampler) in ROW_SAMPLERS
        and are_rows(getattr(batcher.sampler, "indices", ()))
    )


def _is_dense(column: Any) -> bool:
    if isinstance(column, RowView):
        return _is_dense(column.array)
    return type(column) is torch.Tensor and column.layout == torch.strided


def _has_state(value: Any) -> bool:
    return hasattr(value, "state_dict") and hasattr(value, "load_state_dict")


def _is_plain_batcher(batcher: Any) -> bool:
    """Return whether a batch sampler batches its `sampler` as `BatchSampler` does."""
    return (
        isinstance(batcher, BatchSampler)
        and type(batcher).__len__ is BatchSampler.__len__
        and hasattr(batcher, "sampler")
    )
