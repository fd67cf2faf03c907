"""Run a diagnosis so that the model, the trainer and the data end up as they began."""

import warnings
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any, Protocol

from torch import nn

from treadle.checkpoint.state.copying import is_lazy
from treadle.copies import host_copy
from treadle.data import Batches, is_batched
from treadle.data.samplers import samplers_in
from treadle.data.streams import is_one_shot, parts_of
from treadle.data.zipped import loaders_in
from treadle.engine.events import overriding
from treadle.engine.parts import Parts
from treadle.errors import DataError, SettingError, TreadleWarning
from treadle.generators import generators_of
from treadle.optim.groups import held_by
from treadle.protocols import Callback, Transform
from treadle.undo import Undo


class StepUndo(Undo):
    """An `Undo` of the gradients, of `more`, and of all that runs before the optimizer."""

    def __init__(self, parts: Parts, *more: Any) -> None:
        code: list[Any] = [parts.task, *early_transforms(parts)]
        # A `state_dict` may reach what `Undo` cannot. Before a fit, it may not work yet.
        stateful = (each for each in code if parts.status.stage and hasattr(each, "state_dict"))
        self._states = [(each, host_copy(each.state_dict())) for each in stateful]
        modules = nn.ModuleList([parts.model, *parts.modes.task.roots.values()])
        self._gradients = {p: p.grad for p in (*modules.parameters(), *held_by(parts.optimizer))}
        super().__init__([modules, *code, *more], parts.device)

    @contextmanager
    def trial(self) -> Iterator[None]:
        for parameter in self._gradients:  # A backward pass would add to them in place.
            parameter.grad = None
        with super().trial():
            yield

    def restore(self) -> None:
        for each, state in self._states:
            each.load_state_dict(host_copy(state))
        super().restore()
        for parameter, gradient in self._gradients.items():
            parameter.grad = gradient


class Subject(Protocol):
    """The trainer's methods that a diagnosis uses."""

    def trial(self, *, callbacks: bool = ...) -> Any: ...
    def remove_callback(self, callback: Any) -> None: ...
    def explain(self) -> str: ...
    def save(self, path: Any) -> Any: ...
    def load(self, path: Any) -> Any: ...
    @property
    def fit(self) -> Any: ...


@contextmanager
def scratch(
    trainer: Subject, parts: Parts, verb: str, data: dict[str, Any], *, callbacks: bool = False
) -> Iterator[None]:
    """Run a trial without compiling or logging, and then restore the RNG state of `data`."""
    if is_lazy(parts.model):
        raise SettingError(
            f"The model has lazy layers, whose weights {verb} would make for good. Call the model "
            "on one batch first."
        )
    with ExitStack() as undo:
        for name, each in data.items():
            _restore_data_later(undo, parts, verb, name, each)
        undo.enter_context(trainer.trial(callbacks=callbacks))
        undo.enter_context(StepUndo(parts).trial())
        undo.callback(setattr, parts, "runners", parts.runners)
        parts.runners = replace(parts.runners, setting=False)
        for logger in filter(is_logger, parts.events.callbacks):
            trainer.remove_callback(logger)
        yield


def is_logger(callback: Callback) -> bool:
    """Return whether a callback takes logs. What it did with them could not be undone."""
    return bool(overriding([callback], "on_log")) and not isinstance(callback, Transform)


def early_transforms(parts: Parts) -> list[Transform]:
    """Return the transforms that run before the optimizer."""
    hooks = "on_batch", "on_output", "on_gradients"
    return [t for t in parts.events.transforms if any(overriding([t], name) for name in hooks)]


def _restore_data_later(undo: ExitStack, parts: Parts, verb: str, name: str, data: Any) -> None:
    if members := loaders_in(data):
        for member in members.values():
            _restore_data_later(undo, parts, verb, name, member)
        return
    if is_one_shot(data):
        raise DataError(
            f"`{name}` is a {type(data).__name__}, which can be read only once, so a fit would "
            f"lack the batches that {verb} took. Pass something re-iterable, such as a DataLoader "
            "or list(itertools.islice(batches, 100))."
        )
    if getattr(data, "persistent_workers", False):
        warnings.warn(
            f"`{name}` has persistent workers, whose RNG state cannot be restored after {verb}. "
            "If they draw random numbers, give the fit a new DataLoader.",
            TreadleWarning,
            stacklevel=6,
        )
    holders = data, getattr(data, "dataset", None), getattr(data, "sampler", None)
    undo.callback(Undo(map(generators_of, holders)).restore)
    if isinstance(data, Batches) or (isinstance(data, Iterable) and is_batched(data)):
        undo.callback(Undo(samplers_in(parts_of(data))).restore)
        source = parts.open(data, name, "auto")
        undo.callback(source.load_state_dict, source.state_dict())
