"""Build an optimizer for each phase, and present them to the trainer as one."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from treadle.engine.strategy import Strategy
from treadle.errors import SettingError
from treadle.multi_optimizer.phases import Phases
from treadle.optim import OptimizerSpec, base_lr, build_optimizer, needs_closure, set_base_lr
from treadle.optim.groups import held_by, select
from treadle.optim.split_groups import ORIGIN
from treadle.protocols import Task


class Combined(torch.optim.Optimizer):
    """Shares its members' parameter groups and state, so schedulers and checkpoints need only it.

    Each group's `lr_scale` keeps the ratios between the members' learning rates.

    Attributes:
        members: Each phase's optimizer, by the phase's name. Only they are stepped.
    """

    def __init__(self, members: Mapping[str, torch.optim.Optimizer], lr: float | None) -> None:
        self.members = dict(members)
        self._owners = [member for member in members.values() for _ in member.param_groups]
        lrs = [base_lr(member) for member in members.values()]
        lr = next(filter(None, lrs), 0.0) if lr is None else lr
        for member, own in zip(members.values(), lrs, strict=True):
            for group in member.param_groups:
                group["lr_scale"] *= own / lr if lr else 1.0
        super().__init__([g for each in members.values() for g in each.param_groups], {"lr": lr})
        for member in members.values():
            self.state.update(member.state)
        self.share()
        set_base_lr(self, lr)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        self.share()  # torch has replaced the groups and the state with new objects.

    def share(self) -> None:
        """Point each member at the shared state and at its groups, which may have been split."""
        for member in self.members.values():
            member.param_groups, member.state = [], self.state
        for index, group in enumerate(self.param_groups):
            self._owners[group.get(ORIGIN, [index])[0]].param_groups.append(group)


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
        chosen = phase_parameters(model, phase.parameters)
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


def phase_parameters(model: nn.Module, patterns: str | Sequence[str]) -> set[Tensor]:
    """Return the parameters that any of the patterns matches."""
    listed: Any = patterns if isinstance(patterns, list | tuple) else [patterns]
    return {parameter for pattern in listed for parameter in select(model, pattern)}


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
