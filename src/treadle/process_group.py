"""The collectives that ranks call together, as they are for a single process."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import TypeVar

from torch import Tensor

from treadle.randomness import derive_seed

T = TypeVar("T")


class Group:
    """A process group of one rank. On many ranks, all must call each collective together.

    Attributes:
        rank: This process's rank in the group. Rank 0 prints and writes.
        world_size: The number of ranks.
        broken: Whether the group has been aborted after an error.
    """

    rank = 0
    world_size = 1
    broken = False

    def all_gather(self, value: T) -> list[T]:
        """Return every rank's `value`, in the order of the ranks. Tensors arrive on the CPU."""
        return [value]

    def broadcast(self, function: Callable[[], T]) -> T:
        """Call `function` on rank 0 alone, and return its result or raise its error on all."""
        return function()

    def all_reduce(self, tensor: Tensor) -> None:
        """Replace `tensor` with its sum over the ranks."""

    def broadcast_tensors(self, tensors: Iterable[Tensor]) -> None:
        """Overwrite each tensor with rank 0's."""

    def subgroup(self, partition: list[list[int]]) -> "Group":
        """Split the ranks into these groups, and return the one that this rank is in."""
        return self

    def rank_seed(self, seed: int) -> int:
        """Return a seed that differs from rank to rank. Rank 0 keeps `seed`."""
        return derive_seed(seed, "rank", self.rank) if self.rank else seed

    def together(self) -> AbstractContextManager[None]:
        """Return a context in which an error on one rank aborts the group."""
        return nullcontext()

    def alone(self) -> AbstractContextManager[None]:
        """Return a context in which this rank acts as a group of one."""
        return nullcontext()

    def on_abort(self, release: Callable[[], None]) -> AbstractContextManager[None]:
        """Return a context in which `abort` first calls `release`, to free what holds the group."""
        return nullcontext()

    def abort(self) -> None:
        """Close the connections without a collective, so that no other rank waits for this one."""
