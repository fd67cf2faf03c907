"""Copy a trainer's state, and give the weights that it serves."""

import copy
from collections import OrderedDict
from typing import Any

import torch
from torch import Tensor, nn

from treadle.engine.evaluation import evaluation_weights, substituted
from treadle.engine.parts import Parts
from treadle.nested import leaves, map_leaves
from treadle.optim.splitting import rejoined
from treadle.randomness import CPU
from treadle.runs.weights import plain_key

State = dict[str, Any]
# These parts are copies already, and are long.
FRESH = ("random", "history")
ATOMS = {bool, int, float, str, bytes, type(None)}


def copied(state: State) -> State:
    """Give a copy on the host that later training cannot change."""
    tensors: dict[Any, Tensor] = {}

    # `deepcopy` alone is three times slower, which a best checkpoint in each short epoch shows.
    def walk(value: Any) -> Any:
        kind = type(value)
        if kind in ATOMS:
            return value
        if isinstance(value, Tensor):
            place: Any = id(value)
            if kind is Tensor and value.layout is torch.strided:  # Tied ones are copied once.
                place = value.data_ptr(), value.device, value.dtype, value.shape, value.stride()
            if place not in tensors:
                tensors[place] = value.detach().to(CPU, copy=True)
            return tensors[place]
        if kind is list or kind is tuple:
            return kind(map(walk, value))
        if kind is dict or kind is OrderedDict:
            same = value.copy() if kind is dict else copy.copy(value)  # Keeps torch's metadata.
            same.update({key: walk(item) for key, item in value.items()})
            return same
        return copy.deepcopy(value)

    return {name: part if name in FRESH else walk(part) for name, part in state.items()}


def size(state: Any) -> int:
    """Count the bytes of the tensors in `state`."""
    return sum(tensor.numel() * tensor.element_size() for tensor in leaves(state))


def is_lazy(model: nn.Module) -> bool:
    """Whether some weights are yet to be made, by the first batch."""
    return any(map(nn.parameter.is_lazy, (*model.parameters(), *model.buffers())))


def served_weights(parts: Parts) -> State:
    """Give the weights that evaluation uses, averages included, under the plain model's keys."""
    model = parts.model
    standing_in = evaluation_weights(parts)
    with substituted(model, standing_in):
        if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
            model = model.module
        weights = {plain_key(key): value for key, value in model.state_dict().items()}
        # A sharded model holds a stand-in's values in its own memory, and only for now.
        return map_leaves(torch.clone, weights) if standing_in and parts.layout.sharded else weights


def at_rest(state: State) -> State:
    """Turn a state from within a fit into one for use between fits, with no schedule applied."""
    resting = {name: part for name, part in state.items() if name != "fit"}
    if "optimizer" in state:
        groups = list(state["optimizer"]["param_groups"])
        for index, options in enumerate(state.get("fit", {}).get("resting_options", ())):
            groups[index] = groups[index] | options
        resting["optimizer"] = state["optimizer"] | {"param_groups": rejoined(groups)}
    return resting
