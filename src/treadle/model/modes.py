"""Decide which modules are in train mode and which in eval mode, during and after a fit."""

import os
import threading
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from types import SimpleNamespace
from typing import Any
from weakref import WeakKeyDictionary

from torch import Tensor, nn
from torch.optim import Optimizer

from treadle.errors import TreadleWarning
from treadle.internals import is_norm_layer
from treadle.internals.switching import in_eval_mode, modes_of, reversibly, set_modes
from treadle.model.adapters import peft_adapters
from treadle.model.task_modules import TaskModules
from treadle.optim.groups import held_by
from treadle.optim.optimizers import with_modes
from treadle.protocols import Stateful

# Threads take turns at evaluation: it swaps weights, modes and the process's one RNG state.
TURN = SimpleNamespace(lock=threading.RLock())
if hasattr(os, "register_at_fork"):  # The thread that holds it does not exist in a child.
    os.register_at_fork(after_in_child=lambda: setattr(TURN, "lock", threading.RLock()))
# A fit leaves every module in eval mode, so the model's next trainer cannot see the user's choice.
_CHOSEN: WeakKeyDictionary[nn.Module, list[str]] = WeakKeyDictionary()


class Modes(Stateful):
    """Switches the model, the task's modules and the optimizer between train and eval mode.

    Attributes:
        chosen: Names of the modules that the user set to eval inside a training parent. They are
            remembered, since a fit leaves every module in eval mode.
        frozen: The modules that `freeze` froze, by name, and whether each stays in eval mode.
        task: The task's modules.
        fitting: The id of the thread that began the fit in progress, if there is one.
    """

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self.chosen = list(_CHOSEN.get(model, ()))
        self.frozen: dict[str, bool] = {}
        self.task = TaskModules(None, model)
        self.fitting: int | None = None
        self._optimizer: Optimizer | None = None
        self._optimizers_train = False
        self._warned: set[str] = set()

    def follow(self, task: Any, optimizer: Optimizer) -> None:
        """Have this task and this optimizer change mode with the model from now on."""
        self.task, self._optimizer = TaskModules(task, self._model), optimizer

    def train(self) -> None:
        """Set the modes for a fit."""
        with TURN.lock:  # An evaluation in another thread must first restore its modes.
            self.fitting = threading.get_ident()
        modules = dict(self._model.named_modules())
        if self._model.training:
            self.chosen = [
                name for name in modules if name and modules[name.rpartition(".")[0]].training
            ]
        # Since an earlier fit, a module may have been unfrozen, replaced or set to train.
        self.chosen = [
            name
            for name in self.chosen
            if (module := modules.get(name)) is not None
            and not module.training
            and _may_stay_in_eval(module)
        ]
        self.apply()
        self._warn_of_frozen_norms(modules)
        self.task = TaskModules(self.task.task, self._model)
        self.task.set_mode(True)
        self._warn_of_untrained()
        self.set_optimizers(True)

    def eval(self) -> None:
        """Set the modes that a fit leaves."""
        self.set_optimizers(False)  # First, as it may move weights that a layer then merges.
        self._model.eval()
        _CHOSEN[self._model] = self.chosen
        self.task.set_mode(False)
        self.fitting = None

    @contextmanager
    def kept(self) -> Iterator[None]:
        """Undo the changes of mode in a block that would not outlast the start of a fit.

        Those are `eval()` on the model or on a part of it that trains, as before sampling, and what
        a `train()` after it does to frozen modules.
        """
        before, frozen = modes_of(self._model), dict(self.frozen)
        try:
            yield
        finally:  # A `break` from a `steps` loop is followed by a checkpoint.
            # With the root in eval mode, the user has chosen to train like that.
            if before[0][1] and any(module.training != mode for module, mode in before):
                if frozen == self.frozen:
                    self._undo_modes(dict(before))
                elif not self._model.training:  # `freeze` has set the modes since.
                    self.apply()

    def _undo_modes(self, was: dict[nn.Module, bool]) -> None:
        modules = dict(self._model.named_modules())
        undone: set[nn.Module] = set()
        for name, module in modules.items():
            if module.training:
                frozen = name in self.frozen and _stays_frozen(name, modules)
                undo = self.frozen[name] if frozen else self._is_frozen_norm(name, module)
                undo = undo and not was.get(module, True)
            else:
                undo = was.get(module, False) and not (name and _may_stay_in_eval(module))
            if undo:
                undone.update(module.modules())
        set_modes([(m, was.get(m, True) if m in undone else m.training) for m in modules.values()])

    def in_eval_mode(self) -> AbstractContextManager[object]:
        """Return a context with the model and the task's modules in eval mode."""
        return in_eval_mode(self._model, *self.task.roots.values())

    def optimizer_in_eval_mode(self) -> AbstractContextManager[object]:
        """Return a context with the weights that an optimizer with modes means for evaluation."""
        if not self._optimizers_train:
            return nullcontext()
        switch = self.set_optimizers
        return reversibly(lambda: switch(False), lambda: switch(True), self._held())

    def _held(self) -> list[Tensor]:
        return held_by(self._optimizer) if self._optimizer else []

    def set_optimizers(self, training: bool) -> None:
        """Set the mode of the optimizers that have one."""
        optimizers = with_modes(self._optimizer) if self._optimizer else []
        for optimizer in optimizers:
            optimizer.train() if training else optimizer.eval()
        self._optimizers_train = training and bool(optimizers)

    def _warn_of_untrained(self) -> None:
        held = set(self._held())
        self._warn_once(
            [name for name, parameter in self.task.parameters().items() if parameter not in held],
            "The optimizer does not hold {}, so they will not train. Add them to it, or have one "
            "built with trainer.configure(optimizer=name); under FSDP, make them part of the "
            "model. If they are to stay fixed, freeze them or put their module in eval mode.",
        )
        # A pretrained loss, such as LPIPS, arrives in eval mode; so may one that is to train.
        whole = [m for path, m in self.task.roots.items() if path in ("task", "task.loss")]
        known = held.union(self._model.parameters())
        named = [pair for m in whole if not m.training for pair in m.named_parameters()]
        self._warn_once(
            [name for name, p in named if p.requires_grad and p not in known],
            "The loss or task is in eval mode, so its parameters {} will not train. Freeze them to "
            "confirm that, or call its train() before making the trainer.",
        )

    def _warn_of_frozen_norms(self, modules: dict[str, nn.Module]) -> None:
        """A backbone is to keep its statistics, while a momentum teacher is to use the batch's."""
        settled = [*self.chosen, *(name for name, in_eval in self.frozen.items() if in_eval)]
        inside = tuple(f"{name}." if name else "" for name in settled)
        names = [
            name
            for name, module in modules.items()
            if self._is_frozen_norm(name, module) and module.track_running_stats
            if name not in self.frozen and not f"{name}.".startswith(inside)
        ]
        self._warn_once(
            names,
            "The normalisation layers {} are frozen, so they stay in eval mode and use their "
            "running statistics. To confirm that, call trainer.freeze(names), or eval() on them "
            "after model.train(). To use each batch's statistics, as a momentum teacher does, call "
            "trainer.freeze(names, eval_mode=False).",
        )

    def _is_frozen_norm(self, name: str, module: nn.Module) -> bool:
        """One with no parameters is frozen beneath peft's adapters, which omit its statistics."""
        if not is_norm_layer(module):
            return False
        if list(module.parameters()):
            return is_frozen(module)
        return bool(peft_adapters(self._model)) and "modules_to_save" not in name.split(".")

    def _warn_once(self, names: list[str], message: str) -> None:
        if new := [name for name in names if name not in self._warned]:
            self._warned.update(new)
            warnings.warn(message.format(f"{new!r:.200}"), TreadleWarning, stacklevel=2)

    def apply(self) -> None:
        """Set the modes that follow from what is now frozen, and from the user's earlier choice."""
        modules = dict(self._model.named_modules())
        self.frozen = {n: mode for n, mode in self.frozen.items() if _stays_frozen(n, modules)}
        self._model.train()
        for name, module in modules.items():
            if name in self.chosen:
                in_eval = _may_stay_in_eval(module)
            else:
                in_eval = self.frozen.get(name, self._is_frozen_norm(name, module))
            if in_eval:
                module.eval()

    def state_dict(self) -> dict[str, Any]:
        return {
            "chosen": self.chosen,
            "frozen_modules": dict(self.frozen),
            "eval": [name for name, module in self._model.named_modules() if not module.training],
            "frozen": [name for name, p in self._model.named_parameters() if not p.requires_grad],
            "optimizer_trains": self._optimizers_train,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.chosen = list(state["chosen"])
        self.frozen = dict(state["frozen_modules"])
        in_eval, frozen = set(state["eval"]), set(state["frozen"])
        self.set_optimizers(state.get("optimizer_trains", self._optimizers_train))
        self.task.set_mode(bool(self.fitting) or "" not in in_eval)
        set_modes([(module, name not in in_eval) for name, module in self._model.named_modules()])
        for name, parameter in self._model.named_parameters():
            parameter.requires_grad = name not in frozen


def _stays_frozen(name: str, modules: dict[str, nn.Module]) -> bool:
    """A module with no parameters, such as a dropout, unfreezes with all those around it."""
    if name not in modules:
        return False
    if list(modules[name].parameters()):
        return is_frozen(modules[name])
    while name and not list(modules[name].parameters()):
        name = name.rpartition(".")[0]
    return not all(parameter.requires_grad for parameter in modules[name].parameters())


def _may_stay_in_eval(module: nn.Module) -> bool:
    """Return whether this is a single layer, or frozen."""
    single = next(module.children(), None) is None or isinstance(module, nn.MultiheadAttention)
    return single or is_frozen(module)


def is_frozen(module: nn.Module) -> bool:
    """Return whether a module has parameters, none of which trains."""
    trainable = [parameter.requires_grad for parameter in module.parameters()]
    return bool(trainable) and not any(trainable)
