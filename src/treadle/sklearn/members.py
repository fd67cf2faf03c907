"""An estimator's modules, and what their trainers need to go on. It all rests on the CPU."""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from treadle.copies import deep_copy
from treadle.engine.precision import choose_device
from treadle.ensemble import Ensemble
from treadle.errors import SettingError, TreadleWarning
from treadle.history import History
from treadle.model.weights import floating_type
from treadle.nested import map_leaves
from treadle.randomness import CPU
from treadle.sklearn.modules import MLP
from treadle.sklearn.objective import Objective
from treadle.trainer import Trainer

KEPT = ("task", "optimizer", "modes", "status", "random", "history")


class Members:
    """Trains and runs one module or several. A trainer lives for one call, so this pickles.

    A module that diverges is dropped.
    """

    def __init__(self, modules: Sequence[nn.Module], seeds: Sequence[int]) -> None:
        self.modules = list(modules)
        self.seeds = list(seeds)
        self.histories: list[History] = []
        self._states: list[dict[str, Any]] = []

    def fit(self, task: Objective, settings: dict[str, Any], **arguments: Any) -> None:
        """Go on training, with the Trainer's `settings` and the `arguments` of its `fit`."""
        front: Any
        first = self.modules[0]
        task = task.placed(choose_device(settings["device"], first), floating_type(first))
        # Under torchrun, each process has its own fit.
        settings = settings | {"task": task, "parallel": False}
        try:
            if len(self.modules) == 1:
                front = Trainer(first, seed=self.seeds[0], **settings)
            else:
                front = Ensemble(self.modules, seed=self.seeds, **settings)
            trainers = getattr(front, "trainers", [front])
            for trainer, state in zip(trainers, self._states, strict=False):
                _go_on(trainer, state)
            front.fit(**arguments)
        finally:
            for module in self.modules:
                module.to(CPU)
        trainers = [trainers[at] for at in getattr(front, "healthy", [0])]
        self.modules = [trainer.model for trainer in trainers]
        self.seeds = [trainer.seed for trainer in trainers]
        self.histories = [trainer.history for trainer in trainers]
        self._states = [map_leaves(Tensor.cpu, trainer.state_dict(KEPT)) for trainer in trainers]

    def predict(
        self, features: Any, task: Objective, device: str | torch.device, batch_size: int | None
    ) -> NDArray[np.float64]:
        """Give the outputs, with the axes member, row and output."""
        try:
            place = choose_device(device, self.modules[0])
        except SettingError:
            message = f"device={device!r} cannot be used here, so predictions are made on the CPU."
            warnings.warn(message, TreadleWarning, stacklevel=4)
            place = CPU
        outputs = []
        task = task.placed(place, floating_type(self.modules[0]))
        for module, seed in zip(self.modules, self.seeds, strict=True):
            if place != CPU:
                module = deep_copy(module)
            elif type(module) is MLP:  # In float32 a row's last digits depend on its batch.
                module = deep_copy(module).double()
            trainer = Trainer(
                module, task=task, compile=False, device=place, parallel=False, seed=seed
            )
            outputs.append(trainer.predict((features,), batch_size=batch_size))
        return np.stack(outputs, dtype=np.float64)


def _go_on(trainer: Trainer, state: dict[str, Any]) -> None:
    """Load `state`, but keep the optimizer's settings, which `set_params` may have changed."""
    fresh, old = trainer.state_dict(["optimizer"])["optimizer"], state["optimizer"]
    moments = old["state"] if old["class"] == fresh["class"] else {}
    trainer.load_state_dict(state | {"optimizer": fresh | {"state": moments}})
