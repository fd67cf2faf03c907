"""Select a model's layers, and register forward hooks on them for one block."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

from treadle import selection
from treadle.errors import SettingError

Choices = selection.Choices | None
Hook = Callable[[str, nn.Module, tuple[Any, ...], Any], Any]

ROOT = "model"


def choose(model: nn.Module, modules: Choices) -> dict[str, nn.Module]:
    """Return the chosen modules by name, in the model's order. `None` chooses every layer.

    >>> model = nn.Sequential(nn.Linear(2, 2), nn.Sequential(nn.ReLU(), nn.Linear(2, 1)))
    >>> list(choose(model, None)), list(choose(model, ["0", nn.ReLU])), list(choose(model, "1.*"))
    (['0', '1.0', '1.1'], ['0', '1.0'], ['1.0', '1.1'])
    """
    named = named_modules(model)
    if modules is None:
        inner = {part for m in named.values() if _is_layer(m) for part in m.children()}
        return {name: m for name, m in named.items() if _is_layer(m) and m not in inner}
    if not (chosen := selection.matching(named, modules, "of the model")):
        raise SettingError("The list of modules is empty. Name some, or pass None for all layers.")
    return chosen


def named_modules(model: nn.Module) -> dict[str, nn.Module]:
    """Return every module by name, the model included, but not parametrizations."""
    root = f"({ROOT})" if ROOT in dict(model.named_children()) else ROOT
    modules = model.named_modules()
    return {name or root: m for name, m in modules if "parametrizations" not in name.split(".")}


@contextmanager
def forward_hooks(model: nn.Module, hook: Hook, modules: Choices = None) -> Iterator[None]:
    """Call `hook(name, module, inputs, output)` after each chosen module, within the block.

    The hooks are removed when the block ends. As in torch, a result other than `None` replaces
    the output.

    Args:
        model: The model that the modules are in.
        hook: What to call. Clone what it keeps: a later layer may change the output in place.
        modules: A name, a pattern such as `"blocks.*.mlp"`, a type, a module, a function
            `module -> bool`, or a list of those. By default, every layer.

    >>> model = nn.Sequential(nn.Linear(2, 3), nn.ReLU())
    >>> with forward_hooks(model, lambda name, _, __, output: print(name, output.shape), nn.ReLU):
    ...     _ = model(torch.zeros(5, 2))
    1 torch.Size([5, 3])
    """
    with ExitStack() as handles:
        for name, module in choose(model, modules).items():
            if isinstance(module, torch.jit.ScriptModule):
                raise SettingError(
                    f"{name!r} is TorchScript, which takes no hooks. Choose other modules, or "
                    "use the model from before torch.jit."
                )
            handles.enter_context(module.register_forward_hook(partial(hook, name)))
        yield


def _is_layer(module: nn.Module) -> bool:
    """Attention has a child that it never calls, and a parametrised layer one that is a weight."""
    children = [name for name, _ in module.named_children() if name != "parametrizations"]
    return not children or isinstance(module, nn.MultiheadAttention)
