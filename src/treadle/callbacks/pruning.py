"""`OptunaPruning`: report a metric to an Optuna trial, and let its pruner end the fit."""

from typing import TYPE_CHECKING, Any, Self

from treadle.errors import SettingError
from treadle.extras import require
from treadle.optim import Improvement
from treadle.protocols import Callback, Direction, TrainerView

if TYPE_CHECKING:
    from optuna.trial import BaseTrial


class OptunaPruning(Callback):
    """Report `monitor` after each evaluation, and raise `optuna.TrialPruned` if the pruner says so.

    Reports are numbered from 0, and the count continues across all fits that use this callback.

    Args:
        trial: The trial that Optuna passed to the objective.
        monitor: A metric's name. It must improve in the study's direction.

    >>> import optuna, torch
    >>> import treadle as td
    >>> study = optuna.create_study()
    >>> data = torch.ones(4, 1), torch.ones(4)
    >>> trainer = td.Trainer(torch.nn.Linear(1, 1), torch.nn.MSELoss())
    >>> _ = trainer.fit(data, data, epochs=3, callbacks=OptunaPruning(study.ask()), progress=False)
    >>> list(study.trials[0].intermediate_values)
    [0, 1, 2]
    """

    order = 2000  # Last, so that every other callback sees the row that ends the trial.

    def __init__(self, trial: "BaseTrial", monitor: str = "valid_loss") -> None:
        require("optuna", "OptunaPruning")
        from optuna.trial import BaseTrial

        if not isinstance(trial, BaseTrial):
            raise SettingError(
                f"trial is a {type(trial).__name__}. Pass the one that the objective received."
            )
        self.trial = trial
        self._direction = _direction_of(trial)
        self._metric = Improvement(monitor, self._direction or "min")
        self._reports = 0

    def before_fit(self, trainer: TrainerView) -> None:
        self._metric.check(trainer.plan.monitors)
        name = self._metric.name
        own = trainer.plan.monitors[name]
        if own and self._direction and own != self._direction:
            raise SettingError(
                f"The study would {self._direction}imize {name}, and so prune the best trials. "
                f"Create it with direction='{own}imize', or monitor another metric."
            )

    def after_epoch(self, trainer: TrainerView) -> None:
        from optuna import TrialPruned

        name, row = self._metric.name, trainer.history.rows[-1]
        if name not in row:
            return
        self.trial.report(row[name], self._reports)
        self._reports += 1
        if self.trial.should_prune():
            raise TrialPruned(f"{name} was {row[name]:g} in epoch {row['epoch']:g}.")

    def state_dict(self) -> dict[str, Any]:
        return {"reports": self._reports}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._reports = state["reports"]

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        # scikit-learn's `clone` copies callbacks, and a copy would report to a copy of the study.
        return self

    def __repr__(self) -> str:
        return f"OptunaPruning({self._metric.monitor!r})"


def _direction_of(trial: "BaseTrial") -> Direction | None:
    study = getattr(trial, "study", None)  # A fixed or a finished trial has none.
    if study is None:
        return None
    if len(study.directions) > 1:
        raise SettingError(
            "Optuna cannot prune a study with several objectives. Leave OptunaPruning out."
        )
    return "min" if study.direction.name == "MINIMIZE" else "max"
