"""Copy a trainer's state, and give the weights that it serves."""

import copy
from typing import Any

from torch import Tensor, nn

from treadle.engine.evaluation import evaluation_weights, substituted
from treadle.engine.parts import Parts
from treadle.nested import leaves
from treadle.runs.tensor_files import fits_safetensors
from treadle.runs.weights import plain_key

State = dict[str, Any]
# These parts are copies already, and are long.
FRESH = ("random", "history")


def copied(state: State) -> State:
    """Give a copy on the host that later training cannot change."""
    live = {name: part for name, part in state.items() if name not in FRESH}
    by_place: dict[Any, Tensor] = {}
    memo: dict[int, Any] = {}
    for tensor in leaves(live):
        place: Any = id(tensor)
        if fits_safetensors(tensor):  # Tied and served weights are copied once.
            place = tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()
        if place not in by_place:
            by_place[place] = tensor.detach().to("cpu", copy=True)
        memo[id(tensor)] = by_place[place]
    return state | copy.deepcopy(live, memo)


def size(state: Any) -> int:
    """Count the bytes of the tensors in `state`."""
    return sum(tensor.numel() * tensor.element_size() for tensor in leaves(state))


def is_lazy(model: nn.Module) -> bool:
    """Whether some weights are yet to be made, by the first batch."""
    return any(map(nn.parameter.is_lazy, (*model.parameters(), *model.buffers())))


def served_weights(parts: Parts) -> State:
    """Give the weights that evaluation uses, averages included, under the plain model's keys."""
    model = parts.model
    with substituted(model, evaluation_weights(parts)):
        if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
            model = model.module
        return {plain_key(key): value for key, value in model.state_dict().items()}


def at_rest(state: State) -> State:
    """Turn a state from within a fit into one for use between fits, with no schedule applied."""
    if "fit" not in state:
        return state
    resting = {name: part for name, part in state.items() if name != "fit"}
    if "optimizer" in state:
        groups = list(state["optimizer"]["param_groups"])
        for index, options in enumerate(state["fit"]["resting_options"]):
            groups[index] = groups[index] | options
        resting["optimizer"] = state["optimizer"] | {"param_groups": groups}
    return resting
