"""Copy each batch's results to the CPU without a GPU sync at every batch."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from treadle.nested import leaves, map_leaves

DEFERRING_DEVICES = ("cuda",)
# The host syncs once this many batches, or this many elements, are pending.
MAX_BATCHES = 32
MOST_VALUES = 2**22


class AsyncToHost:
    """Call `take` for each batch in order, with all arguments but the first moved to the CPU.

    Args:
        shared: Whether results are all-gathered across ranks, which needs each one at once.
    """

    def __init__(self, take: Callable[..., None], device: torch.device, shared: bool) -> None:
        self._take, self._device = take, device
        self._defers = device.type in DEFERRING_DEVICES and not shared
        self._pending: list[tuple[Any, ...]] = []
        self._values = 0
        self._fetches = self._defers or shared or device.type != "cpu"

    def add(self, kept: Any, *results: Any) -> None:
        """Queue one batch's results. Call `flush` after the last batch."""
        if not self._fetches:
            self._take(kept, *results)
            return
        self._pending.append((kept, *map_leaves(self._fetch, results)))
        self._values += sum(tensor.numel() for tensor in leaves((kept, results)))
        if not self._defers or len(self._pending) >= MAX_BATCHES or self._values >= MOST_VALUES:
            self.flush()

    def _fetch(self, tensor: Tensor) -> Tensor:
        # The copy is on the batch's stream, so it runs before the next batch can overwrite it.
        queued = self._defers and tensor.layout == torch.strided
        return tensor.detach().to("cpu", non_blocking=queued, copy=True)

    def flush(self) -> None:
        """Wait for the pending copies, and pass them to `take`."""
        waiting, self._pending, self._values = self._pending, [], 0
        if waiting and self._defers:
            torch.get_device_module(self._device).synchronize(self._device)  # GPU sync.
        for results in waiting:
            self._take(*results)
