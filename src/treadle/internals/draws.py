"""Random draws that do not depend on how a tensor lies in memory."""

from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode


class RowMajorDraws(TorchDispatchMode):
    """A context that fills tensors in row-major order, as `vmap` does, and not in memory order."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.ops.aten.native_dropout.default and args[2] and args[1] < 1:
            tensor, kept = args[0], 1 - args[1]
            mask = tensor.new_empty(tensor.shape).bernoulli_(kept)
            return tensor * mask / kept, mask.bool()
        if torch.Tag.nondeterministic_seeded in func.tags and func._schema.name.endswith("_"):
            return args[0].copy_(func(args[0].contiguous(), *args[1:], **kwargs))
        return func(*args, **kwargs)
