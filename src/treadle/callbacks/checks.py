"""Validate the `callbacks` argument."""

from collections.abc import Iterable

from torch.optim.lr_scheduler import LRScheduler

from treadle.engine.events import EVENTS, overriding
from treadle.errors import SettingError
from treadle.optim import Schedule, checks
from treadle.protocols import Callback, Transform


def checked_callbacks(callbacks: Callback | Iterable[Callback]) -> list[Callback]:
    """Return `callbacks` as a new list, raising for anything that is not a valid callback."""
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
                "Subclass one of them."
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
    """Raise for a callback that would never be called, because all its hooks are misnamed."""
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
