"""Which of a module's or an optimizer's attributes are torch's own bookkeeping."""

from typing import Any

import torch
from torch import nn
from torch.nn.utils.prune import BasePruningMethod

# Those that every module has, and those that subclasses of RNNs and lazy modules inherit.
_INHERITED = frozenset(vars(nn.Module())) | {
    "forward", "_compiled_call_impl", "_flat_weights", "_flat_weight_refs", "_flat_weights_names",
    "_initialize_hook", "_load_hook", "_is_fsdp_managed_module", "_fsdp_use_orig_params",
}  # fmt: skip
# A scheduler sets the last two.
_OPTIMIZERS = "defaults", "state", "param_groups", "_zero_grad_profile_name", "step", "_opt_called"
_HOOKS = (
    "_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks",
    "_optimizer_step_pre_hooks", "_optimizer_step_post_hooks",
)  # fmt: skip


def plain_attributes(module: nn.Module) -> dict[str, Any]:
    """Return a module's attributes, less its tensor and hook tables and torch's private state."""
    private = "_" if type(module).__module__.startswith("torch.") else "__composable"
    return {
        name: value
        for name, value in vars(module).copy().items()
        if name not in _INHERITED and not name.startswith(private)
    }


def optimizer_attributes(optimizer: torch.optim.Optimizer) -> dict[str, Any]:
    """Return the attributes that a subclass has added to an optimizer."""
    if type(optimizer).__module__.startswith(("torch.", "treadle.")):
        return {}
    own = vars(optimizer).items()
    return {n: v for n, v in own if n not in _OPTIMIZERS and not n.startswith("_optimizer_")}


def hooks_of(owner: nn.Module | torch.optim.Optimizer) -> list[Any]:
    """Return the hooks of an optimizer, or of a module and its parameters, and a set `forward`."""
    tables = [vars(owner).get(name) for name in _HOOKS]
    for tensor in vars(owner).get("_parameters", {}).values():
        if tensor is not None and not nn.parameter.is_lazy(tensor):
            tables += tensor._backward_hooks, tensor._post_accumulate_grad_hooks
    patched = [vars(owner)["forward"]] if "forward" in vars(owner) else []
    return patched + [hook for table in tables if table for hook in table.values()]


def pruned_names(module: nn.Module) -> list[str]:
    """Return the names of the module's own tensors that `torch.nn.utils.prune` masks."""
    hooks = module._forward_pre_hooks.values()
    return sorted(hook._tensor_name for hook in hooks if isinstance(hook, BasePruningMethod))


def layer_slots(module: nn.Module) -> dict[str, nn.Module | None]:
    """Return the live dict in which a module keeps its children."""
    return module._modules


def hidden_members(module: nn.Module) -> set[str]:
    """Name the layers, parameters and buffers that `object.__setattr__` has put something over."""
    return vars(module).keys() & {*module._modules, *module._parameters, *module._buffers}
