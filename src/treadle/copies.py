"""Copy a state, with tied tensors copied once."""

import copy
from collections import OrderedDict
from typing import Any, TypeVar

import torch
from torch import Tensor

from treadle.nested import leaves

T = TypeVar("T")
ATOMS = {bool, int, float, str, bytes, type(None)}


def identity(tensor: Tensor) -> tuple[object, ...]:
    """Give what is equal for two dense tensors only if they are the same view of one memory."""
    view = tensor.dtype, tensor.shape, tensor.stride(), tensor.is_conj(), tensor.is_neg()
    return tensor.device, tensor.data_ptr(), view


def host_copy(state: T) -> T:
    """Give a copy that later training cannot change, and that takes none of a device's memory.

    >>> weight = torch.ones(1)
    >>> copied = host_copy({"tied": [weight, weight.detach()]})["tied"]
    >>> copied[0] is copied[1], copied[0] is weight
    (True, False)
    """
    tensors: dict[object, Tensor] = {}

    # `deepcopy` alone is three times slower, which a best copy in each short epoch shows.
    def walk(value: Any) -> Any:
        kind = type(value)
        if kind in ATOMS:
            return value
        if isinstance(value, Tensor):
            dense = kind is Tensor and value.layout is torch.strided
            place = identity(value) if dense else id(value)
            if place not in tensors:
                tensors[place] = value.detach().to("cpu", copy=True)
            return tensors[place]
        if kind is list or kind is tuple:
            return kind(map(walk, value))
        if kind is dict or kind is OrderedDict:
            same = value.copy() if kind is dict else copy.copy(value)  # Keeps torch's metadata.
            same.update({key: walk(item) for key, item in value.items()})
            return same
        return copy.deepcopy(value, {id(tensor): walk(tensor) for tensor in leaves(value)})

    return walk(state)
