"""Fine-tuning as a series of fits, each with more of the model unfrozen.

A run can resume any series of fits, so nothing here has state of its own.
"""

import warnings
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from treadle.engine.parts import Parts
from treadle.errors import SettingError, TreadleWarning
from treadle.model.modes import Modes
from treadle.optim import base_lr, checks, needs_closure
from treadle.optim.groups import Layers, find_layers, held_by, matches
from treadle.optim.split_groups import scaled_lrs
from treadle.transfer.freezing import freeze, kept_frozen, make_trainable, unfreeze
from treadle.transfer.names import HEAD, Patterns, parameters_in, resolve, usual_head


def fine_tune(
    parts: Parts,
    cycle: Callable[..., object],
    arguments: dict[str, Any],
    *,
    freeze_epochs: int,
    freeze_steps: int | None,
    head: Patterns,
    gradual: int,
    layer_decay: float | None,
    layers: Layers | None,
    keep_frozen: Patterns | None,
) -> None:
    """Run the stages. `cycle(**arguments)` is `fit_one_cycle` on the data."""
    model, modes = parts.model, parts.modes
    # Check the later stages' arguments now, before time is spent on the first.
    unit, count = ("epochs", freeze_epochs) if freeze_steps is None else ("steps", freeze_steps)
    probing = checks.count(f"freeze_{unit}", count)
    gradual = checks.count("gradual", int(gradual) if isinstance(gradual, bool) else gradual)
    given = {name: arguments.pop(name, None) for name in ("epochs", "steps")}
    length = {name: checks.count(name, value) for name, value in given.items() if value is not None}
    if len(length) > 1:
        raise SettingError(f"Both epochs and steps are given: {length}. Pass one.")
    lr = arguments.pop("lr", None)
    lr = base_lr(parts.optimizer) if lr is None else checks.number("lr", lr)
    base = kept_frozen(model, head)
    # A head that is part of the base, or tied to the rest, is no new head to train first.
    headless = bool(base) and head == HEAD and not _only_in(model, usual_head(model)) - base
    probing = 0 if headless else probing
    needs_head = probing or gradual or head != HEAD
    heads = resolve(model, head) if needs_head else usual_head(model)
    if keep_frozen is None:
        _ask_about_frozen(model, modes, base, heads)
    base |= parameters_in(model, resolve(model, keep_frozen or ()))
    stack = _layers_from_the_top(model, heads, layers)
    scales = {}
    if layer_decay is not None:
        decay = checks.positive("layer_decay", layer_decay, high=1.0)
        if needs_closure(parts.optimizer):
            name = type(parts.optimizer).__name__
            raise SettingError(
                f"{name} cannot give each layer its own learning rate. Leave layer_decay out."
            )
        scales = {p: decay**depth for depth, layer in enumerate(stack) for p in layer}

    if not hasattr(parts.task, "subtasks"):  # Those name their own parameters.
        _warn_of_untrained(model, parts.optimizer, base)

    begun = False

    def stage(**own: Any) -> None:
        nonlocal begun
        parts.status.later_stage, begun = begun, True
        try:
            cycle(**own, **arguments)
        finally:
            parts.status.later_stage = False

    if probing or gradual:
        freeze(model, modes, (), () if headless else heads, eval_mode=True, base=base)
    if probing:
        try:
            stage(**{unit: probing}, lr=lr)
        except SettingError as error:  # `steps` is for the last stage, so it would not help.
            error.args = (str(error).replace(" steps=.", " freeze_steps= and steps=."),)
            raise
    with scaled_lrs(parts.optimizer, scales) if scales else nullcontext():
        for layer in stack[1:-1] if gradual else ():
            if own := [parameter for parameter in layer if parameter not in base]:
                make_trainable(own)
                stage(epochs=gradual, lr=lr / 2)
        unfreeze(model, modes, (), base)
        if 0 not in length.values():
            if arguments.get("reuse_features") is True:  # That was for the frozen stages.
                del arguments["reuse_features"]
            stage(**length, lr=lr / 2)


def _ask_about_frozen(model: nn.Module, modes: Modes, base: set[Tensor], heads: list[str]) -> None:
    """A frozen tensor among trainable ones may be a constant, such as a table of positions."""
    body = {n: p for n, p in model.named_parameters() if p not in base and not matches(n, heads)}
    frozen = [
        name
        for name, parameter in body.items()
        if parameter.is_floating_point() and not parameter.requires_grad
        if name.rpartition(".")[0] not in modes.frozen
    ]
    if frozen and any(parameter.requires_grad for parameter in body.values()):
        raise SettingError(
            f"{frozen!s:.200} are frozen, and fine_tune would train them. If they must stay fixed, "
            "pass their names as keep_frozen. To train them, pass keep_frozen=[]."
        )


def _warn_of_untrained(model: nn.Module, optimizer: Optimizer, base: set[Tensor]) -> None:
    held = base.union(held_by(optimizer))
    floats = [(name, p) for name, p in model.named_parameters() if p.is_floating_point()]
    if left_out := [name for name, parameter in floats if parameter not in held]:
        warnings.warn(
            f"fine_tune unfreezes the whole model, but the optimizer lacks {left_out!s:.200}, "
            "which will not train. Build it from all of model.parameters(), frozen or not.",
            TreadleWarning,
            stacklevel=4,
        )


def _only_in(model: nn.Module, patterns: list[str]) -> set[Tensor]:
    named = model.named_parameters(remove_duplicate=False)
    return parameters_in(model, patterns) - {p for name, p in named if not matches(name, patterns)}


def _layers_from_the_top(
    model: nn.Module, heads: list[str], layers: Layers | None
) -> list[list[Tensor]]:
    """Return the parameters of the head, and then those of each layer down to the input."""
    named = list(model.named_parameters(remove_duplicate=False))
    body = {parameter for name, parameter in named if not matches(name, heads)}
    head: list[Tensor] = [parameter for parameter in model.parameters() if parameter not in body]
    found: list[list[Tensor]] = []
    for layer in find_layers(model, layers):  # A tied parameter goes with its first use.
        found.append([parameter for parameter in layer if parameter in body])
        body.difference_update(layer)
    # Whatever `layers` leaves out lies beneath them all.
    rest: list[Tensor] = [parameter for parameter in model.parameters() if parameter in body]
    return [layer for layer in (head, *reversed(found), rest) if layer]
