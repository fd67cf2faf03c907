"""Several loaders in one step: each batch is a tuple or dict with a batch from each of them.

An epoch lasts until every member has been read through once, and one that ends sooner starts its
next pass. An iterator cannot start again: it continues across epochs, and its end is the epoch's.
"""

from collections.abc import Callable, Generator, Iterable, Mapping
from itertools import count
from typing import Any

from torch.utils.data import Dataset, DistributedSampler

from treadle.data.arrays import is_array
from treadle.data.counting import ARRAYS, SampleCounts, ZippedCount
from treadle.data.datasets import Batches
from treadle.data.huggingface import is_huggingface
from treadle.data.sharded import Replicated, Sharded
from treadle.data.source import Settings, Source
from treadle.data.streams import IteratorSource, StreamSource, parts_of
from treadle.data.windows import Windows
from treadle.errors import DataError
from treadle.nested import leaves, sequence_like
from treadle.process_group import Group

Pass = Generator[Any, None, None]


def loaders_in(data: Any) -> dict[Any, Any]:
    """Return the items of a tuple or dict of loaders, by position or key; `{}` for other data.

    A bare array is never a member: beside a Dataset, it would be meant to line up with its rows.
    """
    if not isinstance(data, tuple | Mapping) or is_array(data):
        return {}
    members = dict(data) if isinstance(data, Mapping) else dict(enumerate(data))
    others = [each for each in members.values() if not _is_loader(each)]
    grouped = all(isinstance(each, tuple | Mapping) for each in others)
    return members if grouped and len(others) < len(members) else {}


def _is_loader(data: Any) -> bool:
    if isinstance(data, list):
        return bool(data) and isinstance(data[0], tuple | Mapping) and bool(leaves(data[0], ARRAYS))
    if isinstance(data, Dataset | Batches | Windows | Sharded | Replicated) or is_huggingface(data):
        return True
    return isinstance(data, Iterable) and not hasattr(data, "__getitem__") and not is_array(data)


class ZippedSource(Source):
    """The sources of the `loaders_in` some data, read side by side."""

    def __init__(self, data: Any, sources: list[Source], settings: Settings) -> None:
        self._data, self._sources, self._settings = data, sources, settings
        self._keys = list(loaders_in(data))
        self._continues = [isinstance(each, IteratorSource) for each in sources]
        self.shuffled = any(each.shuffled for each in sources)
        self.set_epoch_ids = {at for each in sources for at in each.set_epoch_ids}
        self._recent = SampleCounts(settings.window)
        self._epoch: int | None = None
        # For each member: the number of its first pass in this epoch, and the step of each start.
        self._first_passes: list[int] = []
        self._starts: list[list[int]] = []
        self._count_batches()
        if not settings.training and len({each.batches for each in sources} - {None}) > 1:
            raise self._unequal()

    def join(self, group: Group, same: bool, own_draws: bool) -> None:
        """Set up for distributed training, as `StreamSource.join` does."""
        for data, source in zip(loaders_in(self._data).values(), self._sources, strict=True):
            sampled = any(isinstance(part, DistributedSampler) for part in parts_of(data))
            if sampled and not self._settings.training:
                raise DataError(
                    f"A loader in `{self._settings.name}` has a DistributedSampler, which may "
                    "repeat samples. Leave the sampler out: treadle shards each batch."
                )
            if isinstance(source, StreamSource):
                source.join(group, same, own_draws or sampled)

    def epoch(self, epoch: int, start: int = 0) -> Pass:
        if epoch != self._epoch:
            pairs = zip(self._first_passes, self._starts, strict=True)
            following = [first + len(starts) for first, starts in pairs]
            self._first_passes = following or [epoch] * len(self._sources)
            self._epoch, self._starts = epoch, [[0] for _ in self._sources]
        self._starts = [[at for at in starts if at <= start] for starts in self._starts]

        def open_pass(member: int, step: int) -> Pass:
            starts = self._starts[member]
            number = self._first_passes[member] + len(starts) - 1
            return self._sources[member].epoch(number, step - starts[-1])

        yield from self._zip(open_pass, self._starts, start)

    def once(self) -> Pass:
        starts = [[0] for _ in self._sources]
        return self._zip(lambda member, _: self._sources[member].once(), starts, 0)

    def _zip(self, open_pass: Callable[[int, int], Pass], starts: list[list[int]], at: int) -> Pass:
        members = range(len(self._sources))
        passes = [open_pass(member, at) for member in members]
        try:
            for step in count(at):
                # Only members in their first pass are read until it is sure that the epoch goes on.
                fresh = [m for m in members if len(starts[m]) == 1 and not self._continues[m]]
                found = {member: next(passes[member], None) for member in fresh}
                ended = [batch is None for batch in found.values()]
                if any(ended) and not all(ended) and not self._settings.training:
                    raise self._unequal()
                if not all(self._continues) and all(ended):
                    return
                for member in members:
                    batch = found[member] if member in found else next(passes[member], None)
                    if batch is None and not self._continues[member]:
                        starts[member].append(step)
                        passes[member] = open_pass(member, step)
                        batch = next(passes[member], None)
                    if batch is None:
                        return
                    found[member] = batch
                self._count_batches()
                batches = [found[member] for member in members]
                batch = self._combine(batches)
                self._recent.add(batch, self._count_samples(batches))
                yield batch
        finally:
            for each in passes:
                each.close()

    def _combine(self, batches: list[Any]) -> Any:
        if isinstance(self._data, Mapping):
            return dict(zip(self._keys, batches, strict=True))
        return sequence_like(self._data, batches)

    def _count_samples(self, batches: list[Any]) -> ZippedCount | None:
        counts = [each.samples_in(b) or 0 for each, b in zip(self._sources, batches, strict=True)]
        return ZippedCount(counts) if all(counts) else None

    def _count_batches(self) -> None:
        pairs = zip(self._sources, self._continues, strict=True)
        lengths: list[Any] = [source.batches for source, continues in pairs if not continues]
        self.batches = None if None in lengths else max(lengths, default=None)

    def _unequal(self) -> DataError:
        lengths = {key: each.batches for key, each in zip(self._keys, self._sources, strict=True)}
        return DataError(
            f"The loaders in `{self._settings.name}` differ in their number of batches, {lengths}, "
            "so an evaluation would leave out samples or count them twice. Choose batch sizes that "
            "give each the same number, or evaluate on one at a time. In a fit, that is "
            "valid={name: td.ValidationSet(loader), ...}."
        )

    def peek(self) -> None:
        return None

    def samples_in(self, batch: Any) -> int | None:
        return self._recent.get(batch)

    def require_order(self, result: str, other_remedy: str) -> None:
        raise DataError(
            f"`data` holds several loaders, so it is unknown which {result} is whose. Pass one."
        )

    def fingerprint(self) -> dict[str, Any]:
        described = [source.fingerprint() for source in self._sources]
        return {"kind": "loaders", "keys": list(map(str, self._keys)), "loaders": described}

    def state_dict(self) -> dict[str, Any]:
        return {
            "epoch": self._epoch,
            "first_passes": list(self._first_passes),
            "starts": list(map(list, self._starts)),
            "members": [source.state_dict() for source in self._sources],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._epoch, self._first_passes = state["epoch"], list(state["first_passes"])
        self._starts = list(map(list, state["starts"]))
        # A resume on another number of ranks sets these.
        overrides = {key: state[key] for key in ("digest", "borrowed") if key in state}
        for source, own in zip(self._sources, state["members"], strict=True):
            source.load_state_dict(own and own | overrides)
        self._count_batches()
