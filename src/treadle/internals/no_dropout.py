"""Switch dropout off in train mode, however a model spells it."""

from typing import Any

import torch

from treadle.internals.interception import _Mode

aten = torch.ops.aten


class WithoutDropout(_Mode):
    """Keeps every element. On a CPU each is still scaled up, alike at every position."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if func.overloadpacket is aten.bernoulli_:
            return args[0].fill_(1)
        if func is aten.native_dropout.default:
            return args[0] / (1 - args[1]), torch.ones_like(args[0], dtype=torch.bool)
        names = [argument.name for argument in func._schema.arguments]
        if "dropout_p" in kwargs:
            kwargs["dropout_p"] = 0.0
        elif "dropout_p" in names[: len(args)]:
            args = [0.0 if name == "dropout_p" else a for name, a in zip(names, args, strict=False)]
        return func(*args, **kwargs)
