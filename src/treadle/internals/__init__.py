"""The private torch names that treadle uses. Check this package against each new torch."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks
from torch.utils._python_dispatch import TorchDispatchMode

_ONE = torch.ones((), dtype=torch.float32, device="cpu")
_STEP_WRAPPER = torch.optim.Optimizer.profile_hook_step(print).__code__


def norms(tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    """Return each tensor's 2-norm, in one call."""
    return torch._foreach_norm(list(tensors))


def copy_each(targets: list[Tensor], sources: list[Tensor]) -> None:
    """Copy each source into its target, in one call."""
    torch._foreach_copy_(targets, sources)


def buffer_slots(module: nn.Module) -> dict[str, Tensor | None]:
    """Return the live dict in which a module keeps its own buffers."""
    return module._buffers


def parameter_slots(module: nn.Module) -> dict[str, Any]:
    """Return the live dict in which a module keeps its own parameters."""
    return module._parameters


def set_worker_info(info: Any) -> None:
    """Set what `get_worker_info` gives in this process."""
    torch.utils.data._utils.worker._worker_info = info


def all_modules(model: nn.Module) -> list[nn.Module]:
    """Return a model's modules, parents first, in a fifth of the time of `modules()`."""
    found = [model]
    for module in found:
        if module._modules:
            found += [child for child in module._modules.values() if child is not None]
    return found


def is_compiled(module: nn.Module) -> bool:
    """Return whether `torch.compile` made this module, or its `compile` method was called."""
    return "_orig_mod" in module._modules or vars(module).get("_compiled_call_impl") is not None


def has_module_hooks(module: nn.Module) -> bool:
    """Return whether anything is to run around this module's forward or backward pass."""
    return has_forward_hooks(module) or bool(module._backward_hooks or module._backward_pre_hooks)


def checking_operations(check: Callable[[str], None]) -> AbstractContextManager[Any]:
    """Return a context in which `check` gets the name of each operation before it runs."""

    class Mode(TorchDispatchMode):
        def __torch_dispatch__(
            self, func: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            check(func.name())
            return func(*args, **kwargs or {})

    return Mode()


def count_up(counts: list[Tensor]) -> None:
    """Add 1 to each tensor. On a CPU, a plain number would be made a tensor for each."""
    if counts[0].is_cpu:
        torch._foreach_add_(counts, _ONE, alpha=1.0)
    else:
        torch._foreach_add_(counts, 1)


def fused_adam(operands: Sequence[list[Tensor]], group: dict[str, Any]) -> None:
    """Run Adam's kernel on parameters, gradients, moments and counts."""
    kernel: Any = torch._fused_adamw_ if group["decoupled_weight_decay"] else torch._fused_adam_
    kernel(
        *operands, lr=group["lr"], beta1=group["betas"][0], beta2=group["betas"][1],
        weight_decay=group["weight_decay"], eps=group["eps"], amsgrad=group["amsgrad"],
        maximize=group["maximize"],
    )  # fmt: skip


def fused_sgd(operands: Sequence[list[Tensor]], group: dict[str, Any]) -> None:
    """Run SGD's kernel on parameters, gradients and momentum buffers from an earlier step."""
    parameters, gradients, buffers = operands
    torch._fused_sgd_(
        parameters, gradients, buffers if group["momentum"] else [], lr=group["lr"],
        momentum=group["momentum"], dampening=group["dampening"], nesterov=group["nesterov"],
        weight_decay=group["weight_decay"], maximize=group["maximize"], is_first_step=False,
    )  # fmt: skip


def unsaved_buffer_names(module: nn.Module) -> set[str]:
    """Return the names of the module's own non-persistent buffers."""
    return module._non_persistent_buffers_set


def has_gradient_hooks(parameter: Tensor) -> bool:
    """Return whether `register_hook` or `register_post_accumulate_grad_hook` is active."""
    return bool(parameter._backward_hooks or parameter._post_accumulate_grad_hooks)


def has_forward_hooks(module: nn.Module) -> bool:
    """Return whether anything is to run before or after this module's `forward`."""
    shared = nn.modules.module
    everywhere = shared._global_forward_hooks, shared._global_forward_pre_hooks
    return any((module._forward_hooks, module._forward_pre_hooks, *everywhere))


def has_global_module_hooks() -> bool:
    """Return whether a hook is registered for all modules."""
    return bool(nn.modules.module._has_any_global_hook())


def version(tensor: Tensor) -> int:
    """Return the tensor's version counter, which each in-place operation increases."""
    return 0 if tensor.is_inference() else tensor._version


def has_step_hooks(optimizer: torch.optim.Optimizer) -> bool:
    """Return whether anything is to run before or after `optimizer.step`."""
    return bool(
        optimizer._optimizer_step_pre_hooks
        or optimizer._optimizer_step_post_hooks
        or _global_optimizer_pre_hooks
        or _global_optimizer_post_hooks
    )


def step_without_profiling(optimizer: torch.optim.Optimizer) -> None:
    """Call `optimizer.step`, skipping its wrapper for hooks and the profiler when that is idle.

    The wrapper takes a twentieth of a small model's update.
    """
    step: Any = optimizer.step
    idle = not has_step_hooks(optimizer) and not torch._C._autograd._profiler_enabled()
    if idle and "step" not in vars(optimizer) and getattr(step, "__code__", None) is _STEP_WRAPPER:
        step.__wrapped__(optimizer)
    else:
        step()


def is_norm_layer(module: nn.Module) -> bool:
    """Return whether a module is a normalisation layer that can keep running statistics."""
    return isinstance(module, nn.modules.batchnorm._NormBase)


class Work(TorchDispatchMode):
    """Counts the operations within a block, other than views, and the arithmetic that they do."""

    operations = elements = multiplications = 0  # The last are those of matmuls.
    supports_higher_order_operators = True  # Such as `torch.cond`, which counts as one.

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if not getattr(func, "is_view", False):
            first = result[0] if isinstance(result, tuple | list) and result else result
            self.operations += 1
            self.elements += first.numel() if isinstance(first, Tensor) else 0
        if func.name() in ("aten::mm", "aten::addmm", "aten::bmm", "aten::baddbmm"):
            self.multiplications += args[-2].numel() * args[-1].shape[-1]
        return result


def output_sizes(node: Any) -> list[int]:
    """Count the elements in each result of the operation behind an autograd node."""
    return [torch.Size(result.shape).numel() for result in node._input_metadata]
