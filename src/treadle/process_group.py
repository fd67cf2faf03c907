"""The collectives through which ranks talk, as they are for a single process."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import TypeVar

from torch import Tensor

from treadle.randomness import derive_seed

T = TypeVar("T")


class Group:
    """One process alone. On many ranks, all must call each collective together.

    Attributes:
        rank: This process's number. Number 0 is the main one, which prints and writes.
        world_size: The number of processes.
        broken: Whether an error has parted the processes.
    """

    rank = 0
    world_size = 1
    broken = False

    def all_gather(self, value: T) -> list[T]:
        """Give every process's `value`, by rank. Tensors arrive on the CPU."""
        return [value]

    def broadcast(self, function: Callable[[], T]) -> T:
        """Call `function` in the main process alone, and give its result or its error to all."""
        return function()

    def all_reduce(self, tensor: Tensor) -> None:
        """Replace `tensor` with its sum over the processes."""

    def broadcast_tensors(self, tensors: Iterable[Tensor]) -> None:
        """Overwrite each tensor with the main process's."""

    def rank_seed(self, seed: int) -> int:
        """Give a seed that differs from process to process. The main one keeps `seed`."""
        return derive_seed(seed, "rank", self.rank) if self.rank else seed

    def together(self) -> AbstractContextManager[None]:
        """Give a context from which an error in one process releases all the others."""
        return nullcontext()

    def alone(self) -> AbstractContextManager[None]:
        """Give a context in which this process acts as a group of one."""
        return nullcontext()

    def abort(self) -> None:
        """Hang up, so that no other process waits for this one."""
