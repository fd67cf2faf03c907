"""Copy a trainer's state, and collect its evaluation weights."""

import copy
from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

from treadle.callbacks.frozen_weights import copy_frozen, unwritten
from treadle.checkpoint.weights import plain_key
from treadle.copies import host_copy
from treadle.engine.eval_mode import exported_state
from treadle.engine.parts import Parts
from treadle.nested import leaves
from treadle.optim.split_groups import merge_split_groups

StateDict = dict[str, Any]
# These parts are copies already, and are long.
FRESH = ("random", "history")


def copied(state: StateDict, made: Iterable[tuple[Tensor, Tensor]] = ()) -> StateDict:
    """Return a copy on the host of some parts of a trainer's state."""
    return state | host_copy(
        {name: part for name, part in state.items() if name not in FRESH}, made
    )


def restore_point(
    model: nn.Module, state: StateDict, previous: StateDict | None = None
) -> StateDict:
    """Return `copied(state)`, in which frozen weights take no memory until they are written to.

    Where that cannot be, as on a GPU, they are shared with any equal ones in `previous`.
    """
    frozen = copy_frozen(model, (previous or {}).get("model", {})) if "model" in state else {}
    return copied(state, [(state["model"][key], held) for key, held in frozen.items()])


def to_restore(model: nn.Module, point: StateDict) -> StateDict:
    """Return a restore point in the form to load, which writes no weight that is still shared."""
    if "model" not in point:
        return point
    weights = copy.copy(point["model"])  # Keeps torch's metadata.
    weights.update(unwritten(model, weights))
    return point | {"model": weights}


def size(state: Any) -> int:
    """Count the bytes of the tensors in `state`."""
    return sum(tensor.numel() * tensor.element_size() for tensor in leaves(state))


def is_lazy(model: nn.Module) -> bool:
    """Return whether some weights are yet to be made, by the first batch."""
    return any(map(nn.parameter.is_lazy, (*model.parameters(), *model.buffers())))


def evaluation_state(parts: Parts) -> StateDict:
    """Return the weights that evaluation uses, averages included, under the plain model's keys."""
    state = exported_state(parts, unwrapped(parts.model))
    return {plain_key(key): value for key, value in state.items()}


def frozen_keys(parts: Parts) -> list[str]:
    """Return the keys in `evaluation_state` of the parameters that do not train."""
    named = unwrapped(parts.model).named_parameters(remove_duplicate=False)
    return [plain_key(key) for key, parameter in named if not parameter.requires_grad]


def unwrapped(model: nn.Module) -> nn.Module:
    """Return the model inside a `DataParallel` or a DDP wrapper."""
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
