"""Present several optimizers as one, so that schedules and checkpoints need to know only one."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from treadle.errors import SettingError
from treadle.internals import step_without_profiling
from treadle.optim.learning_rates import Group, base_lr, set_base_lr

# The key under which a piece of a split group holds the index and `lr_scale` of the whole.
ORIGIN = "cut_from"


class Combined(torch.optim.Optimizer):
    """Shares its members' parameter groups and state.

    Each group's `lr_scale` keeps the ratios between the members' learning rates.

    Attributes:
        members: The optimizers that make the updates, by name.
    """

    def __init__(self, members: Mapping[Any, torch.optim.Optimizer], lr: float | None) -> None:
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
        set_groups(self, self.param_groups)
        set_base_lr(self, lr)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"members": self.members, "_owners": self._owners}

    def add_param_group(self, param_group: Group) -> None:
        if len(self.param_groups) >= len(self._owners):
            raise SettingError(
                "The trainer has several optimizers, and cannot tell which is to take the new "
                "group. Pass them anew: trainer.configure(optimizer=...)."
            )
        super().add_param_group(param_group)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        set_groups(self, self.param_groups)  # torch has made new groups and a new state.


class MultiOptimizer(Combined):
    """Optimizers that each step once, on the gradients of one loss. `members` goes by position."""

    def __init__(self, members: Sequence[torch.optim.Optimizer], lr: float | None) -> None:
        for member in members:
            for group in member.param_groups:  # So a run's settings and checkpoints name it.
                group["optimizer"] = type(member).__name__
        super().__init__(dict(enumerate(members)), lr)

    def step(self) -> None:  # type: ignore[override]
        self.check_members()
        for member in self.members.values():
            step_without_profiling(member)

    def check_members(self) -> None:
        """Raise unless the members still share this optimizer's groups and state."""
        members = self.members.values()
        shared = all(member.state is self.state for member in members)
        if not shared or sum(len(each.param_groups) for each in members) != len(self.param_groups):
            raise SettingError(
                "An optimizer of the list has loaded a state, gained a group or joined another "
                "trainer since this one took it. Pass them anew: trainer.configure(optimizer=...)."
            )

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        saved, own = (
            list(dict.fromkeys(group.get("optimizer") for group in groups))
            for groups in (state_dict["param_groups"], self.param_groups)
        )
        if saved != own:
            raise SettingError(f"The state is of the optimizers {saved}, but these are {own}.")
        super().load_state_dict(state_dict)


def set_groups(optimizer: torch.optim.Optimizer, groups: list[Group]) -> None:
    """Replace an optimizer's groups, and its members', by copies or by pieces of them."""
    optimizer.param_groups = groups
    if isinstance(optimizer, Combined):
        wholes = [group.get(ORIGIN, [index])[0] for index, group in enumerate(groups)]
        # The indices are the outermost optimizer's, and this one may be a member itself.
        owners = [optimizer._owners[whole - wholes[0]] for whole in wholes]
        for member in optimizer.members.values():
            member.state = optimizer.state
            set_groups(member, [g for g, its in zip(groups, owners, strict=True) if its is member])
