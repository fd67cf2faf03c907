"""Put back what running a model, or reading data, changes outside the trainer's own state."""

import warnings
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any, Protocol

from torch import nn

from treadle.checkpoint.state.copying import is_lazy
from treadle.checkpoint.state.extra_state import undone
from treadle.data import Batches, is_batched
from treadle.data.samplers import samplers_in
from treadle.data.streams import is_one_shot, parts_of
from treadle.engine.events import overriding
from treadle.engine.parts import Parts
from treadle.errors import DataError, SettingError, TreadleWarning
from treadle.generators import generators_of, move_to, position
from treadle.optim.groups import held_by
from treadle.protocols import Callback, Transform
from treadle.undo import Undo


class Subject(Protocol):
    """The verbs of the trainer that a diagnosis uses."""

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
    """Run a trial that never compiles, that no logger hears of, and that winds `data` back."""
    if is_lazy(parts.model):
        raise SettingError(
            f"The model has lazy layers, whose weights {verb} would make for good. Call the model "
            "on one batch first."
        )
    with ExitStack() as undo:
        for name, each in data.items():
            _keep_data(undo, parts, verb, name, each)
        undo.enter_context(trainer.trial(callbacks=callbacks))
        undo.enter_context(passing_through(parts))
        undo.callback(setattr, parts, "runners", parts.runners)
        parts.runners = replace(parts.runners, setting=False)
        for logger in filter(is_logger, parts.events.callbacks):
            trainer.remove_callback(logger)
        yield


def is_logger(callback: Callback) -> bool:
    """Tell whether a callback takes logs. What it did with them could not be undone."""
    return bool(overriding([callback], "on_log")) and not isinstance(callback, Transform)


@contextmanager
def passing_through(parts: Parts) -> Iterator[None]:
    """Put back the modules' buffers, attributes and gradients, and every random generator."""
    with ExitStack() as undo:
        modules = nn.ModuleList([parts.model, *parts.modes.task.roots.values()])
        undo.enter_context(undone([modules, *early_parts(parts)], parts.device))
        for parameter in {*modules.parameters(), *held_by(parts.optimizer)}:
            undo.callback(setattr, parameter, "grad", parameter.grad)
            parameter.grad = None
        yield


def early_parts(parts: Parts) -> list[Any]:
    """List what runs on the way from a batch to its loss, besides the model."""
    transforms = parts.events.transforms
    tasks = getattr(parts.task, "subtasks", {}).values()
    found = [parts.task, *tasks, *overriding(transforms, "on_batch")]
    found += overriding(transforms, "on_output")
    return found + [m for each in found if isinstance(each, nn.Module) for m in each.children()]


def _keep_data(undo: ExitStack, parts: Parts, verb: str, name: str, data: Any) -> None:
    if is_one_shot(data):
        raise DataError(
            f"`{name}` is a {type(data).__name__}, which can be read only once, so a fit would "
            f"lack the batches that {verb} took. Pass something re-iterable, such as a DataLoader "
            "or list(itertools.islice(batches, 100))."
        )
    if getattr(data, "persistent_workers", False):
        warnings.warn(
            f"`{name}` has persistent workers, whose random draws cannot be put back after {verb}. "
            "If they make any, give the fit a new DataLoader.",
            TreadleWarning,
            stacklevel=6,
        )
    for holder in (data, getattr(data, "dataset", None), getattr(data, "sampler", None)):
        for generator in generators_of(holder).values():
            undo.callback(move_to, generator, position(generator))
    if isinstance(data, Batches) or (isinstance(data, Iterable) and is_batched(data)):
        undo.callback(Undo(samplers_in(parts_of(data))).restore)
        source = parts.open(data, name, "auto")
        undo.callback(source.load_state_dict, source.state_dict())
