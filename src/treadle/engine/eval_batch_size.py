"""Evaluate in larger batches, where that can change nothing but rounding.

The size follows from the call alone, so a set scores the same each time, and in a resumed run.
"""

from collections.abc import Generator
from typing import Any

import torch
from torch import nn

from treadle.data import Source
from treadle.data.memory import MemorySource
from treadle.engine.forward import Forward
from treadle.engine.parts import Parts
from treadle.engine.signals import Signals
from treadle.internals import has_forward_hooks
from treadle.nested import leaves

# A smaller set takes a few milliseconds either way.
LEAST_ROWS = 4096
# The most numbers in one layer's result. On a CPU, more would leave the cache.
MOST_VALUES = {"cpu": 2**18, "accelerator": 2**22}

_ROW_WISE = frozenset({
    nn.Sequential, nn.Linear, nn.Identity, nn.Dropout, nn.AlphaDropout, nn.ReLU, nn.ReLU6,
    nn.LeakyReLU, nn.PReLU, nn.ELU, nn.SELU, nn.CELU, nn.GELU, nn.SiLU, nn.Mish, nn.Tanh,
    nn.Sigmoid, nn.LogSigmoid, nn.Softplus, nn.Softsign, nn.Hardtanh, nn.Hardswish, nn.Hardsigmoid,
})  # fmt: skip


def evaluation_batches(
    parts: Parts, forward: Forward, source: Source
) -> tuple[Generator[Any, None, None], int | None]:
    """Return the batches of one pass, and their number if it is known."""
    if isinstance(source, MemorySource) and source.free_size:
        rows = source.order.rows
        if rows >= LEAST_ROWS and is_row_wise(parts, forward):
            size = _widest_batch(parts, source)
            if size > source.order.size:
                starts = range(0, rows, size)
                spans = (torch.arange(at, min(at + size, rows), device="cpu") for at in starts)
                return (source.take(span) for span in spans), len(starts)
    return source.once(), source.batches


def is_row_wise(parts: Parts, forward: Forward) -> bool:
    """Return whether rows are known not to affect each other, and no user code sees them."""
    # A signal must not change a validation that it lets finish.
    watched = any(type(each) is not Signals for each in parts.events.listeners["after_batch"])
    changed = forward.batch_transforms or forward.output_transforms or forward.prediction_transforms
    plain = getattr(forward.task, "row_wise", False) and not watched and not changed
    return plain and _is_row_wise(parts.model)


def _is_row_wise(module: Any) -> bool:
    kind = type(module)
    known = (
        kind in _ROW_WISE
        or (kind is nn.BatchNorm1d and module.running_mean is not None)
        or (kind is nn.LayerNorm and len(module.normalized_shape) == 1)
        or (kind is nn.Flatten and module.start_dim == 1)
        or (kind in (nn.Softmax, nn.LogSoftmax) and module.dim in (1, -1))
    )
    if not known or has_forward_hooks(module) or "forward" in vars(module):
        return False
    return kind is not nn.Sequential or all(map(_is_row_wise, module))


def _widest_batch(parts: Parts, source: MemorySource) -> int:
    row = leaves(source.take(torch.zeros(1, dtype=torch.int64, device="cpu")))
    layers = [module for module in parts.model.modules() if isinstance(module, nn.Linear)]
    if row[0].ndim < 2 or not layers:
        return 0
    # A row may be a sequence, each of whose places goes through the layers.
    places = row[0].numel() // max(layers[0].in_features, 1)
    widths = [tensor.numel() for tensor in row] + [places * each.out_features for each in layers]
    return MOST_VALUES["cpu" if parts.device.type == "cpu" else "accelerator"] // max(1, *widths)
