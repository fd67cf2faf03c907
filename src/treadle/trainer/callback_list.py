"""The callbacks in force: the trainer's own, those of the current fit, and gradient clipping."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from treadle.callbacks.checks import checked_callbacks
from treadle.checkpoint.state.callback_names import settings_of
from treadle.engine.events import Events
from treadle.errors import SettingError
from treadle.loggers.logger import Logger
from treadle.protocols import Callback, Transform
from treadle.transforms.clipping import ClipNorm

Callbacks = Callback | Iterable[Callback]


def clipping(clip: float | Transform | None) -> list[Transform]:
    """Return the transform for a `clip` argument, if any."""
    if clip is None:
        return []
    return [clip if isinstance(clip, Transform) else ClipNorm(clip)]


class CallbackList:
    """Keeps `Events` supplied with the callbacks in force."""

    def __init__(self, events: Events, own: list[Callback], clip: list[Transform]) -> None:
        self._events, self._own, self._clip = events, own, clip
        self._for_fit: list[Callback] = []
        self._apply()

    def add(self, callback: Callback) -> bool:
        """Add a callback for good, and return whether this rank now runs it and did not before."""
        new = callback not in self._events.callbacks
        self._own += checked_callbacks([callback])
        self._apply()
        return new and callback in self._events.callbacks

    def find(self, wanted: Callback | type[Callback]) -> list[Callback]:
        """Return this callback, or all of this class. Raise if there is none."""
        listed = self._own + self._for_fit
        found = [
            item
            for item in listed
            if item is wanted or (isinstance(wanted, type) and isinstance(item, wanted))
        ]
        if not found:
            names = [type(item).__name__ for item in listed]
            raise SettingError(f"{wanted!r} is not among the callbacks, which are {names}.")
        return found

    def remove(self, callbacks: list[Callback]) -> None:
        self._own = [item for item in self._own if item not in callbacks]
        self._for_fit = [item for item in self._for_fit if item not in callbacks]
        self._apply()

    def set_clip(self, clip: list[Transform]) -> None:
        self._clip = clip
        self._apply()

    def set_for_fit(self, callbacks: list[Callback]) -> None:
        self._for_fit = callbacks
        self._apply()

    def check_for_fit(self, callbacks: Callbacks) -> list[Callback]:
        """List the callbacks of one fit. Raise for any that the model would need afterwards."""
        listed = checked_callbacks(callbacks)
        for item in listed:
            if isinstance(item, Transform) and item.essential and item not in self._own:
                raise SettingError(
                    f"{type(item).__name__} must also run in evaluate and predict, but fit's "
                    "callbacks last for one call. Pass it to the Trainer: "
                    "td.Trainer(..., callbacks=[...])."
                )
        return listed

    @contextmanager
    def trial(self, callbacks: bool) -> Iterator[None]:
        """Leave out the loggers for a while, and without `callbacks` all but the transforms."""
        own = self._own
        kept = [item for item in own if not isinstance(item, Logger)]
        self._own = [item for item in kept if callbacks or isinstance(item, Transform)]
        self._apply()
        try:
            yield
        finally:
            self._own = own
            self._apply()

    def _apply(self) -> None:
        self._events.use([*self._own, *self._for_fit, *self._clip])
        for callback in self._events.callbacks:
            settings_of(callback)  # Before a fit changes its attributes.
