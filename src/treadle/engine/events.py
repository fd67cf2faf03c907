"""Call the callbacks that listen to an event, and no others."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch.optim.lr_scheduler import LRScheduler

from treadle.distributed.process_group import Group
from treadle.engine.timing import Timing
from treadle.errors import SettingError
from treadle.optim import Schedule, checks
from treadle.protocols import Callback, TrainerView, Transform

EVENTS = (
    "before_fit", "before_epoch", "before_step", "after_step", "on_non_finite", "on_log", "on_tick",
    "before_evaluate", "after_batch", "after_evaluate", "after_epoch", "after_checkpoint",
    "after_fit",
)  # fmt: skip


def overriding(callbacks: Iterable[Any], method: str) -> list[Any]:
    """Pick the callbacks or transforms that have a `method` of their own."""
    inherited = getattr(Transform, method)
    return [
        callback
        for callback in callbacks
        if hasattr(callback, method)
        and getattr(getattr(callback, method), "__func__", None) is not inherited
    ]


def checked_callbacks(callbacks: Callback | Iterable[Callback]) -> list[Callback]:
    """Give `callbacks` as a new list, refusing anything that is not one."""
    listed = list(callbacks) if isinstance(callbacks, Iterable) else [callbacks]
    for callback in listed:
        if isinstance(callback, type):
            name = callback.__name__
            raise SettingError(f"callbacks holds the class {name}. Pass an instance: {name}().")
        if isinstance(callback, (Schedule, LRScheduler)):
            raise SettingError(
                f"callbacks holds {type(callback).__name__}, which is a schedule. Pass it as "
                "fit(..., schedule=...)."
            )
        if not isinstance(callback, Callback):
            raise SettingError(
                f"callbacks holds {callback!r}, which is no td.Callback or td.Transform. "
                "Derive its class from one of them."
            )
        if not isinstance(callback.every, int) or callback.every < 1:
            raise SettingError(
                f"{type(callback).__name__}.every is {callback.every!r}. Make it a number of "
                "updates, 1 or more."
            )
        if callback.log_every is not None:
            checks.count(f"{type(callback).__name__}.log_every", callback.log_every, low=1)
        _check_event_names(callback)
    return listed


def _check_event_names(callback: Callback) -> None:
    """Refuse a callback that would never be called, since none of its events exists."""
    hooks = [name for name in dir(callback) if name.startswith(("on_", "before_", "after_"))]
    base = Transform if isinstance(callback, Transform) else Callback
    unknown = [n for n in hooks if not hasattr(base, n) and callable(getattr(callback, n))]
    if unknown and not any(overriding([callback], n) for n in hooks if hasattr(base, n)):
        remedy = f"The events are {', '.join(EVENTS)}."
        if hasattr(Transform, unknown[0]):
            remedy = "Derive the class from td.Transform."
        raise SettingError(
            f"{type(callback).__name__}.{unknown[0]} is no event of a td.{base.__name__}, so it "
            f"would never be called. {remedy}"
        )


class Events:
    """The callbacks in force, in the order in which they run.

    Attributes:
        count: Calls made so far. While it stands still, no callback has changed anything.
        timing: Where the time goes, that of the callbacks included.
        around: Makes a context for each call of a callback of the user's.
    """

    def __init__(self, trainer: TrainerView, group: Group | None = None) -> None:
        self._trainer = trainer
        self._group = group or Group()
        self.count = 0
        self.timing = Timing()
        self.around: Callable[[], AbstractContextManager[Any]] | None = None
        self.use(())

    def use(self, callbacks: Iterable[Callback]) -> None:
        """Put these callbacks in force, in place of those before. Each counts once."""
        distinct = {
            id(callback): callback for callback in callbacks if self.runs(callback)
        }.values()
        self.callbacks = sorted(distinct, key=lambda callback: callback.order)
        self.transforms = [item for item in self.callbacks if isinstance(item, Transform)]
        self.listeners = {event: overriding(self.callbacks, event) for event in EVENTS}

    def runs(self, callback: Callback) -> bool:
        """Tell whether this process runs `callback`. A transform is part of every one's step."""
        elsewhere = self._group.rank and callback.main_process_only
        return not elsewhere or isinstance(callback, Transform)

    def tell(self, callback: Callback, event: str, *details: Any) -> None:
        """Call one callback."""
        users = self.around and not type(callback).__module__.startswith("treadle.")
        if not (users or callback.main_process_only):
            getattr(callback, event)(self._trainer, *details)
            return
        with (
            self._group.alone() if callback.main_process_only else nullcontext(),
            self.around() if users and self.around else nullcontext(),
        ):
            getattr(callback, event)(self._trainer, *details)

    def emit(self, event: str, *details: Any) -> None:
        """Call everything that listens to `event`."""
        for callback in self.listeners[event]:
            self._call(callback, event, *details)

    def emit_step(self, event: str, step: int) -> None:
        """Call the listeners that asked for update number `step`."""
        for callback in self.listeners[event]:
            if step % callback.every == 0:
                self._call(callback, event)

    def _call(self, callback: Callback, event: str, *details: Any) -> None:
        self.count += 1
        before = self.timing.switch(self.timing.activity and "callbacks")
        try:
            self.tell(callback, event, *details)
        finally:
            self.timing.switch(before)
