"""Quicker ways through two of torch's CPU kernels, for the eager code of an update.

Attention draws its dropout mask inside C++, where only the dispatcher sees it. So each kernel is
wrapped there, once for the process: removing a kernel is not safe while another thread is in it.
Outside `quick_kernels`, and in other threads, a wrapper only calls torch's own kernel.
"""

import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

# Below these sizes torch's own kernels are as quick.
LEAST_MASK = 2**15
LEAST_POOLED, LEAST_CHANNELS = 2**15, 8
# Each element of a mask takes 16 bits, which are too coarse for a rare event.
LEVELS, RAREST = 2**16, 2**-10

_IN_FORCE: ContextVar[tuple[Any, ...]] = ContextVar("quick_kernels", default=())
_LIBRARY = torch.library.Library("aten", "IMPL")
_WRAPPING = threading.Lock()


@contextmanager
def quick_kernels(device: torch.device, masks: bool = True) -> Iterator[None]:
    """Use the quicker ways within the block, if `device` is the CPU.

    A backward pass that recomputes its forward pass must be in the block too, to get its masks.
    Without `masks`, every result is torch's own to the bit.
    """
    ways: tuple[Any, ...] = ()
    if device.type == "cpu":
        with _WRAPPING:
            _prepare_process()
        ways = (max_pool, draw_mask) if masks else (max_pool,)
    token = _IN_FORCE.set(ways)
    try:
        yield
    finally:
        _IN_FORCE.reset(token)


def draw_mask(
    original: Callable[..., Tensor], mask: Tensor, keep: float = 0.5, *, generator: Any = None
) -> Tensor:
    """Fill a large mask from bulk bits, keyed by 126 bits from torch's generator.

    torch draws 64 bits for each element, one at a time: half of a small transformer's update.
    """
    count = mask.numel()
    if count < LEAST_MASK or generator is not None or not RAREST <= keep <= 1 - RAREST:
        return original(mask, keep, generator=generator)
    key = torch.empty(2, dtype=torch.int64, device="cpu").random_().tolist()
    bits = np.random.SFC64(key).random_raw(-(-count // 4)).view(np.int16)[:count]
    kept = bits < round(keep * LEVELS) - LEVELS // 2
    # torch converts bytes sooner than booleans.
    return mask.copy_(torch.from_numpy(kept.view(np.uint8)).view(mask.shape))


def max_pool(original: Callable[..., Any], images: Tensor, *window: Any) -> Any:
    """Pool channels-last, the only layout for which torch uses vector instructions.

    The results are torch's own in values and layout, so the rest of the model sees no change.
    """
    channels_first = images.ndim == 4 and images.is_contiguous() and images.shape[2:] != (1, 1)
    # The other kernel counts places in integers as wide as the values, so bytes would not do.
    suits = channels_first and images.is_floating_point()
    if not suits or images.numel() < LEAST_POOLED or images.shape[1] < LEAST_CHANNELS:
        return original(images, *window)
    results = original(images.contiguous(memory_format=torch.channels_last), *window)
    return tuple(each.clone(memory_format=torch.contiguous_format) for each in results)


@cache
def _prepare_process() -> None:
    _wrap("bernoulli_.float", draw_mask)
    _wrap("max_pool2d_with_indices", max_pool)
    # A step frees all its buffers by its end. glibc hands them back to the system, to be faulted
    # in again at the next step, unless it has once seen a block this large.
    torch.empty(30_000_000, dtype=torch.uint8, device="cpu")


def _wrap(operator: str, quicker: Callable[..., Any]) -> None:
    original = torch.library.get_kernel(f"aten::{operator}", "CPU").call_boxed

    def kernel(keys: Any, *arguments: Any, **options: Any) -> Any:
        if quicker in _IN_FORCE.get():
            return quicker(partial(original, keys), *arguments, **options)
        return original(keys, *arguments, **options)

    untraced = torch.compiler.disable(kernel)  # It may run in code that the user compiled in part.
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        _LIBRARY.impl(operator, untraced, "CPU", with_keyset=True, allow_override=True)
