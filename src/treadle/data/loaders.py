"""Batches from a user's DataLoader, and from loaders that can save their own position."""

import copy
import warnings
from collections.abc import Generator, Iterator, Sized
from itertools import islice
from typing import Any

from torch.utils.data import (
    BatchSampler,
    DataLoader,
    IterableDataset,
    RandomSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
    default_collate,
)

from treadle.data.source import Settings
from treadle.data.streams import StreamSource
from treadle.errors import TreadleWarning


class LoaderSource(StreamSource):
    """A `DataLoader`."""

    kind = "DataLoader"

    def __init__(self, data: Any, settings: Settings) -> None:
        self._over_stream = isinstance(data.dataset, IterableDataset)
        super().__init__(data, settings)
        self._needs_priming = data.persistent_workers and not self._over_stream
        random_samplers = (RandomSampler, SubsetRandomSampler, WeightedRandomSampler)
        self.shuffled = any(isinstance(part, random_samplers) for part in self._parts)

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
        if self._over_stream:  # The workers take turns, so their number decides the order.
            description["workers"] = self._data.num_workers
        return super().fingerprint() | description

    def _count_batches(self) -> int | None:
        if self._over_stream:
            return None
        try:
            return len(self._data)
        except TypeError:  # Its sampler has no length.
            return None

    def _begin(self, epoch: int) -> None:
        super()._begin(epoch)
        if self._needs_priming:
            # Starting persistent workers takes a draw that later epochs do not. Start them
            # apart, so that an epoch has one order whether or not it is a process's first.
            self._needs_priming = False
            iter(self._data)
            self._set_generators(self._generators_at_start)
            super()._begin(epoch)

    def _convert(self, batch: Any) -> Any:
        if self._data.collate_fn is default_collate and type(batch) is list:
            # It makes lists of the tuples in a sample.
            batch = [tuple(item) if type(item) is list else item for item in batch]
        return super()._convert(batch)

    def _doubt(self) -> str | None:
        if self._data.num_workers and not self._data.in_order:
            return "with in_order=False, the order of its batches depends on timing"
        if self._data.persistent_workers:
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
        self._own_at_start: Any = None
        self._open_epoch = False
        # A loaded position. It reaches the iterable when the next epoch opens, under its seed.
        self._pending: dict[str, Any] | None = None

    def epoch(self, epoch: int, start: int = 0) -> Generator[Any, None, None]:
        self._open_epoch = True
        try:
            yield from super().epoch(epoch, start)
        finally:
            self._open_epoch = False

    def state_dict(self) -> dict[str, Any]:
        with self._random:
            return {**super().state_dict(), "position": self._pending or self._position()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._pending = state.get("position")
        if self._pending and self._epoch is None:
            self._load_own(self._pending["own"])
            self._pending = None

    def _position(self) -> dict[str, Any] | None:
        return {
            "random": self._random.state_dict(),
            "own": self._data.state_dict(),
            "own_at_start": self._own_at_start,
            "open": self._open_epoch,
        }

    def _load_own(self, own: Any) -> None:
        self._data.load_state_dict(copy.deepcopy(own))

    def _open(self, epoch: int, start: int) -> Iterator[Any]:
        position, self._pending = self._pending, None
        if position is not None:
            self._own_at_start = position["own_at_start"]
        if epoch != self._epoch:
            if position is not None:
                self._leave(position)
            self._begin(epoch)
            iterator = self._iterate()
            self._own_at_start = copy.deepcopy(self._data.state_dict())
            return self._replay(iterator, start, compare=False)
        if start == self._taken and (position := position or self._position()):
            return self._restore(position)
        self._begin(epoch)
        self._load_own(self._own_at_start)
        return self._replay(self._iterate(), start, compare=False)

    def _restore(self, position: dict[str, Any]) -> Iterator[Any]:
        """Give the rest of the epoch that `position` is in."""
        generators = self._generator_states()
        # A sampler without state draws its order again, so it needs the epoch's first draws.
        self._begin(self._epoch or 0)
        self._load_own(position["own"])
        iterator = self._iterate()
        self._set_generators(generators)
        self._random.load_state_dict(position["random"])
        return iterator

    def _leave(self, position: dict[str, Any]) -> None:
        """Put the iterable where the epoch of `position` left it."""
        if self._finished:
            self._load_own(position["own"])
            return
        iterator = self._restore(position)
        if self.batches is None and position["open"]:
            # That batch may have been the last, and the iterable has yet to see its own end.
            list(islice(iterator, 1))


class StatefulLoaderSource(StatefulSource, LoaderSource):
    """A `DataLoader` with state, such as torchdata's `StatefulDataLoader`."""

    def _position(self) -> dict[str, Any] | None:
        # Asking before the first epoch would make the loader begin one, outside that epoch's seed.
        return None if self._epoch is None else super()._position()

    def _leave(self, position: dict[str, Any]) -> None:
        generators = self._generator_states()
        super()._leave(position)
        if self._finished:
            # The loader takes up a state only when asked for something, and draws as it does.
            self._data.state_dict()
            self._set_generators(generators)

    def _doubt(self) -> str | None:
        if self._data.num_workers and self._taken and not self._finished:
            return super()._doubt() or (
                "its state has the order of the samples, but any random draws in its workers "
                "start afresh"
            )
        return super()._doubt()


def open_loader(data: Any, settings: Settings) -> StreamSource:
    """Give the source for a re-iterable of batches."""
    if not isinstance(data, DataLoader):
        return (StatefulSource if _has_state(data) else StreamSource)(data, settings)
    # A loader that does not batch for itself passes over its sampler's draws too late for them
    # to be seeded as they first were. Replaying is exact.
    replays = (
        data.batch_size is None
        and not isinstance(data.dataset, IterableDataset)
        and not _has_state(data.sampler if data.batch_sampler is None else data.batch_sampler)
    )
    stateful = _has_state(data) and not replays
    return (StatefulLoaderSource if stateful else LoaderSource)(data, settings)


def _has_state(value: Any) -> bool:
    return hasattr(value, "state_dict") and hasattr(value, "load_state_dict")


def _is_plain_batcher(batcher: Any) -> bool:
    """Tell whether a batch sampler cuts up its `sampler` as torch's does."""
    return (
        isinstance(batcher, BatchSampler)
        and type(batcher).__len__ is BatchSampler.__len__
        and hasattr(batcher, "sampler")
    )
