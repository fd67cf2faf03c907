"""Select a model's modules by name, pattern, type, instance or function."""

from collections.abc import Callable, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

from torch import nn

from treadle.errors import SettingError

Choice = str | type[nn.Module] | nn.Module | Callable[[nn.Module], bool]
Choices = Choice | Sequence[Choice]


def matching(named: Mapping[str, nn.Module], choices: Choices, kind: str) -> dict[str, nn.Module]:
    """Return those of `named` that any choice matches. `kind` describes them in an error.

    >>> matching({"a": nn.ReLU(), "b": nn.Tanh(), "c": nn.ELU()}, [nn.ELU, "a*"], "of the model")
    {'a': ReLU(), 'c': ELU(alpha=1.0)}
    """
    chosen: set[str] = set()
    for choice in choices if isinstance(choices, list | tuple | nn.ModuleList) else [choices]:
        found = {name for name, module in named.items() if _matches(choice, name, module)}
        if not found:
            raise SettingError(
                f"{choice!r:.80} matches no module {kind}. Choose from {list(named)!r:.400}, by "
                "name, pattern, type or function."
            )
        chosen |= found
    return {name: module for name, module in named.items() if name in chosen}


def _matches(choice: Any, name: str, module: nn.Module) -> bool:
    if isinstance(choice, str):
        return name == choice or fnmatchcase(name, choice)
    if isinstance(choice, type):
        return isinstance(module, choice)
    if isinstance(choice, nn.Module):
        return module is choice
    if callable(choice):
        return bool(choice(module))
    raise SettingError(
        f"Modules are chosen by name, pattern, type or function, but got {choice!r:.60}. The "
        "names in an nn.Sequential are text, such as '0'."
    )
