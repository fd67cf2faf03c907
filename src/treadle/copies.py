"""Copy a state, with tied tensors copied once, and copy modules that `deepcopy` refuses."""

import copy
import io
import threading
from collections import OrderedDict
from collections.abc import Iterable
from types import ModuleType
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from treadle.internals.copy_on_write import address
from treadle.nested import leaves

T = TypeVar("T")
ATOMS = {bool, int, float, str, bytes, type(None)}
HANDLES = (type(threading.Lock()), type(threading.RLock()), io.IOBase, ModuleType)


def identity(tensor: Tensor) -> tuple[object, ...]:
    """Return what is equal for two tensors only if they are the same view of one memory."""
    if type(tensor) not in (Tensor, nn.Parameter) or tensor.layout is not torch.strided:
        return (id(tensor),)
    view = tensor.dtype, tensor.shape, tensor.stride(), tensor.is_conj(), tensor.is_neg()
    return tensor.device, address(tensor) if tensor.is_cpu else tensor.data_ptr(), view


def host_copy(state: T, made: Iterable[tuple[Tensor, Tensor]] = ()) -> T:
    """Return a deep copy whose tensors are on the CPU. Tied tensors stay tied.

    `made` pairs some of its tensors with copies to use for them.

    >>> weight = torch.ones(1)
    >>> copied = host_copy({"tied": [weight, weight.detach()]})["tied"]
    >>> copied[0] is copied[1], copied[0] is weight
    (True, False)
    """
    tensors: dict[object, Tensor] = {identity(tensor): copied for tensor, copied in made}

    # `deepcopy` alone is three times slower, which a best copy in each short epoch shows.
    def walk(value: Any) -> Any:
        kind = type(value)
        if kind in ATOMS:
            return value
        if isinstance(value, Tensor):
            place = identity(value)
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


class Detaching(TorchFunctionMode):
    """Lets `deepcopy` take a computed tensor, such as the weight that `weight_norm` leaves."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__deepcopy__ and not args[0].is_leaf:
            return args[0].detach().clone()
        return func(*args, **kwargs or {})


def deep_copy(value: T, memo: dict[int, Any] | None = None) -> T:
    """Return `copy.deepcopy(value)`, also for modules with computed tensors, locks or open files.

    The copy shares those locks and files.

    >>> layer = nn.Linear(1, 1)
    >>> layer.latest = layer(torch.ones(1))
    >>> torch.equal(deep_copy(layer).latest, layer.latest)
    True
    """
    memo = {} if memo is None else memo
    for root in leaves(value, nn.Module):
        for module in root.modules():
            memo |= {id(item): item for item in vars(module).values() if isinstance(item, HANDLES)}
    with Detaching():
        return copy.deepcopy(value, memo)
