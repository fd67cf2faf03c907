"""An estimator's modules, with the trainer state to continue them, kept on the CPU."""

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
from treadle.sklearn.table_network import TableNetwork
from treadle.trainer import Trainer

# The parts of a trainer's state that a later fit continues from.
KEPT = ("task", "optimizer", "modes", "status", "random", "history")


class Members:
    """Trains and runs one module or several. Each call builds new trainers, so this pickles.

    A module that diverges is dropped.
    """

    explanation = "no fit has run since this estimator was loaded"  # An older pickle lacks it.

    def __init__(self, modules: Sequence[nn.Module], seeds: Sequence[int]) -> None:
        self.modules = list(modules)
        self.seeds = list(seeds)
        self.histories: list[History] = []
        self._states: list[dict[str, Any]] = []

    def fit(self, task: Objective, settings: dict[str, Any], **arguments: Any) -> None:
        """Continue training, with the Trainer's `settings` and the `arguments` of its `fit`."""
        fitter: Any
        first = self.modules[0]
        task = task.placed(choose_device(settings["device"], first), floating_type(first))
        # Under torchrun, each process has its own fit.
        settings = settings | {"task": task, "parallel": False}
        try:
            if len(self.modules) == 1:
                fitter = Trainer(first, seed=self.seeds[0], **settings)
            else:
                fitter = Ensemble(self.modules, seed=self.seeds, **settings)
            trainers = getattr(fitter, "trainers", [fitter])
            for trainer, state in zip(trainers, self._states, strict=False):
                _restore(trainer, state)
            fitter.fit(**arguments)
        finally:
            for module in self.modules:
                module.to(CPU)
        self.explanation = fitter.explain()
        trainers = [trainers[at] for at in getattr(fitter, "healthy", [0])]
        self.modules = [trainer.model for trainer in trainers]
        self.seeds = [trainer.seed for trainer in trainers]
        self.histories = [trainer.history for trainer in trainers]
        self._states = [map_leaves(Tensor.cpu, trainer.state_dict(KEPT)) for trainer in trainers]

    def predict(
        self, features: Any, task: Objective, device: str | torch.device, batch_size: int | None
    ) -> NDArray[np.float64]:
        """Return the outputs, of shape `(members, rows, outputs)`."""
        try:
            chosen = choose_device(device, self.modules[0])
        except SettingError:
            message = f"device={device!r} cannot be used here, so predictions are made on the CPU."
            warnings.warn(message, TreadleWarning, stacklevel=4)
            chosen = CPU
        outputs = []
        task = task.placed(chosen, floating_type(self.modules[0]))
        for module, seed in zip(self.modules, self.seeds, strict=True):
            if chosen != CPU:
                module = deep_copy(module)
            elif type(module) in (MLP, TableNetwork):
                # In float32 a row's last digits depend on its batch.
                module = deep_copy(module).double()
            trainer = Trainer(
                module, task=task, compile=False, device=chosen, parallel=False, seed=seed
            )
            outputs.append(trainer.predict((features,), batch_size=batch_size))
        return np.stack(outputs, dtype=np.float64)


def _restore(trainer: Trainer, state: dict[str, Any]) -> None:
    """Load `state`, but keep the optimizer's settings, which `set_params` may have changed."""
    fresh, old = trainer.state_dict(["optimizer"])["optimizer"], state["optimizer"]
    moments = old["state"] if old["class"] == fresh["class"] else {}
    trainer.load_state_dict(state | {"optimizer": fresh | {"state": moments}})
