"""Non-blocking host-to-GPU copies, through pinned memory and a side stream."""

from functools import cache

import torch
from torch import Tensor

# In-memory data is cached on the GPU if it takes at most this fraction of the free memory.
MAX_MEMORY_FRACTION = 0.2


def fits_on(device: torch.device, size: int) -> bool:
    """Return whether `size` bytes of data can be cached on `device` with room left to train."""
    return (
        device.type == "cuda" and size <= MAX_MEMORY_FRACTION * torch.cuda.mem_get_info(device)[0]
    )


def send(tensor: Tensor, device: torch.device, dtype: torch.dtype) -> Tensor:
    """Copy a CPU tensor to a GPU, overlapping with the work already queued there."""
    # Always a new pinned buffer, since the caller may reuse its own at once.
    pinned = torch.empty_like(tensor, dtype=dtype, pin_memory=True).copy_(tensor)
    working, copying = torch.cuda.current_stream(device), _stream(device)
    with torch.cuda.stream(copying):
        sent = pinned.to(device, non_blocking=True)
    working.wait_stream(copying)
    sent.record_stream(working)
    return sent


@cache
def _stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
