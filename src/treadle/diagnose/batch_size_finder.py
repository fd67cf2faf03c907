"""Find the largest batch that fits in memory, by trial updates that are undone.

An accelerator raises an error when it is full, so sizes are simply tried. A host kills the process,
so there each trial is measured, and the next is only so much larger that it must still fit.
"""

import gc
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from treadle.data import is_batched
from treadle.diagnose.memory import available_memory, is_out_of_memory, peak_memory
from treadle.diagnose.trial import Subject, scratch
from treadle.engine.parts import Parts
from treadle.errors import SettingError
from treadle.optim import checks

# The first makes the optimizer's state, and the second may get an epoch's short last batch.
UPDATES = 3
# Memory may grow as this power of the batch size, as it does in a loss over all triplets.
STEEPEST_GROWTH = 3
# A measurement varies by more than this, so a closer search would be wasted.
NOISE = 0.05
# The trial's copies of the weights and of the optimizer's state, the gradients and temporaries.
COPIES_OF_WEIGHTS = 8


def find_batch_size(
    trainer: Subject, parts: Parts, train: Any, largest: int, memory: int | None, **arguments: Any
) -> int:
    """Return the largest size, up to `largest`, at which a few updates fit."""
    largest = checks.count("largest", largest, low=1)
    if parts.group.world_size > 1:
        raise SettingError(
            "find_batch_size needs a single process: a rank that runs out of memory would leave "
            "the others waiting. Run it alone, and multiply the result by the world size."
        )
    if is_batched(train):
        raise SettingError(
            f"`train` is already batched (it is a {type(train).__name__}). Pass arrays, a Dataset, "
            "or td.Batches(dataset, collate=...)."
        )
    if on_cpu := parts.device.type == "cpu":
        _free_memory(COPIES_OF_WEIGHTS * sum(p.nbytes for p in parts.model.parameters()))
    trial = partial(scratch, trainer, parts, "find_batch_size", {"train": train})
    with trial():  # Whose copies take memory too.
        budget, room = _limits(parts, memory)
        largest = min(largest, parts.open(train, "train", "auto").samples or largest)

    def measure(size: int) -> int | None:
        fit = partial(trainer.fit, train, steps=UPDATES, batch_size=size, progress=False)
        with trial():
            peak = _peak_of(partial(fit, **arguments), measured=on_cpu)
            gc.collect()  # A failed update's tensors must go before the state is put back.
            getattr(torch.get_device_module(parts.device), "empty_cache", lambda: None)()
        return peak

    fits, fails, precision = 0, largest + 1, 1
    size = min(2, largest)  # BatchNorm cannot train on one sample.
    while fails - fits > precision:
        if (peak := measure(size)) is None or peak > budget:
            fails, precision = size, 1 if peak is None else max(1, int(fits * NOISE))
        else:
            fits, safe = size, size * min(2, (room / max(peak, 1)) ** (1 / STEEPEST_GROWTH))
        # Double until a size fails, and then bisect.
        size = min(max(int(safe), fits + 1), largest) if fails > largest else (fits + fails) // 2
    if not fits:
        raise SettingError(
            "Not even a batch of 1 fits in memory. Try precision='bf16', freezing layers, an "
            "optimizer with less state, or parallel='fsdp'."
        )
    return fits


def _limits(parts: Parts, memory: float | None) -> tuple[float, float]:
    """Return the bytes that a batch may need to count as fitting, and those that a trial may."""
    if parts.device.type != "cpu":
        if memory is not None:
            raise SettingError(
                f"memory={memory!r} is a budget for the CPU. On {parts.device.type}, leave it out: "
                "the device reports when it is full."
            )
        return torch.inf, torch.inf
    memory, free = None if memory is None else checks.positive("memory", memory), _free_memory()
    if memory is not None and memory > free / 2:
        raise SettingError(
            f"memory={memory:,.0f} leaves no room to try larger batches safely. Pass at most half "
            f"of the {free:,} bytes that are free."
        )
    return memory or free / 2, 0.75 * free  # The rest is for a loader's workers, and for error.


def _free_memory(needed: int = 0) -> int:
    if (free := available_memory()) is None:
        raise SettingError(
            "Running out of memory on a CPU kills the process, and treadle can measure it only on "
            "Linux. Train on an accelerator, or choose batch_size by hand."
        )
    if needed > free:
        raise SettingError(
            f"A trial may take {needed:,} bytes at any batch size and only {free:,} are free, so "
            "it could get the process killed. Free some memory, or choose batch_size by hand."
        )
    return free


def _peak_of(fit: Callable[[], object], measured: bool) -> int | None:
    """Return the bytes that `fit` needs (0 unless `measured`), or None if it runs out of memory."""
    try:
        if measured:
            return peak_memory(fit)
        fit()
    except Exception as error:
        if is_out_of_memory(error):
            return None
        raise
    return 0
