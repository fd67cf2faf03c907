"""`EarlyStopping` and `KeepBest`: end a fit on its best weights."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

from torch import nn

from treadle.callbacks.frozen_weights import copy_frozen, unwritten
from treadle.copies import host_copy
from treadle.errors import SettingError, TreadleWarning
from treadle.optim import Improvement, checks
from treadle.optim.optimizers import with_modes
from treadle.protocols import Callback, Direction, TrainerView

WEIGHTS = ("model", "unlisted", "task", "transforms", "modes")


class _Best(Callback):
    """Tracks metrics through one fit, and copies the state at the first one's best evaluation."""

    def __init__(self, improvements: list[Improvement], parts: tuple[str, ...]) -> None:
        self._improvements = improvements
        self._parts = parts
        self._step: int | None = None
        self._copy: dict[str, Any] = {}

    @property
    def best(self) -> float | None:
        """The best value of the (first) monitor in the latest fit."""
        return self._improvements[0].best

    @property
    def best_step(self) -> int | None:
        """The step at which it was reached."""
        return self._step

    def before_fit(self, trainer: TrainerView) -> None:
        for improvement in self._improvements:
            improvement.check(trainer.plan.monitors)
            improvement.reset()
        self._step, self._copy = None, {}

    def _observe(self, trainer: TrainerView) -> bool:
        """Read the new row of the history, and return whether it is the best."""
        row = trainer.history.rows[-1]
        improved, *_ = [improvement.update(row) for improvement in self._improvements]
        if improved:
            self._copy, self._step = self._copy_state(trainer), int(row["step"])
            trainer.history.mark_best(self._step)
        return improved

    def _copy_state(self, trainer: TrainerView) -> dict[str, Any]:
        if not self._parts:
            return {}
        # A schedule-free optimizer computes the evaluation weights from its own state.
        needed = ("optimizer",) if with_modes(trainer.optimizer) else ()
        state = trainer.state_dict({*self._parts, *needed})
        frozen = copy_frozen(trainer.model, self._copy.get("model", {}))
        state["model"].update(dict.fromkeys(frozen))  # Keeps the order, and torch's metadata.
        state = host_copy(state)
        state["model"].update(frozen)
        return state

    def _restore(self, trainer: TrainerView) -> None:
        state, self._copy = self._copy, {}
        if not state or self._step is None:
            return
        if not _same_structure(state["model"], trainer.model):
            warnings.warn(
                f"The model's layers have changed since its best step, {self._step}, so the fit "
                "ends on the last weights. Start a new fit after such a change.",
                TreadleWarning,
                stacklevel=2,
            )
            return
        if "modes" in state:  # Restore which layers had merged weights, but not which were frozen.
            modes = trainer.state_dict(["modes"])["modes"]
            state = state | {"modes": modes | {"eval": state["modes"]["eval"]}}
        if "optimizer" in state:  # The groups hold the learning rate, which must stay as it is.
            groups = trainer.state_dict(["optimizer"])["optimizer"]["param_groups"]
            if with_modes(trainer.optimizer):  # Its other options decide the evaluation weights.
                pairs = zip(saved := state["optimizer"]["param_groups"], groups, strict=False)
                groups = [best | {"lr": now["lr"]} for best, now in pairs] + groups[len(saved) :]
            state = state | {"optimizer": state["optimizer"] | {"param_groups": groups}}
        # Loading a parameter from itself writes nothing, so its lazy copy never becomes real.
        state["model"].update(unwritten(trainer.model, state["model"]))
        trainer.load_state_dict(state)
        trainer.history.mark_best(self._step)

    def state_dict(self) -> dict[str, Any]:
        followed = {item.monitor: item.state_dict() for item in self._improvements}
        return {"followed": followed, "step": self._step, "copy": self._copy}

    def owns_state(self, state: dict[str, Any]) -> bool:
        """Return whether a state has this monitor. The best of another metric means nothing."""
        return list(state["followed"]) == list(self.state_dict()["followed"])

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self.owns_state(state):
            for improvement in self._improvements:
                improvement.load_state_dict(state["followed"][improvement.monitor])
            self._step, self._copy = state["step"], host_copy(state["copy"])


class EarlyStopping(_Best):
    """Stop after `patience` evaluations without improvement, and restore the best weights.

    The best weights are also restored when the fit runs to its end, but not when an error or a
    signal interrupts it. Each fit starts with full patience and no best.

    Args:
        monitor: A metric's name, or several. An improvement in any of them resets the patience,
            and the first decides which weights are best.
        patience: Consecutive evaluations (rows of the history) to wait.
        mode: `"min"` or `"max"`, or one for each monitor. By default the metric's own direction.
        min_delta: The margin that an improvement must exceed, or one for each monitor.
        min_epochs: The number of epochs of this fit before which it does not stop.
        restore: `False` ends on the last weights, and keeps no copy.

    A monitor is `"train_loss"`, `"valid_loss"`, or a metric with or without `valid_`. An unknown
    name is an error before training. An entry such as `"recall_per_class/2"` or `"loss/kl"` has the
    direction of the whole, and a task's log needs `log_directions`. Entries and `trainer.log`
    values are an error only if the first row lacks them; a run is saved first, and resumes under
    the corrected name. An improvement is strict, and NaN never is one.

    A logged value is the mean since the row before, including that row's `after_epoch` in callbacks
    whose `order` is below 500. Declare it in the callback's `log_directions` if it is logged less
    often than every row, or resembles a metric's name, as `val_loss` does. Rows without it then do
    not count.

    >>> import torch
    >>> import treadle as td
    >>> data = torch.ones(4, 1), torch.ones(4)
    >>> stopping = EarlyStopping(patience=2)
    >>> trainer = td.Trainer(torch.nn.Linear(1, 1), torch.nn.MSELoss(), lr=0, callbacks=[stopping])
    >>> _ = trainer.fit(data, data, epochs=100, progress=False)
    >>> trainer.state.epoch, stopping.best_step
    (3, 1)
    """

    order = 500

    def __init__(
        self,
        monitor: str | Sequence[str] = "valid_loss",
        patience: int = 5,
        mode: Direction | Sequence[Direction | None] | None = None,
        *,
        min_delta: float | Sequence[float] = 0.0,
        min_epochs: int = 0,
        restore: bool = True,
    ) -> None:
        names: list[Any] = list(monitor) if isinstance(monitor, (list, tuple)) else [monitor]
        if not names:
            raise SettingError("monitor is empty. Pass a name such as 'valid_loss', or several.")
        modes, deltas = (
            _per_monitor("mode", mode, names),
            _per_monitor("min_delta", min_delta, names),
        )
        super().__init__(list(map(Improvement, names, modes, deltas)), WEIGHTS if restore else ())
        self.patience = checks.count("patience", patience)
        self.min_epochs = checks.count("min_epochs", min_epochs)

    def after_epoch(self, trainer: TrainerView) -> None:
        self._observe(trainer)
        waited = min(improvement.waited for improvement in self._improvements)
        epochs = trainer.state.epoch - trainer.plan.first_epoch
        if waited >= max(self.patience, 1) and epochs >= self.min_epochs:
            names = " or ".join(improvement.name for improvement in self._improvements)
            plural = "s" if waited > 1 else ""
            trainer.stop(f"no improvement in {names} for {waited} evaluation{plural}")

    def after_fit(self, trainer: TrainerView) -> None:
        if trainer.state.error is None:
            self._restore(trainer)
        self._copy = {}

    def __repr__(self) -> str:
        names = [improvement.monitor for improvement in self._improvements]
        return f"EarlyStopping({names if names[1:] else names[0]!r}, patience={self.patience})"


class KeepBest(_Best):
    """Restore the best weights and their optimizer state, however the fit ends.

    The learning rate and the step counter are not restored. Each fit starts with no best, but the
    stages of one `fine_tune` share theirs.

    Args:
        monitor: A metric's name.
        mode: `"min"` or `"max"`. By default the metric's own direction.
        cut_history: Whether to drop the history after the best row.
        on_best: Called with the trainer at each new best.

    Monitors are as for `EarlyStopping`, and if both are in use, this one decides. Both mark the
    best row in the history's `best` column. They hold a copy in host memory until the fit ends,
    which includes a loss's parameters and the state of the task and transforms, such as a weight
    average. Under FSDP, each rank holds its own shards.

    Here and in snapshots, a frozen parameter is restored correctly even if it changes later, but is
    copied only when needed:

    - In CPU memory from torch: at a write, or when anything takes its raw pointer, such as
      `.numpy()`, a checkpoint or a compiled kernel.
    - Mapped from a safetensors file on Linux, as `from_pretrained` leaves it: not while it equals
      the file. Replace that file only by renaming, as safetensors does.
    - On a GPU, otherwise mapped, or shared with NumPy: once, and that copy is reused while it is
      equal. After a resume there is one copy until the next best.

    >>> import torch
    >>> import treadle as td
    >>> x = torch.ones(4, 1)
    >>> trainer = td.Trainer(torch.nn.Linear(1, 1), torch.nn.MSELoss(), callbacks=[KeepBest()])
    >>> history = trainer.fit((x, 9 * x), (x, -9 * x), epochs=3, progress=False)
    >>> history.epochs["best"].tolist()
    [True, False, False]
    """

    order = 510  # After early stopping, so that its weights are the final ones.

    def __init__(
        self,
        monitor: str = "valid_loss",
        mode: Direction | None = None,
        *,
        cut_history: bool = False,
        on_best: Callable[[TrainerView], object] | None = None,
    ) -> None:
        if on_best is not None and not callable(on_best):
            raise SettingError(f"on_best must be a function of the trainer, but it is {on_best!r}.")
        super().__init__([Improvement(monitor, mode)], (*WEIGHTS, "optimizer"))
        self.cut_history = cut_history
        self.on_best = on_best

    def before_fit(self, trainer: TrainerView) -> None:
        if trainer.plan.later_stage and self._step is not None:
            # The previous stage ended on the best, and this one may group the parameters otherwise.
            self._copy = self._copy_state(trainer)
        else:
            super().before_fit(trainer)

    def after_epoch(self, trainer: TrainerView) -> None:
        if self._observe(trainer) and self.on_best is not None:
            self.on_best(trainer)

    def after_fit(self, trainer: TrainerView) -> None:
        self._restore(trainer)
        if self.cut_history and self._step is not None:
            trainer.history.truncate(self._step)

    def __repr__(self) -> str:
        return f"KeepBest({self._improvements[0].monitor!r})"


def _same_structure(weights: dict[str, Any], model: nn.Module) -> bool:
    own = model.state_dict(keep_vars=True)
    sized = {k: p for k, p in own.items() if type(p) is nn.Parameter}
    return own.keys() == weights.keys() and all(weights[k].shape == sized[k].shape for k in sized)


def _per_monitor(name: str, value: Any, monitors: list[Any]) -> list[Any]:
    values = list(value) if isinstance(value, (list, tuple)) else [value] * len(monitors)
    if len(values) != len(monitors):
        raise SettingError(f"{name}={value!r} must be one value, or one for each of {monitors}.")
    return values
