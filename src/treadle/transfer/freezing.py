"""Freeze and unfreeze parameters by name, and record which modules stay in eval mode."""

import sys
import warnings
from collections.abc import Iterable

from torch import Tensor, nn

from treadle.errors import SettingError, TreadleWarning
from treadle.model.modes import Modes, is_frozen
from treadle.optim.groups import matches
from treadle.transfer.names import HEAD, Patterns, parameters_in, resolve


def freeze(
    model: nn.Module, modes: Modes, names: Patterns, except_: Patterns | None, eval_mode: bool
) -> None:
    """Freeze `names`, or else everything, apart from `except_`, which is made trainable."""
    if except_ is None:
        except_ = () if names else HEAD
    chosen, spared = resolve(model, names) or ["*"], resolve(model, except_)

    def is_chosen(name: str) -> bool:
        return matches(name, chosen) and not matches(name, spared)

    named = list(model.named_parameters(remove_duplicate=False))
    # Training a weight that is tied to a frozen one would change the frozen part.
    frozen = {parameter: name for name, parameter in named if is_chosen(name)}
    wanted = {name: parameter for name, parameter in named if matches(name, spared)}
    if tied := [name for name, parameter in wanted.items() if parameter in frozen]:
        other = frozen[wanted[tied[0]]]
        tie = f"{tied[0]} is tied to {other}, which is to be frozen"
        remedy = f"To train both, name both, as in {[*spared, other]}."
        if len(tied) == len(wanted):
            raise SettingError(f"{tie}, so nothing in {spared} could train. {remedy}")
        warnings.warn(f"{tie}, so it does not train. {remedy}", TreadleWarning, stacklevel=3)

    make_trainable(wanted.values())
    for parameter in frozen:
        parameter.requires_grad = False
    for name, module in model.named_modules():
        held = list(module.parameters())
        touched = is_frozen(module) and any(parameter in frozen for parameter in held)
        if matches(name, spared):
            modes.frozen.pop(name, None)
        elif touched or (not held and is_chosen(name)):
            modes.frozen[name] = eval_mode


def unfreeze(model: nn.Module, modes: Modes, names: Patterns) -> None:
    """Make `names`, or else everything, trainable."""
    chosen = resolve(model, names) or ["*"]
    make_trainable(parameters_in(model, chosen))
    modes.frozen = {name: mode for name, mode in modes.frozen.items() if not matches(name, chosen)}


def adapted_base(model: nn.Module) -> set[Tensor]:
    """Return the frozen parameters beneath the adapters of peft or loralib; none without those."""
    modules = list(model.modules())
    adapters = {name for module in modules for name in getattr(module, "peft_config", None) or ()}
    loralib = sys.modules.get("loralib")
    if loralib and any(isinstance(module, loralib.LoRALayer) for module in modules):
        adapters |= {"lora_A", "lora_B"}
    return {
        parameter
        for name, parameter in model.named_parameters()
        if adapters and not parameter.requires_grad and adapters.isdisjoint(name.split("."))
    }


def make_trainable(parameters: Iterable[Tensor]) -> None:
    """Set `requires_grad` on those of the parameters whose dtype allows it."""
    for parameter in parameters:
        parameter.requires_grad = parameter.is_floating_point() or parameter.is_complex()
