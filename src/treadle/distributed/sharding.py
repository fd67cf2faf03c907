"""Shard data among the ranks, so that every sample counts once."""

import warnings
from collections import deque
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager
from itertools import count
from typing import Any, NoReturn

from torch import Tensor
from torch.utils.data import (
    DataLoader,
    DistributedSampler,
    RandomSampler,
    SequentialSampler,
    default_collate,
)

from treadle.data.convert import BatchObject
from treadle.data.counting import CollatedBatch, SampleCounts, samples_of, units_in
from treadle.data.datasets import DEFAULT_BATCH_SIZE, Batches, is_map_style
from treadle.data.factory import is_batched
from treadle.data.fingerprints import digest
from treadle.data.sharded import Replicated, Sharded, unmarked
from treadle.data.source import Order, Source
from treadle.data.streams import StreamSource
from treadle.data.zipped import ZippedSource
from treadle.distributed.batch_shards import (
    Shard,
    ShardOrder,
    UnpaddedBatches,
    can_cut,
    cut,
    may_be_time_first,
    real_samples,
)
from treadle.distributed.shard_overlap import (
    OverlapCheck,
    indices_overlap,
    samples_differ,
    samples_overlap,
)
from treadle.errors import DataError, SettingError, TreadleWarning
from treadle.internals.loading import fresh_copy, yields_collated
from treadle.nested import leaves, map_leaves
from treadle.process_group import Group

# The results of an evaluation's batches are all-gathered in groups of up to so many, or so large.
POOLED_BATCHES = 64
POOLED_VALUES = 2**20
DIGESTED = (Tensor, str, bytes, int, float)
Opener = Callable[[Any, Any], Source]


def shard(data: Any, batch_size: Any, opener: Opener, group: Group, **options: Any) -> Source:
    """Return this rank's view of `data`. `options` are those of `ShardedSource`."""
    if group.world_size == 1:
        return opener(data, batch_size)
    whole = isinstance(data, Replicated)
    while isinstance(data, Replicated):
        data = data.data
    own, data = isinstance(data, Sharded), unmarked(data)
    sampler = _distributed_sampler(data)
    if sampler is not None and not options["training"]:
        # Its batches would hold repeats, and their order would not be the data's.
        collate = None if data.collate_fn is default_collate else data.collate_fn
        opener(data, batch_size)  # It refuses a batch size, and warns of dropped samples.
        data, batch_size = Batches(data.dataset, collate, data.num_workers), data.batch_size
        own, sampler, batch_size = False, None, batch_size * group.world_size
    elif sampler is not None and data.collate_fn is not default_collate and yields_collated(data):
        # Its batches may be impossible to cut, so the repeats go before they are collated.
        data = fresh_copy(data, batch_sampler=UnpaddedBatches(data.batch_sampler, options["least"]))
    elif own and not is_batched(data) and (batch_size == "auto" or type(batch_size) is int):
        total = DEFAULT_BATCH_SIZE if batch_size == "auto" else batch_size
        if total < group.world_size:
            raise SettingError(
                f"batch_size={total} leaves none for some of {group.world_size} ranks. Raise it."
            )
        batch_size = len(range(group.rank, total, group.world_size))
    source = opener(data, batch_size)
    return ShardedSource(source, data, group, own, whole, **options)


class ShardedSource(Source):
    """One rank's shard of each batch. All ranks yield the same number of batches.

    A rank with no shard gets a dummy batch that does not count, since the model may call
    collectives as it runs.

    Args:
        own: Whether the user has said that each rank has data of its own.
        whole: Whether to yield every rank's batches whole, in place of shards.
        least: The fewest rows that a shard may have.
        window: How many of the latest batches `counts` and `samples_in` are asked about.
    """

    def __init__(
        self, source: Source, data: Any, group: Group, own: bool, whole: bool,
        *, name: str, training: bool, least: int, window: int, move: Callable[[Tensor], Tensor],
    ) -> None:  # fmt: skip
        self._source, self._group, self.whole = source, group, whole
        self._name, self._move = name, move
        self._shard = Shard(group.rank, group.world_size, least)
        self._dummies: deque[Any] = deque(maxlen=window)
        self._recent = SampleCounts(window)
        self._sampler = _distributed_sampler(data)
        self._padded = self._sampler is not None and type(data.batch_sampler) is not UnpaddedBatches
        self.in_memory, self.shuffled = source.in_memory, source.shuffled
        self.columns, self.stacks = source.columns, source.stacks
        loads = isinstance(data, DataLoader) and data.batch_sampler is not None
        self._counted = (loads and yields_collated(data)) or not is_batched(data)

        self._fingerprints, lengths = zip(
            *group.all_gather((source.fingerprint(), source.batches)), strict=True
        )
        self._own = self._differed = own or self._compare(data) or self._sampler is not None
        self.batches = None if None in lengths else max(lengths)
        self.samples = None if self._own else source.samples
        # Other data may yet turn out to go by the rank, so its batches are compared as they come.
        self._known = not self._own and (source.ordered or _is_plain_loader(data))
        self._order: ShardOrder | None = None
        # A sampler that goes through all of a Dataset splits nothing.
        complete = isinstance(data, DataLoader) and is_map_style(data.dataset) and not self._own
        complete = complete and all(group.all_gather((source.samples or 0) >= len(data.dataset)))
        self._overlap = (
            None if own or complete or self._sampler is not None else OverlapCheck(group)
        )
        if self._known and source.ordered and not whole:
            source.narrow(self._narrow)
        if isinstance(source, StreamSource | ZippedSource):
            # A stream that shards itself may first shuffle with draws that all must share.
            own_draws = (source.ordered and not whole) or self._sampler is not None
            source.join(group, same=not self._own, own_draws=own_draws)

    def _compare(self, data: Any) -> bool:
        """Return whether the ranks' data differs, and refuse it if that is by accident."""
        group, first = self._group, self._fingerprints[0]
        differs = any(each != first for each in self._fingerprints)
        dataset = data.dataset if isinstance(data, DataLoader | Batches) else data
        indexed = not self._source.in_memory and (dataset is not data or self._source.ordered)
        indexed = indexed and is_map_style(dataset)
        if indexed and not any(key.startswith("content of") for key in first) and not differs:
            differs = samples_differ(dataset, group)
        if differs and (self._source.ordered or isinstance(self._source, ZippedSource)):
            self._refuse()
        if indexed and indices_overlap(dataset, getattr(data, "sampler", None), group):
            self._refuse()
        if indexed and differs and samples_overlap(dataset, group):
            self._refuse()
        return differs

    def _refuse(self) -> NoReturn:
        raise DataError(
            f"`{self._name}` is not the same on every rank. Seed whatever makes, shuffles or "
            f"splits it; or, if each has its own part on purpose, pass td.Sharded({self._name})."
        )

    def _narrow(self, whole: Order) -> Order:
        self._order = ShardOrder(whole, self._shard)
        return self._order

    def epoch(self, epoch: int, start: int = 0) -> Generator[Any, None, None]:
        return self._shards(self._source.epoch(epoch, start), start)

    def once(self) -> Generator[Any, None, None]:
        return self._shards(self._source.once(), 0)

    def peek(self) -> None:
        return None  # Only one rank would take it.

    def rows(self, epoch: int, batch: int) -> list[int] | None:
        return None if self._order is None else self._source.rows(epoch, batch)

    def explain(self) -> str:
        """Say how the data is sharded."""
        return "each has its own batches" if self._differed else "each takes a shard of every batch"

    def samples_in(self, batch: Any) -> int | None:
        return self._recent.get(batch)

    def resized(self, batch: Any, samples: int, count: int) -> Any:
        return self._source.resized(batch, samples, count)

    def require_order(self, result: str, other_remedy: str) -> None:
        self._source.require_order(result, other_remedy)

    def counts(self, batch: Any) -> bool:
        return not any(batch is each for each in self._dummies)

    def chunks(self, light: bool = True) -> Iterator[Any]:
        return self._source.chunks(light)

    def fingerprint(self) -> dict[str, Any]:
        first = self._fingerprints[0]
        if self._sampler is not None:  # As the one loader that they make up together.
            size, rows = first["batch size"] * self._group.world_size, len(self._sampler.dataset)
            return first | {"batch size": size, "rows": rows, "shuffle": self._sampler.shuffle}
        return {"shards": list(self._fingerprints)} if self._own else first

    def state_dict(self) -> dict[str, Any]:
        return self._source.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._source.load_state_dict(state)
        if self._known:
            self._count_batches()
        if state.get("epoch"):  # The first pass is over.
            self._overlap = None

    @contextmanager
    def pooled(self, take: Callable[..., None]) -> Iterator[Callable[..., None]]:
        waiting: list[tuple[Any, ...] | None] = []
        limit = 1

        def flush() -> None:
            nonlocal limit
            results = self._group.all_gather(waiting)
            values = sum(tensor.numel() for tensor in leaves(results))
            limit = min(POOLED_VALUES * len(waiting) // max(values, 1), POOLED_BATCHES)
            waiting.clear()
            for shards in zip(*results, strict=True):
                for result in filter(None, shards):
                    take(*result)

        def offer(*result: Any) -> None:
            waiting.append(result if self._latest_counts else None)
            if len(waiting) >= limit:
                flush()

        yield take if self.whole else offer
        flush()

    def _shards(
        self, batches: Generator[Any, None, None], start: int
    ) -> Generator[Any, None, None]:
        if self._overlap is not None:  # After a pass that was cut short, rows would come again.
            self._overlap = OverlapCheck(self._group)
        with closing(batches):
            for number in count(start):
                found = self._next(batches, number)
                if number == start:
                    self._count_batches()
                if not found and number == 0:
                    raise DataError(f"`{self._name}` gave no batches on any rank.")
                if not found:
                    check, self._overlap = (
                        self._overlap,
                        None,
                    )  # One pass has shown all that it can.
                    if check is not None and check.overlaps():
                        self._refuse()
                    return
                for (batch, samples, _), self._latest_counts in found:
                    self._recent.add(batch, samples)
                    if not self._latest_counts:
                        self._dummies.append(batch)
                    yield batch

    def _count_batches(self) -> None:
        """Find the length of the epoch that has begun. All ranks must call it."""
        own = self._source.batches
        lengths = [own] if self._known else self._group.all_gather(own)
        self.batches = None if None in lengths else max(each or 0 for each in lengths)

    def _next(self, batches: Iterator[Any], number: int) -> list[tuple[CollatedBatch, bool]]:
        """Return what to yield for the next batch, each with whether it counts; none at the end."""
        batch = next(batches, None)
        drawn = None if batch is None else CollatedBatch(batch, self._source.samples_in(batch))
        if self._known:
            return [] if drawn is None else [self._cut(drawn, number)]
        drawn = drawn and self._without_padding(drawn, number)
        mark = None if drawn is None else "" if self._own else _digest(drawn.batch)
        marks = self._group.all_gather(mark)
        if len(set(marks)) == 1 and mark != "":
            return [] if drawn is None else [self._cut(drawn, number)]
        self._differed = True
        if self._overlap is not None and self._overlap.add(drawn and drawn.batch):
            self._refuse()
        if drawn is not None and not self.whole and None not in marks:
            return [(drawn, True)]
        donor = next(rank for rank, each in enumerate(marks) if each is not None)
        donated = self._group.all_gather(drawn if self.whole or self._group.rank == donor else None)
        if self.whole:
            return [(map_leaves(self._move, each), True) for each in donated if each is not None]
        return [(map_leaves(self._move, donated[donor]), False) if drawn is None else (drawn, True)]

    def _cut(self, drawn: CollatedBatch, number: int) -> tuple[CollatedBatch, bool]:
        if self.whole or self._order is not None:
            return drawn, self._order is None or self._order.counts(number)
        batch, rows = drawn.batch, drawn.samples
        if rows is not None and self._can_cut(batch, rows):
            own, counts = self._shard.of(units_in(rows))
            samples = samples_of(own.stop - own.start, rows)
            return CollatedBatch(cut(batch, own, rows), samples), counts
        warnings.warn(
            f"The batches of `{self._name}` cannot be cut along their first axis, which may not "
            "hold their samples, so the ranks take turns and gain no speed. Pass "
            "td.Batches(dataset, collate=...), or give each rank its own batches with td.Sharded.",
            TreadleWarning,
            stacklevel=2,
        )
        return drawn, number % self._group.world_size == self._group.rank

    def _can_cut(self, batch: Any, rows: int) -> bool:
        """A cut along time would start each rank's part of a sequence from a blank state."""
        unsure = not self.stacks and may_be_time_first(batch, rows, self._counted)
        return not unsure and can_cut(batch, rows)

    def _without_padding(self, drawn: CollatedBatch, number: int) -> CollatedBatch | None:
        """Drop the sample that a `DistributedSampler` repeats as padding."""
        if not self._padded:
            return drawn
        batch, rows = drawn.batch, drawn.samples
        left = real_samples(self._sampler) - number * self._fingerprints[0]["batch size"]
        if left <= 0:
            return None
        if rows is not None and self._shard.least <= left < rows and self._can_cut(batch, rows):
            return CollatedBatch(cut(batch, slice(left), rows), left)
        return drawn


def _digest(batch: Any) -> str:
    inside = [getattr(each, "__dict__", None) for each in leaves(batch, BatchObject)]
    return digest([batch, leaves(inside)], DIGESTED)


def _distributed_sampler(data: Any) -> Any:
    sampler = getattr(data, "sampler", None)
    plain = isinstance(data, DataLoader) and type(sampler) is DistributedSampler
    return sampler if plain and data.batch_size and data.sampler.num_replicas > 1 else None


def _is_plain_loader(data: Any) -> bool:
    """Return whether a loader's samples are sure to be the same on every rank."""
    plain = isinstance(data, DataLoader) and type(data.sampler) in (
        SequentialSampler,
        RandomSampler,
    )
    return plain and data.batch_size is not None and data.in_order
