"""Sources over an iterable of batches, which resume by replaying the epoch.

Loading code runs under its own RNG state, so it neither affects nor depends on the model's
randomness, and the caller's global RNGs are left as they were.
"""

import warnings
from collections.abc import Generator, Iterable, Iterator, Sized
from contextlib import nullcontext
from dataclasses import replace
from itertools import islice
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import IterableDataset

from treadle.data.batch_ops import BatchAxisError
from treadle.data.columns import Columns, check_columns, columns_of
from treadle.data.convert import convert_batch
from treadle.data.counting import (
    ARRAYS,
    CollatedBatch,
    SampleCounts,
    count_samples,
    normalize_batch,
)
from treadle.data.fingerprints import digest, private_generators
from treadle.data.rounding import check_floats
from treadle.data.samplers import AscendingSampler, SamplerState, has_known_order
from treadle.data.source import Settings, Source
from treadle.errors import DataError, TreadleWarning
from treadle.generators import get_state, set_state
from treadle.nested import leaves
from treadle.process_group import Group
from treadle.randomness import RandomStream, derive_seed, seeded

# An iterator of batches (bare, or as `CollatedBatch`), and how many of them to skip.
Opened = tuple[Iterator[Any], int]
# A stream of unknown length that begins with this many `None`s may never end.
MAX_EMPTY_BATCHES = 10_000


class StreamSource(Source):
    """Any re-iterable of batches. To start mid-epoch, it replays the earlier batches."""

    kind = "iterable"
    is_repeatable = True

    def __init__(self, data: Any, settings: Settings) -> None:
        self._data = data
        self._settings = settings
        self._random = RandomStream(derive_seed(settings.seed, "data"), settings.device)
        self._may_draw = type(data) is not list  # Whether taking a batch runs the user's code.
        self._parts = parts_of(data)
        owned = (getattr(part, "generator", None) for part in self._parts)
        self._generators: list[Any] = [each for each in owned if isinstance(each, torch.Generator)]
        # These decide the order. The rest, such as for augmentation, may differ across ranks.
        self._num_sampler_generators = len(self._generators)
        if settings.training and self.is_repeatable:
            found = private_generators([*self._parts, getattr(data, "collate", None)])
            self._generators += [each for each in found if each not in self._generators]
        self._samplers = SamplerState(self._parts if settings.training else [])
        self._recount()
        settable = (each for each in self._parts if callable(getattr(each, "set_epoch", None)))
        self._set_epoch_parts = [p for p in settable if id(p) not in settings.skip_set_epoch]
        self.set_epoch_ids = set(map(id, self._set_epoch_parts))
        self._order_error: str | None = None  # Set by `require_order`.

        self._epoch: int | None = None
        self._taken = 0
        self._skipped: list[int] = []  # For each `None` of this epoch, the batches before it.
        self._finished = False
        self._generators_at_start: list[Any] = []
        # The latest batch as it was made; after a load, only its digest.
        self._latest: Any = None
        self._digest: str | None = None
        self._first_columns: Columns | None = None
        # The first batch's `_form_of`, whether all have had it, and whether it needs only a copy.
        self._form: list[Any] | None = None
        self._one_form = self._form_fits = False
        self._recent = SampleCounts(settings.window)
        self._resuming = self._collated = False
        self._may_end_early = False  # The saved position may lie beyond the epoch's end.
        self._is_shard = False  # Other ranks may have more batches.

    @property
    def is_uniform(self) -> bool:
        return self._one_form and not self._may_draw

    def join(self, group: Group, same: bool, own_draws: bool) -> None:
        """Set up for distributed training. All ranks must call it.

        Args:
            same: Whether all ranks must iterate in the same order.
            own_draws: Whether each rank seeds its loading code differently.
        """
        self._is_shard = True
        if same:
            self._set_generators(
                group.broadcast(self._generator_states)[: self._num_sampler_generators]
            )
        if own_draws:
            self._settings = replace(self._settings, seed=group.rank_seed(self._settings.seed))

    def require_order(self, result: str, other_remedy: str) -> None:
        super().require_order(result, other_remedy)
        self._order_error = (
            f"The sampler of `data` does not keep the Dataset's order, so it is unknown which "
            f"{result} is whose. Pass the Dataset itself{other_remedy}; or pass the sampler "
            "as list(sampler), to get the order of that list."
        )

    def epoch(self, epoch: int, start: int = 0) -> Generator[Any, None, None]:
        if self._resuming and (doubt := self._inexact_reason()):
            self._warn_inexact(doubt)
        past = start == self._taken > 0 or (self._is_shard and start > self._taken)
        if epoch == self._epoch and self._finished and past:
            return
        as_left = epoch == self._epoch and start == self._taken
        # Other loaders or the model may also have used these RNGs, which a replay does not repeat.
        left = [(each, get_state(each)) for each in self._generators] if as_left else []
        self._skipped = [at for at in self._skipped if at < start and epoch == self._epoch]
        skipped = list(self._skipped)
        with self._random:
            iterator, behind = self._open(epoch, start)
        if self._settings.training:
            self._recount()
        self._replay(iterator, behind, compare=as_left)
        self._may_end_early = False
        self._skipped = skipped  # A replay meets them again.
        # Without a replay, a sampler has yet to make the draws that lead up to `start`.
        for generator, state in left[0 if behind else self._num_sampler_generators :]:
            set_state(generator, state)
        self._epoch, self._taken, self._finished, self._resuming = epoch, start, False, False

        upcoming = self._next_batch(iterator)
        if not upcoming and start == 0 and not self._is_shard:
            raise DataError(self._describe_none() if self._skipped else self._describe_empty(epoch))
        while upcoming:
            self._latest, self._digest = upcoming.batch, None
            batch = self._convert(upcoming)
            self._recent.add(batch, upcoming.samples)
            self._collated = upcoming.samples is not None
            self._taken += 1
            # Samplers use their RNG once more at the end. Exhausting them now keeps the next epoch
            # the same whether or not the caller asks for a batch after the last.
            if self._taken + len(self._skipped) == self.batches:
                if upcoming := self._next_batch(iterator):
                    self.batches = None  # Its length was wrong.
                yield batch
            else:
                yield batch
                upcoming = self._next_batch(iterator)

    def once(self) -> Generator[Any, None, None]:
        # The training loader often has the same generator, which must not be rewound.
        self._generators_at_start = states = self._generator_states()
        try:
            yield from self.epoch(0)
        finally:
            self._set_generators(states)

    def peek(self) -> Any:
        indexed = any(
            hasattr(part, "__getitem__") and not isinstance(part, IterableDataset)
            for part in self._parts
        )
        # The training data may share such a part, and be in the middle of its epoch.
        attributes = ("set_epoch", "state_dict", "persistent_workers", "__next__")
        stateful = any(getattr(part, name, False) for part in self._parts for name in attributes)
        return super().peek() if indexed and self.batches and not stateful else None

    def samples_in(self, batch: Any) -> int | None:
        return count_samples(batch, self._recent.get(batch))

    def resized(self, batch: Any, samples: int, count: int) -> Any:
        # Ready-made batches are counted on their first axis. A collate function may use another.
        if self._collated and not self.stacks:
            with self._random:
                if (collated := self._repeat_first_sample(count)) is not None:
                    return self._convert(collated)
            if any(tensor.shape.count(samples) > 1 for tensor in leaves(batch)):
                raise BatchAxisError("several axes of the batch could hold its samples")
        return super().resized(batch, samples, count)

    def _repeat_first_sample(self, count: int) -> CollatedBatch | None:
        """Collate `count` copies of the first sample, if it can be read by index."""
        return None

    def fingerprint(self) -> dict[str, Any]:
        if isinstance(self._data, Iterator):  # One description, whether or not it restarts.
            return {"kind": "iterator", "batches": None, "rows": None}
        return {"kind": self.kind, "batches": self.batches, "rows": self.samples}

    def state_dict(self) -> dict[str, Any]:
        return {
            "epoch": self._epoch,
            "taken": self._taken,
            "skipped": list(self._skipped),
            "finished": self._finished,
            "generators": self._generator_states(),
            "generators_at_start": self._generators_at_start,
            "samplers": self._samplers.state_dict(),
            "digest": self._latest_digest(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if not state:  # From in-memory data, which the user chose to replace.
            return
        self._epoch, self._taken = state["epoch"], state["taken"]
        self._finished, self._skipped = state["finished"], list(state.get("skipped", ()))
        self._samplers.load_state_dict(None if state.get("borrowed") else state.get("samplers"))
        if (
            self._epoch is not None and self._set_epoch_parts
        ):  # Validation may come before the next batch.
            with self._random:
                self._set_epoch(self._epoch)
            self._recount()
        # A borrowed state is another rank's, so only what decides the order applies.
        kept = self._num_sampler_generators if state.get("borrowed") else None
        self._generators_at_start = state["generators_at_start"][:kept]
        self._set_generators(state["generators"][:kept])
        self._latest, self._digest = None, state["digest"]
        self._resuming = self._epoch is not None

    def _recount(self) -> None:
        # A sampler may find its length by shuffling, which must not change the batches.
        states = self._generator_states()
        with seeded(0):
            self.batches = self._count_batches()
        self._set_generators(states)

    def _count_batches(self) -> int | None:
        return len(self._data) if isinstance(self._data, Sized) else None

    def _iterate(self) -> Iterator[Any]:
        return iterate(self._data)

    def _convert(self, collated: CollatedBatch) -> Any:
        form = _form_of(collated)
        if form != self._form:
            self._one_form = False
        elif self._form_fits:
            return tuple(map(Tensor.clone, collated.batch))
        batch = normalize_batch(collated)
        if first := self._first_columns is None:
            for array in leaves(batch, ARRAYS) if self._settings.unknown_roles else ():
                check_floats(array, self._settings)
            self._first_columns = columns_of(batch)
            if self._first_columns and self._settings.on_columns is not None:
                self._settings.on_columns(self._first_columns)
        elif self._first_columns:
            check_columns(self._settings.name, self._first_columns, columns_of(batch))
        batch = convert_batch(batch, self._settings)
        if first and form:
            self._form, self._one_form = form, True
            self._form_fits = _form_of(CollatedBatch(batch)) == form
        return batch

    def _with_order_check(self, sampler: Any) -> Any:
        """Return the sampler, wrapped in an order check if `require_order` needs one."""
        known = self._order_error is None or has_known_order(sampler)
        return sampler if known else AscendingSampler(sampler, self._order_error or "")

    def _inexact_reason(self) -> str | None:
        """Return why a resume may not be exact, if that is known in advance."""
        return None

    def _open(self, epoch: int, start: int) -> Opened:
        """Open `epoch` at batch `start` or as close before as possible, under the data's RNG."""
        self._start_epoch(epoch)
        return self._iterate(), start

    def _start_epoch(self, epoch: int) -> None:
        """Set the RNGs, samplers and datasets to their state at the start of `epoch`."""
        if epoch == self._epoch:
            self._set_generators(self._generators_at_start)
        self._generators_at_start = self._generator_states()
        self._samplers.begin(epoch)
        self._random.reseed(derive_seed(self._settings.seed, "data", epoch))
        self._set_epoch(epoch)

    def _set_epoch(self, epoch: int) -> None:
        for part in self._set_epoch_parts:
            part.set_epoch(epoch)

    def _replay(self, iterator: Iterator[Any], count: int, compare: bool) -> None:
        """Skip `count` batches. With `compare`, warn unless the last matches the saved digest."""
        expected = self._latest_digest() if compare and count else None
        for _ in range(count):
            if not (replayed := self._next_batch(iterator)):
                if self._may_end_early:
                    return
                raise DataError(
                    f"`{self._settings.name}` ended before batch {count}, where the run had "
                    "stopped. Resume with the data that the run began with."
                )
            self._latest, self._digest = replayed.batch, None
        if expected is not None and self._latest_digest() != expected:
            self._warn_inexact(
                f"batch {count} came out differently when replayed, so the data has changed or "
                "depends on a counter or other state of its own"
            )

    def _next_batch(self, iterator: Iterator[Any]) -> CollatedBatch | None:
        """Return the next non-empty batch, or `None` at the end of the epoch."""
        with self._random if self._may_draw else nullcontext():
            for item in iterator:
                collated = item if isinstance(item, CollatedBatch) else CollatedBatch(item)
                if not collated.is_empty:
                    self._finished = False
                    return collated
                self._skip()
        self._finished = True
        return None

    def _skip(self) -> None:
        self._skipped.append(self._taken)
        if self.batches is None and not self._taken and len(self._skipped) > MAX_EMPTY_BATCHES:
            raise DataError(self._describe_none())

    def _describe_none(self) -> str:
        return (
            f"Every batch of `{self._settings.name}` is None, so all were skipped. If it has a "
            "collate function, have that return the batch."
        )

    def _latest_digest(self) -> str | None:
        return self._digest if self._latest is None else digest(self._latest)

    def _generator_states(self) -> list[Any]:
        return list(map(get_state, self._generators))

    def _set_generators(self, states: list[Any]) -> None:
        if len(states) != len(self._generators):  # A Dataset may make its own as it is read.
            states = states[: self._num_sampler_generators]
        for generator, state in zip(self._generators, states, strict=False):
            set_state(generator, state)

    def _warn_inexact(self, reason: str) -> None:
        warnings.warn(
            f"`{self._settings.name}` cannot be resumed exactly: {reason}. The run continues, but "
            "may differ from an uninterrupted one. Arrays and td.Batches(dataset) resume exactly.",
            TreadleWarning,
            stacklevel=2,
        )

    def _describe_empty(self, epoch: int) -> str:
        return (
            f"`{self._settings.name}` is empty: it gave no batches in epoch {epoch + 1}. If it "
            "reads from a generator or a file, make its __iter__ start afresh each time; if it "
            "is a DataLoader with drop_last=True, give it at least one full batch."
        )


class IteratorSource(StreamSource):
    """A generator or other one-shot iterator. Each epoch continues where the last one stopped."""

    is_repeatable = False

    def __init__(self, data: Any, settings: Settings) -> None:
        super().__init__(data, settings)
        self._used = 0
        self._used_at_start = 0

    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), "used_at_start": self._used_at_start}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        # A new iterator is replayed from its beginning, so its RNG states are not loaded.
        super().load_state_dict(state and {**state, "generators": []})
        self._used_at_start = state.get("used_at_start", 0)

    def _count_batches(self) -> None:
        return None

    def _iterate(self) -> Iterator[Any]:
        for batch in self._data:
            self._used += batch is not None
            yield batch

    def _open(self, epoch: int, start: int) -> Opened:
        if epoch != self._epoch or (start == 0 and not self._resuming):
            self._used_at_start += self._taken
        wanted = self._used_at_start + start
        if wanted < self._used:
            self._warn_inexact(f"an iterator cannot go back from batch {self._used} to {wanted}")
            self._used_at_start, wanted = self._used - start, self._used
        return self._iterate(), wanted - self._used

    def _describe_empty(self, epoch: int) -> str:
        return (
            f"`{self._settings.name}` gave no batches in epoch {epoch + 1}: it is a "
            f"{type(self._data).__name__}, which is empty or spent, and can be read only once. "
            "Pass something re-iterable: a list, a DataLoader, or an object with __iter__."
        )


def _form_of(collated: CollatedBatch) -> list[Any] | None:
    """Return all but the values and sizes of a batch whose fields are plain tensors."""
    batch = collated.batch
    if type(batch) is not tuple and (type(batch) is not list or collated.samples is not None):
        return None
    form = [(t.dtype, t.device, t.layout, t.requires_grad) for t in batch if type(t) is Tensor]
    return form if len(form) == len(batch) else None


def is_one_shot(data: Any) -> bool:
    """Return whether `data` is an iterator whose `__iter__` does nothing that could restart it."""
    if isinstance(data, tuple | dict):  # Of several loaders.
        return any(map(is_one_shot, data.values() if isinstance(data, dict) else data))
    if not isinstance(data, Iterator):
        return False
    code = getattr(type(data).__iter__, "__code__", None)
    return code is None or not code.co_names


def iterate(items: Iterable[Any]) -> Iterator[Any]:
    """Return `iter(items)` in a form that a further `iter` cannot restart."""
    return islice(items, None)


def iterate_with_rng(random: RandomStream, items: Iterable[Any]) -> Iterator[Any]:
    """Iterate over `items` under the RNG state `random`."""
    with random:
        iterator = iterate(items)
    while True:
        with random:
            upcoming = list(islice(iterator, 1))
        if not upcoming:
            return
        yield upcoming[0]


def parts_of(data: Any) -> list[Any]:
    """Return a loader and the distinct samplers and datasets inside it."""
    parts, known = [data], {id(data), id(None)}
    for part in parts:
        inside = [getattr(part, name, None) for name in ("batch_sampler", "sampler", "dataset")]
        members = getattr(part, "datasets", None)  # As of a ConcatDataset or a ChainDataset.
        if isinstance(members, list | tuple | dict):
            inside += members.values() if isinstance(members, dict) else members
        for inner in inside:
            if id(inner) not in known:
                known.add(id(inner))
                parts.append(inner)
    return parts
