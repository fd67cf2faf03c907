"""Let a graph hold activation checkpointing, and a forward pass that sets `requires_grad`."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from importlib import import_module
from typing import Any

import torch
from torch import fx
from torch.utils.checkpoint import CheckpointPolicy

from treadle.compile.internals.compile_time import may_patch, patched

_RECOMPUTING_PASS = (
    "torch._functorch._activation_checkpointing.remat_using_tags_for_fwd_loss_bwd_graph_pass"
)
# By package and name. Each is a forward hook whose whole body is `output.requires_grad_(True)`.
_INPUT_HOOKS = {("transformers", "make_inputs_require_grads"), ("peft", "make_inputs_require_grad")}


@contextmanager
def traceable() -> Iterator[None]:
    """Patch torch for one compile. On an untested release, such a step falls back instead."""
    from torch._dynamo.side_effects import SideEffects
    from torch._dynamo.variables import TensorVariable, builtin

    with ExitStack() as patches:
        if may_patch():
            # From 2.14, Dynamo looks a tensor's methods up in a table.
            entry = getattr(TensorVariable, "tp_methods", {}).get("requires_grad_")
            owner, name = (entry, "handler") if entry else (TensorVariable, "method_requires_grad_")
            for ours in (_on_the_batch, _without_input_hooks):
                patches.enter_context(patched(owner, name, ours))
            if setting := getattr(builtin, "SetAttrBuiltinVariable", None):
                patches.enter_context(patched(setting, "_call_setattr", _by_the_method))
            patches.enter_context(patched(SideEffects, "store_attr", _until_put_back))
            with suppress(ImportError, AttributeError):  # Earlier releases have no such pass.
                module = import_module(_RECOMPUTING_PASS)
                patches.enter_context(patched(module, "has_recomputable_rng_ops", _keeping_draws))
        yield


def _on_the_batch(usual: Callable[..., Any]) -> Callable[..., Any]:
    """Let a whole step differentiate by its batch, as a physics-informed loss does.

    Dynamo cannot change an input's flag, so the rest of the trace gets an alias in its place.
    """

    def requires_grad_(tensor: Any, tx: Any, *arguments: Any, **named: Any) -> Any:
        given = tensor.source is not None and str(tensor.source.name).startswith("L['arguments']")
        if not (given and torch._dynamo.config.trace_autograd_ops) or tensor.requires_grad:
            return usual(tensor, tx, *arguments, **named)
        alias = usual(tensor.call_method(tx, "detach", [], {}), tx, *arguments, **named)
        tensor.proxy, tensor.requires_grad = alias.proxy, alias.requires_grad
        return tensor

    return requires_grad_


def _by_the_method(usual: Callable[..., Any]) -> Callable[..., Any]:
    """Trace `x.requires_grad = True` as `x.requires_grad_(True)`."""

    def set_attribute(builtin: Any, tx: Any, owner: Any, name: Any, value: Any) -> Any:
        if owner.is_tensor() and name.is_constant_match("requires_grad"):
            return owner.call_method(tx, "requires_grad_", [value], {})
        return usual(builtin, tx, owner, name, value)

    return set_attribute


def _without_input_hooks(usual: Callable[..., Any]) -> Callable[..., Any]:
    """Skip the hook's call, which Dynamo refuses.

    Only re-entrant checkpointing needs an input that requires grad, and a graph is never that.
    """
    from torch._dynamo.symbolic_convert import InstructionTranslator

    def requires_grad_(tensor: Any, *arguments: Any, **named: Any) -> Any:
        frame: Any = InstructionTranslator.current_tx().output.current_tx
        while frame is not None:  # A torch function mode may stand between the hook and the call.
            package = frame.f_globals.get("__name__", "").partition(".")[0]
            if (package, frame.f_code.co_name) in _INPUT_HOOKS:
                return tensor
            frame = frame.parent
        return usual(tensor, *arguments, **named)

    return requires_grad_


def _until_put_back(usual: Callable[..., Any]) -> Callable[..., Any]:
    """Let a checkpointed block set an attribute that it puts back, as transformers' attention does.

    Dynamo allows that, and checks it at the block's end, only if the value is a constant.
    """
    from torch._dynamo.variables import ConstantVariable
    from torch._dynamo.variables.base import is_side_effect_safe

    def store_attr(
        effects: Any, item: Any, name: str, value: Any, *rest: Any, **named: Any
    ) -> None:
        outer = item.mutation_type is not None and not is_side_effect_safe(item.mutation_type)
        if outer and not value.is_python_constant():
            usual(effects, item, name, ConstantVariable.create("<changed>"), *rest, **named)
            effects.store_attr_mutations[item][name] = value
        else:
            usual(effects, item, name, value, *rest, **named)

    return store_attr


def _keeping_draws(usual: Callable[[fx.GraphModule], bool]) -> Callable[[fx.GraphModule], bool]:
    """Keep each random operation's result for the backward pass, since torch will not repeat one.

    A CPU's dropout mask is a hash of a random key, so only the key is kept.
    """

    def has_draws_to_repeat(step: fx.GraphModule) -> bool:
        for node in step.graph.nodes:
            if torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ()):
                node.meta["recompute"] = CheckpointPolicy.MUST_SAVE
        return usual(step)

    return has_draws_to_repeat
