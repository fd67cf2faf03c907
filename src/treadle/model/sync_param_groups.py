"""Update the optimizer's parameter groups when layers are replaced, added or removed."""

from itertools import chain
from operator import is_, methodcaller

import torch
from torch import nn

from treadle.errors import SettingError
from treadle.internals import parameter_slots
from treadle.internals.module_attributes import layer_slots
from treadle.optim import needs_closure
from treadle.optim.groups import held_by, members_of

Named = dict[str, nn.Parameter]


class Structure:
    """A model's modules and parameters, to see at little cost whether they are still the same."""

    def __init__(self, model: nn.Module) -> None:
        held = ((parameter_slots(module), layer_slots(module)) for module in model.modules())
        self._slots = [*chain.from_iterable(held)]
        self._known = self._members()

    def _members(self) -> list[object]:
        return [*chain.from_iterable(map(methodcaller("values"), self._slots))]

    def changed(self) -> bool:
        """Return whether any has been added, replaced or removed."""
        now = self._members()
        return len(now) != len(self._known) or not all(map(is_, now, self._known))


def sync_param_groups(optimizer: torch.optim.Optimizer, before: Named, now: Named) -> None:
    """Put each new parameter in the group of the one that had its name, or in the only group.

    A saved state goes by position, so a group ends up as a new trainer's would be: in the model's
    order, and without the parameters that are gone.
    """
    known, present = {*before.values(), *held_by(optimizer)}, set(now.values())
    new = {name: parameter for name, parameter in now.items() if parameter not in known}
    groups = optimizer.param_groups
    group_of = {p: group for group in groups for p in group["params"]}
    # What replaces a parameter that the optimizer was not given is left out too.
    new = {name: p for name, p in new.items() if name not in before or before[name] in group_of}
    fixed = members_of(optimizer) != [optimizer] or needs_closure(optimizer)
    ungrouped = [name for name in new if fixed or (name not in before and len(groups) > 1)]
    new = {name: p for name, p in new.items() if name not in ungrouped or p.requires_grad}
    if ungrouped := [name for name in ungrouped if name in new]:
        raise SettingError(
            f"The model has gained the parameters {ungrouped!r:.200}, which the optimizer does not "
            "hold, so they would not train. Add them with optimizer.add_param_group, or make a new "
            "one with trainer.configure(optimizer=...)."
        )
    if fixed:
        return
    places = {parameter: place for place, parameter in enumerate(now.values())}
    for name, parameter in new.items():
        group = group_of[before[name]] if name in before else groups[0]
        later = (
            at
            for at, p in enumerate(group["params"])
            if places.get(p, len(places)) > places[parameter]
        )
        index = next(later, len(group["params"]))
        group["params"].insert(index, parameter)
        group.get("param_names", []).insert(index, name)
    for gone in (set(before.values()) - present) & group_of.keys():
        group = group_of[gone]
        index = [id(parameter) for parameter in group["params"]].index(id(gone))
        del group["params"][index], group.get("param_names", [])[index : index + 1]
        optimizer.state.pop(gone, None)
    if new and isinstance(optimizer, torch.optim.Adagrad):  # It makes its state when it is built.
        optimizer.state.update(torch.optim.Adagrad(new.values(), **optimizer.defaults).state)
