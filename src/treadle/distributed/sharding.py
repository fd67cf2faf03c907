"""Share data out among processes, so that every sample counts once."""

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
from treadle.data.counting import Drawn, Recent
from treadle.data.datasets import DEFAULT_BATCH_SIZE, Batches, is_map_style
from treadle.data.digests import digest
from treadle.data.opening import is_batched
from treadle.data.shard_marks import Everywhere, Sharded, unmarked
from treadle.data.source import Order, Source
from treadle.data.streams import StreamSource
from treadle.distributed.batch_shards import (
    Portion,
    PortionOrder,
    UnpaddedBatches,
    can_cut,
    cut,
    real_samples,
)
from treadle.distributed.shard_overlap import (
    RowWatch,
    indices_overlap,
    samples_differ,
    samples_overlap,
)
from treadle.errors import DataError, SettingError, TreadleWarning
from treadle.internals.loading import fresh_copy, yields_collated
from treadle.nested import leaves, map_leaves
from treadle.process_group import Group

# The results of an evaluation's batches are pooled in groups of up to so many, or so large.
POOLED_BATCHES = 64
POOLED_VALUES = 2**20
DIGESTED = (Tensor, str, bytes, int, float)
Opener = Callable[[Any, Any], Source]


def share(data: Any, batch_size: Any, opener: Opener, group: Group, **options: Any) -> Source:
    """Give this process's view of `data`. `options` are those of `ShardedSource`."""
    if group.world_size == 1:
        return opener(data, batch_size)
    whole = isinstance(data, Everywhere)
    while isinstance(data, Everywhere):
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
                f"batch_size={total} leaves none for some of {group.world_size} processes."
            )
        batch_size = len(range(group.rank, total, group.world_size))
    source = opener(data, batch_size)
    return ShardedSource(source, data, group, own, whole, **options)


class ShardedSource(Source):
    """One process's share of each batch. All processes yield the same number of batches.

    Where a process has no share, it gets a stand-in that does not count, since the model may
    talk to the others as it runs.

    Args:
        own: Whether the user has said that each process has data of its own.
        whole: Whether to yield every process's batches whole, in place of shares.
        least: The fewest rows that a share may have.
        window: How many of the latest batches `counts` and `samples_in` are asked about.
    """

    def __init__(
        self, source: Source, data: Any, group: Group, own: bool, whole: bool,
        *, name: str, training: bool, least: int, window: int, move: Callable[[Tensor], Tensor],
    ) -> None:  # fmt: skip
        self._source, self._group, self.whole = source, group, whole
        self._name, self._move = name, move
        self._portion = Portion(group.rank, group.world_size, least)
        self._stand_ins: deque[Any] = deque(maxlen=window)
        self._recent = Recent(window)
        self._sampler = _distributed_sampler(data)
        self._padded = self._sampler is not None and type(data.batch_sampler) is not UnpaddedBatches
        self.in_memory, self.shuffled = source.in_memory, source.shuffled
        self.columns, self.stacks = source.columns, source.stacks

        self._prints, lengths = zip(
            *group.all_gather((source.fingerprint(), source.batches)), strict=True
        )
        self._own = self._differed = own or self._compare(data) or self._sampler is not None
        self.batches = None if None in lengths else max(lengths)
        self.samples = None if self._own else source.samples
        # Other data may yet turn out to go by the rank, so its batches are compared as they come.
        self._known = not self._own and (source.ordered or _is_plain_loader(data))
        self._order: PortionOrder | None = None
        # A sampler that goes through all of a Dataset splits nothing.
        complete = isinstance(data, DataLoader) and is_map_style(data.dataset) and not self._own
        complete = complete and all(group.all_gather((source.samples or 0) >= len(data.dataset)))
        self._watch = None if own or complete or self._sampler is not None else RowWatch(group)
        if self._known and source.ordered and not whole:
            source.narrow(self._narrow)
        if isinstance(source, StreamSource):
            # A stream that shards itself may first shuffle with draws that all must share.
            own_draws = (source.ordered and not whole) or self._sampler is not None
            source.join(group, same=not self._own, own_draws=own_draws)

    def _compare(self, data: Any) -> bool:
        """Tell whether the processes' data differs, and refuse it if that is by accident."""
        group, first = self._group, self._prints[0]
        differs = any(each != first for each in self._prints)
        dataset = data.dataset if isinstance(data, DataLoader | Batches) else data
        indexed = not self._source.in_memory and (dataset is not data or self._source.ordered)
        indexed = indexed and is_map_style(dataset)
        if indexed and not any(key.startswith("content of") for key in first) and not differs:
            differs = samples_differ(dataset, group)
        if differs and self._source.ordered:
            self._refuse()
        if indexed and indices_overlap(dataset, getattr(data, "sampler", None), group):
            self._refuse()
        if indexed and differs and samples_overlap(dataset, group):
            self._refuse()
        return differs

    def _refuse(self) -> NoReturn:
        raise DataError(
            f"`{self._name}` is not the same in every process. Seed whatever makes, shuffles or "
            f"splits it; or, if each has its own part on purpose, pass td.Sharded({self._name})."
        )

    def _narrow(self, whole: Order) -> Order:
        self._order = PortionOrder(whole, self._portion)
        return self._order

    def epoch(self, epoch: int, start: int = 0) -> Generator[Any, None, None]:
        return self._shares(self._source.epoch(epoch, start), start)

    def once(self) -> Generator[Any, None, None]:
        return self._shares(self._source.once(), 0)

    def peek(self) -> None:
        return None  # A look would be one process's alone.

    def rows(self, epoch: int, batch: int) -> list[int] | None:
        return None if self._order is None else self._source.rows(epoch, batch)

    def explain(self) -> str:
        """Say how the data is shared out."""
        return "each has its own batches" if self._differed else "each takes a share of every batch"

    def samples_in(self, batch: Any) -> int | None:
        return self._recent.get(batch)

    def resized(self, batch: Any, samples: int, count: int) -> Any:
        return self._source.resized(batch, samples, count)

    def require_order(self, result: str, other_remedy: str) -> None:
        self._source.require_order(result, other_remedy)

    def counts(self, batch: Any) -> bool:
        return not any(batch is each for each in self._stand_ins)

    def chunks(self, light: bool = True) -> Iterator[Any]:
        return self._source.chunks(light)

    def fingerprint(self) -> dict[str, Any]:
        first = self._prints[0]
        if self._sampler is not None:  # As the one loader that they make up together.
            size, rows = first["batch size"] * self._group.world_size, len(self._sampler.dataset)
            return first | {"batch size": size, "rows": rows, "shuffle": self._sampler.shuffle}
        return {"shards": list(self._prints)} if self._own else first

    def state_dict(self) -> dict[str, Any]:
        return self._source.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._source.load_state_dict(state)
        if self._known:
            self._count_batches()
        if state.get("epoch"):  # The first pass is over.
            self._watch = None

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
            for shares in zip(*results, strict=True):
                for result in filter(None, shares):
                    take(*result)

        def offer(*result: Any) -> None:
            waiting.append(result if self._latest_counts else None)
            if len(waiting) >= limit:
                flush()

        yield take if self.whole else offer
        flush()

    def _shares(
        self, batches: Generator[Any, None, None], start: int
    ) -> Generator[Any, None, None]:
        if self._watch is not None:  # After a pass that was cut short, rows would come again.
            self._watch = RowWatch(self._group)
        with closing(batches):
            for number in count(start):
                found = self._next(batches, number)
                if number == start:
                    self._count_batches()
                if not found and number == 0:
                    raise DataError(f"`{self._name}` gave no batches in any process.")
                if not found:
                    watch, self._watch = self._watch, None  # One pass has shown all that it can.
                    if watch is not None and watch.overlaps():
                        self._refuse()
                    return
                for (batch, samples, _), self._latest_counts in found:
                    self._recent.add(batch, samples)
                    if not self._latest_counts:
                        self._stand_ins.append(batch)
                    yield batch

    def _count_batches(self) -> None:
        """Take up the length of the epoch that has begun. All processes must call it."""
        own = self._source.batches
        lengths = [own] if self._known else self._group.all_gather(own)
        self.batches = None if None in lengths else max(each or 0 for each in lengths)

    def _next(self, batches: Iterator[Any], number: int) -> list[tuple[Drawn, bool]]:
        """Return what to yield for the next batch, each with whether it counts; none at the end."""
        batch = next(batches, None)
        drawn = None if batch is None else Drawn(batch, self._source.samples_in(batch))
        if self._known:
            return [] if drawn is None else [self._cut(drawn, number)]
        drawn = drawn and self._without_padding(drawn, number)
        mark = None if drawn is None else "" if self._own else _digest(drawn.batch)
        marks = self._group.all_gather(mark)
        if len(set(marks)) == 1 and mark != "":
            return [] if drawn is None else [self._cut(drawn, number)]
        self._differed = True
        if self._watch is not None and self._watch.add(drawn and drawn.batch):
            self._refuse()
        if drawn is not None and not self.whole and None not in marks:
            return [(drawn, True)]
        lender = next(rank for rank, each in enumerate(marks) if each is not None)
        lent = self._group.all_gather(drawn if self.whole or self._group.rank == lender else None)
        if self.whole:
            return [(map_leaves(self._move, each), True) for each in lent if each is not None]
        return [(map_leaves(self._move, lent[lender]), False) if drawn is None else (drawn, True)]

    def _cut(self, drawn: Drawn, number: int) -> tuple[Drawn, bool]:
        if self.whole or self._order is not None:
            return drawn, self._order is None or self._order.counts(number)
        batch, rows = drawn.batch, drawn.samples
        if rows is not None and can_cut(batch, rows):
            own, counts = self._portion.of(rows)
            return Drawn(cut(batch, own, rows), own.stop - own.start), counts
        warnings.warn(
            f"The batches of `{self._name}` cannot be cut along their first axis, so the processes "
            "take turns and gain no speed. Pass td.Batches(dataset, collate=...), or give each "
            "process its own batches with td.Sharded.",
            TreadleWarning,
            stacklevel=2,
        )
        return drawn, number % self._group.world_size == self._group.rank

    def _without_padding(self, drawn: Drawn, number: int) -> Drawn | None:
        """Drop the repeat with which a `DistributedSampler` evens out the processes."""
        if not self._padded:
            return drawn
        batch, rows = drawn.batch, drawn.samples
        left = real_samples(self._sampler) - number * self._prints[0]["batch size"]
        if left <= 0:
            return None
        if rows is not None and self._portion.least <= left < rows and can_cut(batch, rows):
            return Drawn(cut(batch, slice(left), rows), left)
        return drawn


def _digest(batch: Any) -> str:
    inside = [getattr(each, "__dict__", None) for each in leaves(batch, BatchObject)]
    return digest([batch, leaves(inside)], DIGESTED)


def _distributed_sampler(data: Any) -> Any:
    sampler = getattr(data, "sampler", None)
    plain = isinstance(data, DataLoader) and type(sampler) is DistributedSampler
    return sampler if plain and data.batch_size and data.sampler.num_replicas > 1 else None


def _is_plain_loader(data: Any) -> bool:
    """Tell whether a loader's samples are sure to be the same in every process."""
    plain = isinstance(data, DataLoader) and type(data.sampler) in (
        SequentialSampler,
        RandomSampler,
    )
    return plain and data.batch_size is not None and data.in_order
