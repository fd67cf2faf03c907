"""Keep a step's memory from being returned to the system after every step."""

from functools import cache

import torch


@cache
def warm_allocator() -> None:
    """Allocate and free one large block.

    A step frees all its buffers by its end. glibc returns them to the system, to be faulted in
    again at the next step, unless it has once seen a block this large.
    """
    torch.empty(30_000_000, dtype=torch.uint8, device="cpu")
