"""Which of a module's attributes are torch's own bookkeeping."""

from typing import Any

from torch import nn

# Those that every module has, and those that subclasses of RNNs and lazy modules inherit.
_INHERITED = frozenset(vars(nn.Module())) | {
    "forward", "_compiled_call_impl", "_flat_weights", "_flat_weight_refs", "_flat_weights_names",
    "_initialize_hook", "_load_hook", "_is_fsdp_managed_module", "_fsdp_use_orig_params",
}  # fmt: skip


def plain_attributes(module: nn.Module) -> dict[str, Any]:
    """Return a module's attributes, less its tensor and hook tables and torch's private state."""
    private = "_" if type(module).__module__.startswith("torch.") else "__composable"
    return {
        name: value
        for name, value in vars(module).copy().items()
        if name not in _INHERITED and not name.startswith(private)
    }
