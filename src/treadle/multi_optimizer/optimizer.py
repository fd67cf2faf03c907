"""Build an optimizer for each phase, and present them to the trainer as one."""

from collections.abc import Collection

import torch
from torch import Tensor, nn

from treadle.engine.strategy import Strategy
from treadle.errors import SettingError
from treadle.multi_optimizer.phases import Phases
from treadle.optim import OptimizerSpec, build_optimizer, needs_closure
from treadle.optim.combined import Combined
from treadle.optim.groups import held_by, select_any
from treadle.protocols import Task


def optimizer_for(
    task: Task, spec: OptimizerSpec, strategy: Strategy, lr: float | None
) -> torch.optim.Optimizer:
    """Build a trainer's optimizer. With phases, `spec` and `lr` are their defaults."""
    model = strategy.model
    if not isinstance(task, Phases):
        return build_optimizer(spec, model, lr, list(strategy.task_parameters(task).values()))
    members = {}
    owners: dict[Tensor, str] = {}
    for name, phase in task.phases.items():
        chosen = select_any(model, phase.parameters)
        if shared := [key for key, p in model.named_parameters() if p in chosen and p in owners]:
            raise SettingError(
                f"The phases {owners[model.get_parameter(shared[0])]!r} and {name!r} both train "
                f"{shared[0]}. Assign each parameter to one phase, and add the losses there."
            )
        others = [p for p in strategy.task_parameters(phase.task).values() if p not in owners]
        owners |= dict.fromkeys([*chosen, *others], str(name))
        member = members[name] = build_optimizer(
            spec if phase.optimizer is None else phase.optimizer,
            _part_of(model, chosen),
            lr if phase.lr is None else phase.lr,
            others,
        )
        if needs_closure(member):
            raise SettingError(
                f"The phase {name!r} has {type(member).__name__}, which needs a closure, and so "
                "cannot alternate with other optimizers. Use one that does not, such as 'adam'."
            )
        if not chosen.union(others).issuperset(held_by(member)):
            raise SettingError(
                f"The optimizer of the phase {name!r} holds parameters outside "
                f"{phase.parameters!r}. Build one for each phase, from that phase's parameters."
            )
    return Combined(members, lr)


def _part_of(module: nn.Module, chosen: Collection[Tensor]) -> nn.Module:
    """Return a module with only the chosen parameters, under their original names."""
    if all(parameter in chosen for parameter in module.parameters()):
        return module
    part = nn.Module()
    for name, parameter in module.named_parameters(recurse=False):
        if parameter in chosen:
            part.register_parameter(name, parameter)
    for name, child in module.named_children():
        part.add_module(name, _part_of(child, chosen))
    return part
