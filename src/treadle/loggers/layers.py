"""Log histograms of a model's parameters, gradients and activations."""

import torch
from torch import Tensor

from treadle.checkpoint.state.copying import is_lazy
from treadle.diagnose.hooks import Choices, choose
from treadle.diagnose.probe_step import sample
from treadle.metrics.histograms import PooledHistogram
from treadle.optim import checks
from treadle.protocols import Callback, TrainerView


class LayerHistograms(Callback):
    """Send histograms of parameters, gradients and activations to every logger.

    They are those of the sampled update's batch, before clipping and before the weights move. The
    batch goes through the model once more, with no side effects, so the step stays compiled.

    Args:
        modules: The layers, chosen as for `td.Activations`. By default, all.
        every: Sample every so many updates.

    Their names are `parameters/<name>`, `gradients/<name>` and `outputs/<layer>`.

    >>> import torch, treadle as td
    >>> class Names(td.Callback):
    ...     def on_log(self, trainer, name, value):
    ...         if name.endswith("/weight"):
    ...             print(name)
    >>> callbacks = [td.LayerHistograms(every=1), Names()]
    >>> trainer = td.Trainer(torch.nn.Linear(1, 1), torch.nn.MSELoss(), callbacks=callbacks)
    >>> _ = trainer.fit((torch.ones(8, 1), torch.ones(8, 1)), progress=False)
    parameters/weight
    gradients/weight
    """

    order = 1000  # After callbacks that change the batch or the model.

    def __init__(self, modules: Choices = None, *, every: int = 500) -> None:
        self.modules = modules
        self.every = checks.count("every", every, low=1)
        self._sample: dict[str, PooledHistogram] = {}

    def before_fit(self, trainer: TrainerView) -> None:
        choose(trainer.model, self.modules)

    def before_step(self, trainer: TrainerView) -> None:
        self._sample, model = {}, trainer.model
        if is_lazy(model):  # Only the update itself may make the weights.
            return
        gradients = sample(trainer, self.modules, self._add_output)
        chosen = [model] if self.modules is None else choose(model, self.modules).values()
        wanted = {parameter for module in chosen for parameter in module.parameters()}
        for name, parameter in model.named_parameters():
            if parameter in wanted:
                self._add(f"parameters/{name}", parameter)
                if name in gradients:
                    self._add(f"gradients/{name}", gradients[name])

    def after_step(self, trainer: TrainerView) -> None:
        for name, histogram in self._sample.items():
            trainer.log(name, histogram)

    def _add_output(self, name: str, values: Tensor) -> None:
        self._add(f"outputs/{name}", values)

    def _add(self, name: str, values: Tensor) -> None:
        values = values.detach().coalesce() if values.is_sparse else values.detach()
        values = values if values.layout == torch.strided else values.values()
        pooled = PooledHistogram.of(values.abs() if values.is_complex() else values)
        self._sample.setdefault(name, PooledHistogram()).merge(pooled)
