"""Dispatch events to the callbacks that override them, and to no others."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from treadle.engine.timing import Timing
from treadle.introspection import is_treadles
from treadle.metrics.logs import scalars
from treadle.metrics.loss_meter import Logs, LossMeter
from treadle.process_group import Group
from treadle.protocols import Callback, Stateful, TrainerView, Transform

EVENTS = (
    "before_fit", "before_epoch", "before_step", "after_step", "on_non_finite", "on_log", "on_tick",
    "before_evaluate", "after_batch", "after_evaluate", "after_epoch", "after_checkpoint",
    "after_fit",
)  # fmt: skip
# These lead into training, so a mode that they set is meant for it.
_SET_MODES = ("before_fit", "before_epoch", "before_step")


def overriding(callbacks: Iterable[Any], method: str) -> list[Any]:
    """Return the callbacks or transforms that override `method`."""
    inherited = getattr(Transform, method, NotImplemented)
    return [
        callback
        for callback in callbacks
        if hasattr(callback, method)
        and getattr(getattr(callback, method), "__func__", None) is not inherited
    ]


class Events:
    """The active callbacks, in the order in which they run.

    Attributes:
        count: Calls made so far. While it stands still, no callback has changed anything.
        started: The ids of the callbacks that have had `before_fit`.
        timing: Where the time goes, that of the callbacks included.
        around: Makes a context for each call of a callback of the user's.
        keeping_modes: Makes a context that undoes an `eval()` which the user's code leaves behind.
    """

    def __init__(self, trainer: TrainerView, group: Group | None = None) -> None:
        self._trainer = trainer
        self._group = group or Group()
        self.count = 0
        self.started: set[int] = set()
        self.timing = Timing()
        self.around: Callable[[], AbstractContextManager[Any]] | None = None
        self.keeping_modes: Callable[[], AbstractContextManager[Any]] = nullcontext
        self.use(())

    def use(self, callbacks: Iterable[Callback]) -> None:
        """Replace the active callbacks. One that is listed twice runs once."""
        distinct = {
            id(callback): callback for callback in callbacks if self.runs(callback)
        }.values()
        self.callbacks = sorted(distinct, key=lambda callback: callback.order)
        self.transforms = [item for item in self.callbacks if isinstance(item, Transform)]
        self.listeners = {event: overriding(self.callbacks, event) for event in EVENTS}

    def runs(self, callback: Callback) -> bool:
        """Return whether this rank runs `callback`. A transform is part of every rank's step."""
        elsewhere = self._group.rank and callback.main_process_only
        return not elsewhere or isinstance(callback, Transform)

    def call(self, callback: Callback, event: str, *details: Any) -> None:
        """Call one callback."""
        users = not is_treadles(type(callback))
        if not (users or callback.main_process_only):
            getattr(callback, event)(self._trainer, *details)
            return
        with (
            self._group.alone() if callback.main_process_only else nullcontext(),
            self.keeping_modes() if users and event not in _SET_MODES else nullcontext(),
            self.around() if users and self.around else nullcontext(),
        ):
            getattr(callback, event)(self._trainer, *details)

    def emit(self, event: str, *details: Any) -> None:
        """Call everything that listens to `event`."""
        for callback in self.listeners[event]:
            self._timed(callback, event, *details)

    def emit_step(self, event: str, step: int) -> None:
        """Call the listeners that asked for update number `step`."""
        for callback in self.listeners[event]:
            if step % callback.every == 0:
                self._timed(callback, event)

    def log_all(self, prefix: str, values: Mapping[str, Any]) -> None:
        """Send each value to the loggers."""
        for name, value in values.items() if self.listeners["on_log"] else ():
            self.emit("on_log", prefix + name, value)

    def _timed(self, callback: Callback, event: str, *details: Any) -> None:
        self.count += 1
        before = self.timing.switch(self.timing.activity and "callbacks")
        try:
            self.call(callback, event, *details)
        finally:
            self.timing.switch(before)


class LogBuffer(Stateful):
    """The training logs since loggers were last written to: scalars averaged, histograms pooled."""

    def __init__(self, events: Events) -> None:
        self._events = events
        self._meter = LossMeter()

    def add(self, logs: Logs, weight: float) -> dict[str, float]:
        """Count one update's logs, and give the scalars among them."""
        if self._events.listeners["on_log"]:
            self._meter.add(0.0, weight, False, logs)
        return scalars(logs)

    def write_if_due(self, step: int) -> None:
        """Write, if `step` ends the interval that some logger asked for."""
        if any(c.log_every and step % c.log_every == 0 for c in self._events.listeners["on_log"]):
            self.write()

    def write(self) -> None:
        """Send what has gathered, and start afresh."""
        meter, self._meter = self._meter, LossMeter()
        # The loss is a row's own, whatever a task logs under that name.
        self._events.log_all("train_", {k: v for k, v in meter.everything.items() if k != "loss"})

    def state_dict(self) -> dict[str, Any]:
        return self._meter.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._meter.load_state_dict(state)
