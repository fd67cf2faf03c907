"""Detect an unseeded split, with which one rank would train on another's validation rows.

True shards have no samples in common. Subsets that each rank has drawn for itself from one data set
have many.
"""

import math
import zlib
from contextlib import ExitStack
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import Subset, SubsetRandomSampler

from treadle.data import batch_length
from treadle.data.fingerprints import (
    HASHED_SAMPLES,
    HASHED_TYPES,
    digest,
    private_generators,
    shallow_copy,
    spread,
    tensor_bytes,
)
from treadle.distributed.batch_shards import can_cut
from treadle.generators import get_state, reseed, set_state
from treadle.nested import leaves
from treadle.process_group import Group
from treadle.randomness import seeded

LEAST_SAMPLES = 256
WATCHED_ROWS = 2**17


def samples_differ(dataset: Any, group: Group) -> bool:
    """Return whether a few samples of a map-style Dataset are known to differ between ranks."""
    rows = spread(len(dataset), HASHED_SAMPLES).tolist()
    first, second = _read(dataset, rows), _read(dataset, rows)
    found = group.all_gather(first if first == second else [])
    return all(found) and any(each != found[0] for each in found)


def indices_overlap(dataset: Any, sampler: Any, group: Group) -> bool:
    """Return whether the row numbers that a `Subset` or a sampler lists are partly the same."""
    chooser = sampler if type(sampler) is SubsetRandomSampler else dataset
    listed = isinstance(chooser, SubsetRandomSampler | Subset)
    parts = _distinct(group.all_gather(list(map(int, chooser.indices)) if listed else []))
    return sum(len(set(part)) for part in parts) > len(set().union(*parts))


def samples_overlap(dataset: Any, group: Group) -> bool:
    """Return whether the ranks' map-style Datasets hold partly the same samples.

    Two draws of `8 * sqrt(n)` from the same `n` samples have about 64 in common.
    """
    total = max(len(dataset), 1)
    count = min(max(8 * math.isqrt(total), LEAST_SAMPLES), len(dataset))
    rows = np.random.default_rng(0).choice(total, count, replace=False)
    found = group.all_gather((_read(dataset, sorted(rows.tolist())), count / total))
    return _overlap(_distinct([sums for sums, _ in found]), max(read for _, read in found))


class OverlapCheck:
    """Compares the rows of batches that differ between the ranks, as they come."""

    def __init__(self, group: Group) -> None:
        self._group = group
        self._sums: list[int] = []
        self._batches = 0

    def add(self, batch: Any) -> bool:
        """Add a batch or `None`. Return whether rows overlap, checking at powers of two."""
        if leaves(batch) and len(self._sums) < WATCHED_ROWS:
            self._sums += _row_checksums(batch)
        self._batches += 1
        return self._batches.bit_count() == 1 and self.overlaps()

    def overlaps(self) -> bool:
        """Return whether the rows so far overlap. A few are equal by chance."""
        return bool(self._batches) and _overlap(self._group.all_gather(self._sums), chance=10)


def _distinct(parts: list[list[int]]) -> list[list[int]]:
    """Drop duplicates: a `DistributedSampler` may go on to shard data that is identical."""
    return [list(part) for part in {tuple(part) for part in parts}]


def _overlap(parts: list[list[int]], fraction_read: float = 1.0, chance: int = 0) -> bool:
    total, distinct = sum(map(len, parts)), sum(len(set(part)) for part in parts)
    shared = distinct - len(set().union(*parts))
    # True shards share equal rows about as often as each repeats them.
    return shared > total * fraction_read / 20 + len(parts) * (2 * (total - distinct) + chance)


def _read(dataset: Any, rows: list[int]) -> list[int]:
    """Return a checksum of each of these samples, all read from the same RNG state."""
    sums = []
    with ExitStack() as undo:
        generators = private_generators([dataset])
        for generator in generators:
            undo.callback(set_state, generator, get_state(generator))
        try:
            twin = shallow_copy(dataset)
            for row in rows:
                for generator in generators:
                    reseed(generator)
                with seeded(0):
                    sums.append(int(digest(twin[row], HASHED_TYPES), 16))
        except Exception:  # It may take other keys than numbers, or work in workers only.
            return []
    return sums


def _row_checksums(batch: Any) -> list[int]:
    tensors = [tensor for tensor in leaves(batch, Tensor) if tensor.ndim and tensor.numel()]
    if not tensors or not can_cut(batch, rows := batch_length(batch)):
        return []
    sums = [0] * rows
    for tensor in tensors:
        table = np.frombuffer(tensor_bytes(tensor), np.uint8).reshape(rows, -1)
        sums = [zlib.crc32(row.data, old) for row, old in zip(table, sums, strict=True)]
    return sums
