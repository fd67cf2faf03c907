"""Which modules are in train mode, and when."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from operator import attrgetter
from typing import Any

from torch import nn

from treadle.internals import all_modules, is_norm_layer
from treadle.protocols import Stateful


class Modes(Stateful):
    """Puts a model in train mode, apart from the modules that must stay in eval mode.

    Attributes:
        chosen: Names of the modules that the user set to eval inside a training parent. They are
            remembered, since a fit leaves every module in eval mode.
        frozen: The modules that `freeze` froze, by name, and whether each stays in eval mode.
    """

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self.chosen: list[str] = []
        self.frozen: dict[str, bool] = {}

    def train(self) -> None:
        """Set the modes for a fit."""
        modules = dict(self._model.named_modules())
        if self._model.training:
            self.chosen = [
                name for name in modules if name and modules[name.rpartition(".")[0]].training
            ]
        # Since an earlier fit, a module may have been thawed, replaced or set to train.
        self.chosen = [
            name
            for name in self.chosen
            if (module := modules.get(name)) is not None
            and not module.training
            and (_is_single_layer(module) or is_frozen(module))
        ]
        self.apply()

    def apply(self) -> None:
        """Set the modes that follow from what is now frozen, and from the user's earlier choice."""
        modules = dict(self._model.named_modules())
        self.frozen = {n: mode for n, mode in self.frozen.items() if _stays_frozen(n, modules)}
        self._model.train()
        for name, module in modules.items():
            if name in self.chosen:
                in_eval = _is_single_layer(module) or is_frozen(module)
            else:
                in_eval = self.frozen.get(name, is_norm_layer(module) and is_frozen(module))
            if in_eval:
                module.eval()

    def state_dict(self) -> dict[str, Any]:
        return {
            "chosen": self.chosen,
            "frozen_modules": dict(self.frozen),
            "eval": [name for name, module in self._model.named_modules() if not module.training],
            "frozen": [name for name, p in self._model.named_parameters() if not p.requires_grad],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.chosen = list(state["chosen"])
        self.frozen = dict(state["frozen_modules"])
        in_eval, frozen = set(state["eval"]), set(state["frozen"])
        for name, module in self._model.named_modules():
            module.training = name not in in_eval
        for name, parameter in self._model.named_parameters():
            parameter.requires_grad_(name not in frozen)


def in_eval_mode(model: nn.Module) -> AbstractContextManager[None]:
    """Give a context that sets eval mode, and afterwards puts every module's mode back."""
    modules = all_modules(model)
    return _switched(modules) if any(map(attrgetter("training"), modules)) else nullcontext()


@contextmanager
def _switched(modules: list[nn.Module]) -> Iterator[None]:
    modes = [(module, module.training) for module in modules]
    modules[0].eval()
    try:
        yield
    finally:
        # Through `train`, which a module may override; parents come before their children.
        for module, training in modes:
            if module.training != training:
                module.train(training)


def _stays_frozen(name: str, modules: dict[str, nn.Module]) -> bool:
    """A module with no parameters, such as a dropout, thaws once all those around it have."""
    if name not in modules:
        return False
    if list(modules[name].parameters()):
        return is_frozen(modules[name])
    while name and not list(modules[name].parameters()):
        name = name.rpartition(".")[0]
    return not all(parameter.requires_grad for parameter in modules[name].parameters())


def _is_single_layer(module: nn.Module) -> bool:
    return next(module.children(), None) is None or isinstance(module, nn.MultiheadAttention)


def is_frozen(module: nn.Module) -> bool:
    """Tell whether a module has parameters, none of which trains."""
    trainable = [parameter.requires_grad for parameter in module.parameters()]
    return bool(trainable) and not any(trainable)
