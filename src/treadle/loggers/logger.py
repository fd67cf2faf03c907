"""The base class of loggers: it buffers values, follows a resume, and survives failed writes.

A logger reads the updates from the history in groups. A callback on every step would make a
compiled step check its guards each time.
"""

import logging
import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from treadle.errors import SettingError
from treadle.loggers.entries import Entry, entries_of
from treadle.optim import checks
from treadle.protocols import Callback, TrainerView

FLUSH_SECONDS = 1.0
MOST_FAILURES = 3  # In a row. Each may be a long wait for a server.
log = logging.getLogger("treadle")


class Logger(Callback):
    """The base class of loggers. Override `write`.

    Override `holds` and `rewind` too, so that a resume logs no step twice. Values arrive in groups,
    about once a second. An exception in any of these methods is reported, and training continues.

    Args:
        interval: Log the history's columns, as `step/loss` and so on, at the first update and at
            every so many.
        log_every: Log the task's logs, pooled, every so many updates besides at each row.

    Each value is filed under the number of updates done. It is a float, a string, a
    `td.PooledHistogram`, a picture (`png`, `width`, `height`), or the dict `settings`, which is
    sent when training begins or resumes and has the run's `config` but nothing about the data. Only
    rank 0 logs, and loggers are off during `find_lr` and `trial`.

    A failure is reported once on the `treadle` logger, and loses that group of values. After three
    failed writes in a row, the logger is off until the next fit.

    On a resume, the CSV and TensorBoard loggers remove the steps past the checkpoint and write them
    anew. They truncate after `reset`, and refuse a path with another run's logs. W&B and MLflow
    keep those steps, even if the resume changed a setting, and begin a new run after `reset`. A
    name keeps the value that it had at a step before the resume, so a second test at that step is
    not logged.

    >>> import torch, treadle as td
    >>> class Losses(td.Logger):
    ...     def write(self, entries):
    ...         for step, name, value in entries:
    ...             if name == "step/loss":
    ...                 print(step)
    >>> trainer = td.Trainer(torch.nn.Linear(1, 1), torch.nn.MSELoss(), callbacks=[Losses(2)])
    >>> _ = trainer.fit((torch.ones(8, 1), torch.ones(8)), steps=4, progress=False)
    1
    2
    4
    """

    order = 2000  # After whatever logs, or puts the best weights back, at the end of a fit.
    main_process_only = True

    def __init__(self, interval: int = 50, *, log_every: int | None = None) -> None:
        self.interval = checks.count("interval", interval, low=1)
        self.log_every = log_every
        self._trainer: TrainerView | None = None
        self._pending: list[Entry] = []
        self._settings: dict[str, Any] = {}
        self._opened = self._fitting = self._loaded = False
        self._start = 0  # The step that training continues from.
        self._row: int | None = None  # The history's first unread row, once updates are made.
        self._rewind_to: int | None = None
        self._flushed_at = -math.inf
        self._failures = 0
        self._reported: set[str] = set()

    def open(self, trainer: TrainerView) -> None:
        """Find the destination, before any other call. Only a `SettingError` refuses the fit."""

    def holds(self, step: int, name: str) -> bool:
        """Return whether the destination had this value when it was opened, and still has."""
        return False

    def rewind(self, step: int) -> None:
        """Training continues from `step`: drop whatever the destination has from after it."""

    def write(self, entries: list[Entry]) -> None:
        """Write `(step, name, value)` entries, sorted by step, so that they survive a crash."""
        raise NotImplementedError(f"{type(self).__name__} must define write(self, entries)")

    def before_fit(self, trainer: TrainerView) -> None:
        self._failures = 0
        self._reported.clear()
        self._follow(trainer)
        self._fitting, self._loaded, self._start, self._row = True, False, trainer.state.step, None
        with self.guarded("describe the fit"):
            self._settings = trainer.settings
        self._follow(trainer)  # It may have been added in the middle of the fit.

    def on_log(self, trainer: TrainerView, name: str, value: Any) -> None:
        self._follow(trainer)
        with self.guarded(f"log {name!r}"):
            self._pending += entries_of(trainer.state.step, str(name), value)
        if not self._fitting:
            self.flush()

    def on_tick(self, trainer: TrainerView) -> None:
        self._follow(trainer)
        if time.monotonic() - self._flushed_at >= FLUSH_SECONDS:
            self.flush()

    def after_epoch(self, trainer: TrainerView) -> None:
        row = trainer.history.rows[-1]
        for name in ("epoch", "seconds", "skipped"):
            if name in row:
                self.on_log(trainer, name, row[name])
        self.flush()

    def after_fit(self, trainer: TrainerView) -> None:
        self.flush()
        self._fitting, self._row = False, None

    def state_dict(self) -> dict[str, Any]:
        self.flush()  # A resume does not come back for what lies before its checkpoint.
        return {"step": self._trainer.state.step if self._trainer else self._start}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._start, self._loaded, self._row = state["step"], True, None

    def flush(self) -> None:
        """Write the buffered values."""
        self._flushed_at = time.monotonic()
        entries, self._pending = self._pending + self._new_steps(), []
        if self._trainer is None or not entries or self._failures >= MOST_FAILURES:
            return
        self._failures += 1
        with self.guarded("write"):
            self._open(self._trainer)
            if self._rewind_to is not None:
                self.rewind(self._rewind_to)
                self._rewind_to = None
            if new := [entry for entry in entries if not self.holds(entry.step, entry.name)]:
                self.write(sorted(new, key=lambda entry: entry.step))
            self._failures = 0
        if self._failures == MOST_FAILURES:
            log.warning(
                "treadle: %s keeps failing, and is off until the next fit.", type(self).__name__
            )

    @contextmanager
    def guarded(self, action: str, refusals: tuple[type[Exception], ...] = ()) -> Iterator[None]:
        """Log an exception, once in a fit, instead of raising it. `refusals` are raised."""
        try:
            yield
        except refusals:
            raise
        except Exception as error:
            if action not in self._reported:
                self._reported.add(action)
                # Not `warnings.warn`, which a filter could turn into the end of the training.
                log.warning("treadle: %s could not %s: %r", type(self).__name__, action, error)

    def _open(self, trainer: TrainerView) -> None:
        if not self._opened:
            self.open(trainer)
            self._opened = True

    def _follow(self, trainer: TrainerView) -> None:
        """Notice a new trainer, and the first update of a fit."""
        if trainer is not self._trainer:
            self._trainer, self._opened = None, False
            with self.guarded("open", (SettingError,)):
                self._open(trainer)
            self._trainer = trainer
        if not self._fitting or self._row is not None:
            return
        # Loading a state drops nothing yet: a resumed script may be skipping a finished fit.
        state = trainer.state
        if state.stage == "train" and state.batch is not None:
            # A checkpoint from before this logger was added moves the step but loads no state.
            start = self._start if self._loaded else max(self._start, state.step - 1)
            self._row = max(trainer.history.step_count - (state.step - start), 0)
            self._rewind_to = start if self._rewind_to is None else min(start, self._rewind_to)
            self._pending = [entry for entry in self._pending if entry.step <= start]
            self._pending.append(Entry(start, "settings", self._settings))

    def _new_steps(self) -> list[Entry]:
        if self._trainer is None or self._row is None:
            return []
        history = self._trainer.history
        columns, self._row = history.step_columns(self._row), history.step_count
        steps = columns.pop("step")
        rows = np.flatnonzero((steps % self.interval == 0) | (steps == 1))
        return [
            Entry(step, f"step/{name}", value)
            for name, column in columns.items()
            for step, value in zip(steps[rows].tolist(), column[rows].tolist(), strict=True)
            if not math.isnan(value)  # That update had no such log.
        ]
