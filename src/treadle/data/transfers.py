"""Bring data to a GPU without making the host wait for it."""

from functools import cache

import torch
from torch import Tensor

# Data stays on the device if it takes no more than this share of the memory that is free.
MAX_MEMORY_FRACTION = 0.2


def fits_on(device: torch.device, size: int) -> bool:
    """Tell whether this many bytes of data can stay on a device, with room left to train."""
    return (
        device.type == "cuda" and size <= MAX_MEMORY_FRACTION * torch.cuda.mem_get_info(device)[0]
    )


def send(tensor: Tensor, device: torch.device, dtype: torch.dtype) -> Tensor:
    """Copy a host tensor to a GPU, beside whatever that is still working on."""
    # A pinned copy of our own, since the caller may fill its memory again at once.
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
