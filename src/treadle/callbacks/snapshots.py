"""`Snapshots`: take in-memory snapshots of the trainer at intervals during a fit."""

import sys
from collections.abc import Callable
from typing import Any

from treadle.errors import SettingError
from treadle.intervals import Interval, parse_interval
from treadle.optim import checks
from treadle.protocols import Callback, State, TrainerView

# A `Snapshots` that release 0.2.0 pickled names `Interval` by the module that it had then.
sys.modules["treadle.runs.run"] = sys.modules[Interval.__module__]


class Snapshots(Callback):
    """Call `trainer.snapshot` at intervals, with names such as `"step-100"` or `"epoch-3"`.

    Args:
        every: A number of updates, a string such as `"2 epochs"`, or a predicate of the trainer's
            state, which is called after each update.
        keep: How many of the latest to keep. By default, all.

    >>> import torch, treadle as td
    >>> trainer = td.Trainer(torch.nn.Linear(1, 1), torch.nn.MSELoss(), callbacks=Snapshots(2))
    >>> _ = trainer.fit((torch.ones(8, 1), torch.ones(8)), steps=5, progress=False)
    >>> trainer.snapshots
    ['step-2', 'step-4']
    """

    order = 900  # After the callbacks whose state it copies.

    def __init__(
        self, every: int | str | Callable[[State], bool] = "epoch", keep: int | None = None
    ) -> None:
        wanted = 'a positive number of updates, a function of the state, or text such as "2 epochs"'
        self._when = every if callable(every) else parse_interval(every, "every", wanted)
        self._keep = None if keep is None else checks.count("keep", keep, 1)
        self._names: list[str] = []
        self._epoch = 0
        self._epochs: int | None = None
        if isinstance(self._when, Interval):
            if self._when.unit == "seconds":
                raise SettingError(f"Snapshots count updates or epochs, not every={every!r}.")
            if self._when.unit == "epochs":
                self._epochs = int(self._when.amount)
            self.every = 2**62 if self._epochs else int(self._when.amount)

    def before_fit(self, trainer: TrainerView) -> None:
        self._epoch = trainer.state.epoch

    def after_step(self, trainer: TrainerView) -> None:
        if isinstance(self._when, Interval) or self._when(trainer.state):
            self._take(trainer, f"step-{trainer.state.step}")

    def after_epoch(self, trainer: TrainerView) -> None:
        before, self._epoch = self._epoch, trainer.state.epoch
        if self._epochs and self._epoch > before and self._epoch % self._epochs == 0:
            self._take(trainer, f"epoch-{self._epoch}")

    # With `valid_every`, an epoch can end without a row.
    before_epoch = after_epoch

    def state_dict(self) -> dict[str, int]:
        return {"epoch": self._epoch}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self._epoch = state["epoch"]

    def _take(self, trainer: Any, name: str) -> None:
        trainer.snapshot(name)
        present = set(trainer.snapshots) - {name}
        self._names = [*(each for each in self._names if each in present), name]
        while self._keep is not None and len(self._names) > self._keep:
            trainer.drop_snapshot(self._names.pop(0))
