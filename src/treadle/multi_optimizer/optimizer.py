"""The optimizers of several phases, standing as a trainer's one optimizer."""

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
    """Has the very groups and state of its members, so that rates and saving need no others.

    Attributes:
        members: Each phase's optimizer, by the phase's name. They make the updates.
    """

    def __init__(self, members: Mapping[str, torch.optim.Optimizer], lr: float | None) -> None:
        self.members = dict(members)
        self._owners = [member for member in members.values() for _ in member.param_groups]
        rates = [base_lr(member) for member in members.values()]
        rate = next(filter(None, rates), 0.0) if lr is None else lr
        for member, own in zip(members.values(), rates, strict=True):
            for group in member.param_groups:
                group["lr_scale"] *= own / rate if rate else 1.0
        super().__init__([g for each in members.values() for g in each.param_groups], {"lr": rate})
        for member in members.values():
            self.state.update(member.state)
        self.share()
        set_base_lr(self, rate)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        self.share()  # torch has made new groups and a new state.

    def share(self) -> None:
        """Hand each member the state, and its groups or the pieces that they are cut into."""
        for member in self.members.values():
            member.param_groups, member.state = [], self.state
        for index, group in enumerate(self.param_groups):
            self._owners[group.get(ORIGIN, [index])[0]].param_groups.append(group)


def optimizer_for(
    task: Task, spec: OptimizerSpec, strategy: Strategy, lr: float | None
) -> torch.optim.Optimizer:
    """Build a trainer's optimizer. For phases, `spec` and `lr` serve those without their own."""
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
                f"{shared[0]}. Give each parameter to one phase, and add the losses there."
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
                f"The phase {name!r} has {type(member).__name__}, whose search cannot take turns "
                "with other optimizers. Use one that makes a single update, such as 'adam'."
            )
        if not chosen.union(others).issuperset(held_by(member)):
            raise SettingError(
                f"The optimizer of the phase {name!r} holds parameters outside "
                f"{phase.parameters!r}. Build one for each phase, from that phase's parameters."
            )
    return Combined(members, lr)


def phase_parameters(model: nn.Module, patterns: str | Sequence[str]) -> set[Tensor]:
    """Give the parameters that any of the patterns matches."""
    listed: Any = patterns if isinstance(patterns, list | tuple) else [patterns]
    return {parameter for pattern in listed for parameter in select(model, pattern)}


def _part_of(module: nn.Module, chosen: Collection[Tensor]) -> nn.Module:
    """Give a module with only the chosen parameters, under the names that a recipe knows."""
    if all(parameter in chosen for parameter in module.parameters()):
        return module
    part = nn.Module()
    for name, parameter in module.named_parameters(recurse=False):
        if parameter in chosen:
            part.register_parameter(name, parameter)
    for name, child in module.named_children():
        part.add_module(name, _part_of(child, chosen))
    return part
