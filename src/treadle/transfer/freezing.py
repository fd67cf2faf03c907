"""Freeze and unfreeze parameters by name, and record which modules stay in eval mode."""

import warnings
from collections.abc import Iterable

from torch import Tensor, nn

from treadle.errors import SettingError, TreadleWarning
from treadle.model.adapters import adapted_base
from treadle.model.modes import Modes, is_frozen
from treadle.optim.groups import matches
from treadle.transfer.names import HEAD, Patterns, parameters_in, resolve


def freeze(
    model: nn.Module,
    modes: Modes,
    names: Patterns,
    except_: Patterns | None,
    eval_mode: bool,
    base: set[Tensor] | None = None,
) -> None:
    """Freeze `names`, or else everything, apart from `except_`, which is made trainable.

    `base` is as in `unfreeze`.
    """
    if except_ is None:
        except_ = () if names else HEAD
    chosen, spared = resolve(model, names) or ["*"], resolve(model, except_)

    def is_chosen(name: str) -> bool:
        return matches(name, chosen) and not matches(name, spared)

    named = list(model.named_parameters(remove_duplicate=False))
    # Training a weight that is tied to a frozen one would change the frozen part.
    frozen = {parameter: name for name, parameter in named if is_chosen(name)}
    wanted = {name: parameter for name, parameter in named if matches(name, spared)}
    base = kept_frozen(model, except_) if base is None else base
    if wanted and base.issuperset(wanted.values()):
        raise SettingError(
            f"{spared} is part of the frozen base beneath the model's adapters, so the saved "
            "adapter would lack what it learnt. Add it to the adapter's modules_to_save, or call "
            f"fit to train the adapters. To train it all the same, pass its name, {spared}."
        )
    wanted = {name: parameter for name, parameter in wanted.items() if parameter not in base}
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


def unfreeze(
    model: nn.Module, modes: Modes, names: Patterns, base: set[Tensor] | None = None
) -> None:
    """Make `names`, or else everything, trainable, apart from `base`: by default `kept_frozen`."""
    chosen = resolve(model, names) or ["*"]
    base = kept_frozen(model, names) if base is None else base
    make_trainable(parameters_in(model, chosen) - base)
    modes.frozen = {name: mode for name, mode in modes.frozen.items() if not matches(name, chosen)}


def kept_frozen(model: nn.Module, names: Patterns) -> set[Tensor]:
    """Return the base beneath any adapters, less each part in `names` that has no adapter.

    To name such a part can only mean that it is to train. The default head is not named.
    """
    base = adapted_base(model)
    for pattern in resolve(model, names) if base and names != HEAD else ():
        if (part := parameters_in(model, [pattern])) <= base:
            base -= part
    return base


def make_trainable(parameters: Iterable[Tensor]) -> None:
    """Set `requires_grad` on those of the parameters whose dtype allows it."""
    for parameter in parameters:
        parameter.requires_grad = parameter.is_floating_point() or parameter.is_complex()
