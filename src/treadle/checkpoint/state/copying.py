"""Copy a trainer's state, and collect its evaluation weights."""

from typing import Any

from torch import nn

from treadle.checkpoint.weights import plain_key
from treadle.copies import host_copy
from treadle.engine.eval_mode import exported_state
from treadle.engine.parts import Parts
from treadle.nested import leaves
from treadle.optim.split_groups import merge_split_groups

StateDict = dict[str, Any]
# These parts are copies already, and are long.
FRESH = ("random", "history")


def copied(state: StateDict) -> StateDict:
    """Return a copy on the host of some parts of a trainer's state."""
    return state | host_copy({name: part for name, part in state.items() if name not in FRESH})


def size(state: Any) -> int:
    """Count the bytes of the tensors in `state`."""
    return sum(tensor.numel() * tensor.element_size() for tensor in leaves(state))


def is_lazy(model: nn.Module) -> bool:
    """Return whether some weights are yet to be made, by the first batch."""
    return any(map(nn.parameter.is_lazy, (*model.parameters(), *model.buffers())))


def evaluation_state(parts: Parts) -> StateDict:
    """Return the weights that evaluation uses, averages included, under the plain model's keys."""
    state = exported_state(parts, _unwrapped(parts.model))
    return {plain_key(key): value for key, value in state.items()}


def frozen_keys(parts: Parts) -> list[str]:
    """Return the keys in `evaluation_state` of the parameters that do not train."""
    named = _unwrapped(parts.model).named_parameters(remove_duplicate=False)
    return [plain_key(key) for key, parameter in named if not parameter.requires_grad]


def _unwrapped(model: nn.Module) -> nn.Module:
    wrapped = isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel)
    return model.get_submodule("module") if wrapped else model


def at_rest(state: StateDict) -> StateDict:
    """Turn a state from within a fit into one for use between fits, with no schedule applied."""
    resting = {name: part for name, part in state.items() if name != "fit"}
    if "optimizer" in state:
        groups = list(state["optimizer"]["param_groups"])
        for index, options in enumerate(state.get("fit", {}).get("resting_options", ())):
            groups[index] = groups[index] | options
        resting["optimizer"] = state["optimizer"] | {"param_groups": merge_split_groups(groups)}
    return resting
