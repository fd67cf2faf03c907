"""Describe and restore the layers, tensor shapes and parameter groups that a fit can change."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import prune

from treadle.checkpoint.state.packing import NotPlainError
from treadle.internals import buffer_slots, parameter_slots, unsaved_buffer_names
from treadle.internals.module_attributes import layer_slots, pruned_names
from treadle.optim.split_groups import merge_split_groups

# They are read and saved as if they were attributes of these names.
LAYERS, TENSORS, GROUPS = STRUCTURE = "<layers>", "<tensors>", "<groups>"


def layers_of(module: nn.Module) -> str:
    """Return the names and classes of a module's children. A lazy one has its later class."""
    children = layer_slots(module).items()
    kinds = {name: getattr(m, "cls_to_become", None) or type(m) for name, m in children}
    return repr([(name, kind.__name__) for name, kind in kinds.items()])


def tensors_of(module: nn.Module) -> list[Any]:
    """Describe a module's own parameters and persistent buffers, and name the pruned ones."""
    slots = parameter_slots(module), _persistent(module)
    return [*({n: _form(t) for n, t in each.items()} for each in slots), pruned_names(module)]


def _persistent(module: nn.Module) -> dict[str, Tensor | None]:
    unsaved = unsaved_buffer_names(module)
    return {name: t for name, t in buffer_slots(module).items() if name not in unsaved}


def _form(tensor: Tensor | None) -> str | None:
    if tensor is None or nn.parameter.is_lazy(tensor):
        return None if tensor is None else "lazy"
    return " ".join(map(str, (tensor.dtype, *tensor.shape))).removeprefix("torch.")


def set_tensors(module: nn.Module, described: list[Any], device: torch.device) -> None:
    """Restore the tensors that `tensors_of` described. The values are yet to be loaded."""
    parameters, buffers, pruned = described
    for name in set(pruned_names(module)) - set(pruned):
        prune.remove(module, name)
    for name in pruned:
        if name not in pruned_names(module) and name in parameter_slots(module):
            delattr(prune.identity(module, name), name)  # The masked tensor is an attribute.
    tables: list[Any] = [parameter_slots(module), buffer_slots(module)]
    olds = dict(tables[0]), _persistent(module)
    for slots, old, wanted in zip(tables, olds, (parameters, buffers), strict=True):
        for name in old:
            del slots[name]
        for name, form in wanted.items():
            vars(module).pop(name, None)
            slots[name] = _shaped(old.get(name), form, device, wanted is parameters)


def _shaped(tensor: Tensor | None, form: str | None, device: torch.device, trains: bool) -> Any:
    if form is None or form == _form(tensor) or "lazy" in (form, _form(tensor)):
        return form and tensor
    kind, *shape = form.split()
    if not isinstance(dtype := vars(torch).get(kind), torch.dtype):
        raise NotPlainError
    place = device if tensor is None else tensor.device
    blank = torch.zeros([*map(int, shape)], dtype=dtype, device=place)
    if tensor is None or not trains:
        return nn.Parameter(blank, blank.is_floating_point()) if trains else blank
    tensor.data, tensor.grad = blank, None  # So it keeps its ties and its group.
    return tensor


def groups_of(optimizer: torch.optim.Optimizer, names: dict[Tensor, str]) -> list[list[str]]:
    """Return the names of the parameters of each group. Those without a name are numbered."""
    groups = [group["params"] for group in merge_split_groups(optimizer.param_groups)]
    named = _with_numbers(optimizer, names)
    return [[named[parameter] for parameter in group] for group in groups]


def set_groups(optimizer: Any, described: list[list[str]], names: dict[Tensor, str]) -> None:
    """Restore the groups that `groups_of` described. The optimizer's state is yet to be loaded."""
    found = {name: parameter for parameter, name in _with_numbers(optimizer, names).items()}
    if not all(name in found for group in described for name in group):
        raise NotPlainError
    old = [*optimizer.param_groups, *[optimizer.defaults | {"lr_scale": 1.0}] * len(described)]
    optimizer.param_groups[:] = [
        group | {"params": [found[name] for name in own]}
        for group, own in zip(old, described, strict=False)
    ]
    for gone in optimizer.state.keys() - {found[name] for own in described for name in own}:
        del optimizer.state[gone]


def _with_numbers(optimizer: torch.optim.Optimizer, names: dict[Tensor, str]) -> dict[Tensor, str]:
    others = (p for group in optimizer.param_groups for p in group["params"] if p not in names)
    return names | {parameter: f"#{at}" for at, parameter in enumerate(others)}
