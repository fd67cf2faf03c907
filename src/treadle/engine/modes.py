"""Which modules are in train mode, and when."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from treadle.internals import is_norm_layer
from treadle.protocols import Stateful


class Modes(Stateful):
    """Puts a model in train mode, apart from the modules that must stay in eval mode.

    Attributes:
        chosen: Names of the modules that the user set to eval inside a training parent. They are
            remembered, since a fit leaves every module in eval mode.
    """

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self.chosen: list[str] = []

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
            and (_is_single_layer(module) or _is_frozen(module))
        ]
        self._model.train()
        for name, module in modules.items():
            if name in self.chosen or (is_norm_layer(module) and _is_frozen(module)):
                module.eval()

    def state_dict(self) -> dict[str, Any]:
        return {
            "chosen": self.chosen,
            "eval": [name for name, module in self._model.named_modules() if not module.training],
            "frozen": [name for name, p in self._model.named_parameters() if not p.requires_grad],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.chosen = list(state["chosen"])
        in_eval, frozen = set(state["eval"]), set(state["frozen"])
        for name, module in self._model.named_modules():
            module.training = name not in in_eval
        for name, parameter in self._model.named_parameters():
            parameter.requires_grad_(name not in frozen)


@contextmanager
def in_eval_mode(model: nn.Module) -> Iterator[None]:
    """Set eval mode, and afterwards put every module's mode back."""
    modes = [(module, module.training) for module in model.modules()]
    if not any(training for _, training in modes):
        yield
        return
    model.eval()
    try:
        yield
    finally:
        # Through `train`, which a module may override; parents come before their children.
        for module, training in modes:
            if module.training != training:
                module.train(training)


def _is_single_layer(module: nn.Module) -> bool:
    return next(module.children(), None) is None or isinstance(module, nn.MultiheadAttention)


def _is_frozen(module: nn.Module) -> bool:
    trainable = [parameter.requires_grad for parameter in module.parameters()]
    return bool(trainable) and not any(trainable)
