"""A callback that records each layer's activation, gradient and update statistics."""

import math
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn

from treadle.checkpoint.files import PathLike
from treadle.checkpoint.state.copying import is_lazy
from treadle.diagnose.hooks import Choices, choose
from treadle.diagnose.probe_step import sample
from treadle.diagnose.record import BINS, COLUMNS, TOP, ActivationRecord, Names
from treadle.engine.gradients import global_norm
from treadle.metrics.histograms import PooledHistogram
from treadle.optim import checks
from treadle.protocols import Callback, TrainerView

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from pandas import DataFrame


class Activations(Callback):
    """Record each layer's outputs, gradient norm and update-to-weight ratio during training.

    A sampled batch goes through the model once more, eagerly and without side effects. So the step
    stays compiled, and training gives the same bits with and without this callback.

    Args:
        modules: A name, a pattern such as `"blocks.*.mlp"`, a type, a module, a function
            `module -> bool`, or a list of those. By default, every layer.
        every: Sample the first update, and then every so many.
        keep: The most samples to keep of each layer. Beyond it they are thinned out evenly.

    Attributes:
        record: What has been gathered, over all fits.

    Of a tuple output the first floating tensor counts, and the calls of a module that runs twice
    are pooled. Under accumulation, the sample is the update's last batch. Loggers get each sample
    as `activations/<layer>/*`, and checkpoints hold the record.

    >>> import treadle as td
    >>> model = nn.Sequential(nn.Linear(2, 8), nn.ReLU(), nn.Linear(8, 1))
    >>> seen = Activations(nn.ReLU, every=2)
    >>> trainer = td.Trainer(model, nn.MSELoss(), callbacks=[seen])
    >>> _ = trainer.fit((torch.randn(16, 2), torch.randn(16)), steps=4, progress=False)
    >>> seen.frame[["layer", "step"]].values.tolist()
    [['1', 1], ['1', 2], ['1', 4]]
    """

    order = 1000  # After callbacks that change the batch or the model.

    def __init__(self, modules: Choices = None, *, every: int = 100, keep: int = 200) -> None:
        self.modules = modules
        self.keep = checks.count("keep", keep, low=2)
        self.record = ActivationRecord()
        self.every = self._interval = checks.count("every", every, low=1)
        self._clear_sample()

    def before_fit(self, trainer: TrainerView) -> None:
        choose(trainer.model, self.modules)
        self._set_interval()

    def before_step(self, trainer: TrainerView) -> None:
        self._clear_sample()
        model = trainer.model
        if is_lazy(model):  # Only the update itself may make the weights.
            return
        found = sample(trainer, self.modules, self._note)
        self._sampled = True
        gradients = {p: found[name] for name, p in model.named_parameters() if name in found}
        for name, module in choose(model, self.modules).items():
            if own := [gradients[p] for p in module.parameters() if p in gradients]:
                self._gradient_norms[name] = global_norm(own)
            self._weights |= {p: p.detach().clone() for p in module.parameters() if p in gradients}

    def after_step(self, trainer: TrainerView) -> None:
        modules = choose(trainer.model, self.modules)
        for name, calls in self._outputs.items():
            mean, deviation, counts = _pooled(calls)
            columns = [
                trainer.state.step, mean, deviation, counts[0] / sum(counts),
                float(self._gradient_norms.get(name, math.nan)), self._update_ratio(modules[name]),
            ]  # fmt: skip
            self.record.add(name, columns, counts, self.keep)
            for key, value in zip(COLUMNS[1:], columns[1:], strict=True):
                if not math.isnan(value):
                    trainer.log(f"activations/{name}/{key}", value)
            trainer.log(f"activations/{name}/histogram", _for_loggers(counts))
        if self._sampled:
            self.every = self._interval
        self._clear_sample()

    def after_fit(self, trainer: TrainerView) -> None:
        self._clear_sample()

    def state_dict(self) -> dict[str, Any]:
        return self.record.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.record = ActivationRecord.from_state(state)
        self._set_interval()

    @property
    def frame(self) -> "DataFrame":
        """A row for each layer and sampled step; see `ActivationRecord`."""
        return self.record.frame

    def plot(self, path: PathLike | None = None, *, layers: Names = None) -> "Figure":
        """Return `record.plot(path, layers=layers)`: each layer's mean and standard deviation."""
        return self.record.plot(path, layers=layers)

    def _set_interval(self) -> None:
        """An empty record takes the very next update, which shows the initialisation."""
        self.every = self._interval if self.record.layers else 1

    def _note(self, name: str, values: Tensor) -> None:
        self._outputs.setdefault(name, []).append(_reduced(values))

    def _update_ratio(self, module: nn.Module) -> float:
        before = {p: self._weights[p] for p in module.parameters() if p in self._weights}
        if not before:
            return math.nan
        moved = global_norm(p.detach() - old for p, old in before.items())
        return float(moved / global_norm(before.values()))

    def _clear_sample(self) -> None:
        self._sampled = False
        self._outputs: dict[str, list[tuple[Tensor, Tensor]]] = {}
        self._gradient_norms: dict[str, Tensor] = {}
        self._weights: dict[Tensor, Tensor] = {}  # Each parameter's value before the update.


def _reduced(values: Tensor) -> tuple[Tensor, Tensor]:
    """Return the mean with the sum of squared deviations, and the counts, still on the device."""
    values = values.detach()
    values = values if values.layout == torch.strided else values.values()
    values = values.to(torch.promote_types(values.dtype, torch.float32))
    mean = values.mean()
    work = values - mean  # Several times faster than `var_mean` on a CPU.
    moments = torch.stack([mean, work.square_().sum()])
    # Unlike `histc`, integer counts stay exact beyond 2**24. NaN goes with the overflow.
    torch.abs(values, out=work).mul_(BINS / TOP).clamp_(max=BINS - 1).nan_to_num_(BINS - 1)
    return moments, work.to(torch.uint8).flatten().bincount(minlength=BINS)


def _pooled(calls: list[tuple[Tensor, Tensor]]) -> tuple[float, float, list[int]]:
    """Return the mean, deviation and counts of all calls of one module together."""
    means, squares = np.array(torch.stack([moments for moments, _ in calls]).tolist()).T
    counts = torch.stack([counts for _, counts in calls]).cpu().numpy()
    sizes = counts.sum(1)
    with np.errstate(invalid="ignore", over="ignore"):
        mean = means @ sizes / sizes.sum()
        variance = (squares.sum() + (means - mean) ** 2 @ sizes) / max(sizes.sum() - 1, 1)
    return float(mean), math.sqrt(variance), counts.sum(0).tolist()


def _for_loggers(counts: list[int]) -> PooledHistogram:
    """Return the histogram with each value taken to lie in the middle of its bin."""
    width = TOP / BINS
    middles = (np.arange(BINS) + 0.5) * width
    used = middles[np.nonzero(np.array(counts))]
    state = {"counts": counts, "_width": width, "minimum": used[0], "maximum": used[-1]}
    sums = {"sum": middles @ counts, "sum_of_squares": middles**2 @ counts}
    return PooledHistogram.from_state(state | sums)
