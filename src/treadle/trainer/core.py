"""What a trainer is made of, and the controls that a callback has."""

import threading
import weakref
from collections.abc import Callable, Collection, Generator, Iterable, Iterator
from functools import wraps
from typing import Any, TypeVar, cast

import torch
from torch import nn

from treadle.checkpoint.resume.checkpointer import RunCheckpointer
from treadle.checkpoint.run import Run
from treadle.checkpoint.state import trainer_state
from treadle.checkpoint.storage.files import PathLike
from treadle.checkpoint.store import Store
from treadle.compile.tiers import CompileSetting
from treadle.distributed.options import ParallelSetting, options_for
from treadle.distributed.process_group import Group, join
from treadle.distributed.strategies import lay_out
from treadle.engine.events import Events, checked_callbacks
from treadle.engine.loop import Loop
from treadle.engine.parts import Parts
from treadle.engine.precision import Precision, choose_device
from treadle.errors import SettingError
from treadle.history import History
from treadle.model.modes import TURN, Modes
from treadle.model.sync_param_groups import follow_model
from treadle.model.task_modules import TaskModules
from treadle.multi_optimizer.optimizer import optimizer_for, task_parameters
from treadle.optim import OptimizerSpec, set_base_lr
from treadle.protocols import Callback, Plan, State, Task, Transform
from treadle.randomness import RandomStream, derive_seed
from treadle.tasks.any_loss import LossFunction
from treadle.trainer.arguments import (
    build_task,
    check_arguments,
    check_optimizer,
    clipping,
    warn_of_unregistered,
)
from treadle.transfer.reuse import FeatureReuse

Callbacks = Callback | Iterable[Callback]
UNCHANGED: Any = object()
Verb = TypeVar("Verb", bound=Callable[..., Any])


def exclusive(verb: Verb) -> Verb:
    """Have threads take turns at a trainer's method, and refuse it beside another one's fit."""

    @wraps(verb)
    def in_turn(self: "Core", *arguments: Any, **keywords: Any) -> Any:
        with TURN.lock:
            if self._parts.modes.fitting not in (None, threading.get_ident()) and not self._paused:
                raise SettingError(
                    f"`{verb.__name__}` would disturb the fit that another thread is running. Call "
                    "it from a callback, or use a second trainer with a copy of the model."
                )
            return verb(self, *arguments, **keywords)

    return cast(Verb, in_turn)


class Core:
    """The parts of a trainer, its callbacks, and the controls of a fit in progress."""

    def __init__(
        self,
        model: nn.Module,
        loss: LossFunction | None = None,
        *,
        task: Task | None = None,
        optimizer: OptimizerSpec = "adamw",
        lr: float | None = None,
        metrics: Any = (),
        callbacks: Callbacks = (),
        accumulate: int = 1,
        clip: float | Transform | None = None,
        precision: str = "fp32",
        compile: CompileSetting = "auto",
        device: str | torch.device = "auto",
        parallel: ParallelSetting = "auto",
        seed: int | None = None,
        run: Run | PathLike | None = None,
    ) -> None:
        check_arguments(model, accumulate, compile, seed)
        checkpointer = None if run is None else RunCheckpointer(run)
        options = options_for(parallel)
        group = Group() if parallel is False else join(options.timeout)
        self._processes = group.world_size
        place = choose_device(device, model)
        if group.world_size > 1 and place.index == 0 and device == "auto":
            place = choose_device(place.type, model)  # Each process has an accelerator of its own.
        if seed is None:
            # A resume draws too, so that the script's later draws are as they first were.
            drawn = int(torch.randint(2**31, (), device="cpu"))
            seed = drawn if checkpointer is None or checkpointer.seed is None else checkpointer.seed
        seed = group.all_gather(int(seed))[0]
        self._callbacks = checked_callbacks(callbacks)
        self._visitors: list[Callback] = []  # They serve one call.
        self._clip = clipping(clip)
        task = build_task(loss, task, model, place)
        _place_modules(task, model, place)
        layout = lay_out(model, options, group, place, task, optimizer)
        self._parts = Parts(
            model=model,
            task=task,
            optimizer=optimizer_for(task, optimizer, model, lr),
            metrics=list(metrics) if isinstance(metrics, Iterator) else metrics,
            accumulate=int(accumulate),
            precision=Precision(precision, model, place),
            compile=compile,
            device=place,
            seed=seed,
            events=Events(self, group),
            modes=Modes(model),
            random=RandomStream(group.rank_seed(derive_seed(seed, "training")), place),
            layout=layout,
        )
        self._given_optimizer = isinstance(optimizer, torch.optim.Optimizer)
        self._parts.modes.follow(task, self.optimizer)
        layout.check(task, self.optimizer)
        check_optimizer(self.optimizer, self._parts.precision)
        warn_of_unregistered(model, self.optimizer)
        self._parts.metric_set(self._parts.metrics)  # Refuses unknown names now.
        self._store = Store(self._parts, checkpointer)
        self._loop: Loop | None = None
        self._reuse: FeatureReuse | None = None
        self._paused: weakref.ref[Generator[State, None, None]] | None = None
        self._explanation = f"no fit has run yet (compile={compile!r})"
        self._predictions = 0
        self._use_callbacks()

    @property
    def model(self) -> nn.Module:
        """The model that was given."""
        return self._parts.model

    @property
    def optimizer(self) -> torch.optim.Optimizer:
        """The optimizer in use."""
        return self._parts.optimizer

    @property
    def device(self) -> torch.device:
        """Where the model is."""
        return self._parts.device

    @property
    def rank(self) -> int:
        """This process's number. Number 0 prints and writes."""
        return self._parts.layout.group.rank

    @property
    def processes(self) -> int:
        """How many processes train the model."""
        return self._processes

    @property
    def seed(self) -> int:
        """The seed that was given, or drawn."""
        return self._parts.seed

    @property
    def history(self) -> History:
        """The record of every fit so far."""
        return self._parts.history

    @property
    def state(self) -> State:
        """Where training stands now. Read-only."""
        return self._parts.status.view()

    @property
    def plan(self) -> Plan:
        """What the fit in progress sets out to do."""
        return self._running("plan").plan

    @property
    def callbacks(self) -> tuple[Callback, ...]:
        """The callbacks and transforms in force, in the order in which they run."""
        return tuple(self._parts.events.callbacks)

    def explain(self) -> str:
        """Say which tier the latest fit ran in and why, and if it reused frozen features."""
        if self._loop is None:
            return self._explanation
        return "\n".join(part.explain() for part in (self._loop, self._reuse) if part)

    def stop(self, reason: str = "stop() was called") -> None:
        """End the fit before its next update. What was trained so far is validated."""
        self._running("stop").agreement.stop(str(reason))

    def end_epoch(self) -> None:
        """Pass over the rest of this epoch's batches."""
        self._running("end_epoch").agreement.end_epoch()

    def skip_step(self) -> None:
        """In `before_step` or `on_non_finite`: drop this update and go on to the next batch."""
        self._running("skip_step").skipping = True

    def log(self, name: str, value: Any) -> None:
        """Send a value to every callback that has `on_log`."""
        self._parts.events.emit("on_log", name, value)

    def set_lr(self, lr: float) -> None:
        """Set the rate of the next update. The rest of a schedule is scaled to match."""
        if self._loop is None:
            set_base_lr(self.optimizer, lr)
        else:
            self._loop.schedulers.set_lr(lr)

    def configure(
        self,
        *,
        optimizer: OptimizerSpec = UNCHANGED,
        lr: float | None = None,
        loss: LossFunction | None = None,
        task: Task | None = None,
        clip: float | Transform | None = UNCHANGED,
    ) -> None:
        """Between fits, replace what is named. Weights, counters and history stay.

        A new optimizer starts with no state, at `lr` or else at its own rate.
        """
        self._settle("configure")
        parts = self._parts
        new_task = parts.task
        if loss is not None or task is not None:
            new_task = build_task(loss, task, self.model, self.device)
            _place_modules(new_task, self.model, self.device)
        new_clip = self._clip if clip is UNCHANGED else clipping(clip)
        if optimizer is not UNCHANGED:
            built = optimizer_for(new_task, optimizer, self.model, lr)
            check_optimizer(built, parts.precision)
            parts.optimizer, parts.known = built, dict(self.model.named_parameters())
            self._given_optimizer = built is optimizer
        else:
            old, new = (task_parameters(each, self.model) for each in (parts.task, new_task))
            if (old or new) and not self._given_optimizer:
                follow_model(parts.optimizer, parts.known | old, parts.known | new)
            if lr is not None:
                self.set_lr(lr)
        parts.task, self._clip = new_task, new_clip
        parts.modes.follow(parts.task, parts.optimizer)
        self._use_callbacks()

    def reset_optimizer(self) -> None:
        """Between fits, clear the optimizer's state, such as its momenta."""
        self._settle("reset_optimizer")
        self._parts.clear_optimizer()

    def add_callback(self, callback: Callback) -> None:
        """Add a callback or a transform. During a fit, a callback gets its `before_fit` at once."""
        if isinstance(callback, Transform):
            self._settle("Adding a transform")
        new = callback not in self.callbacks
        self._callbacks += checked_callbacks([callback])
        self._use_callbacks()
        if self._loop is not None and new and callback in self.callbacks:
            self._loop.admit(callback)

    def remove_callback(self, callback: Callback | type[Callback]) -> None:
        """Remove a callback or a transform, or all those of a class."""
        gone = [
            item
            for item in self._callbacks + self._visitors
            if item is callback or (isinstance(callback, type) and isinstance(item, callback))
        ]
        if not gone:
            names = [type(item).__name__ for item in self._callbacks + self._visitors]
            raise SettingError(f"{callback!r} is not among the callbacks, which are {names}.")
        if any(isinstance(item, Transform) for item in gone):
            self._settle("Removing a transform")
        self._callbacks = [item for item in self._callbacks if item not in gone]
        self._visitors = [item for item in self._visitors if item not in gone]
        self._use_callbacks()

    def state_dict(self, parts: Collection[str] | None = None) -> dict[str, Any]:
        """Give the whole state, or some parts of it. Tensors are live: copy them to keep them.

        The parts are `model`, `unlisted` (its non-persistent buffers and its generators),
        `attributes` (Scalars and plain attributes that fits have changed), `task`, `optimizer`,
        `transforms`, `precision`, `modes`, `status`, `random`, `history`, `timing`, `callbacks`
        and, during a fit, `fit`.
        """
        return trainer_state.collect(self._parts, self._loop, parts)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Load whichever parts `state` has."""
        if self._loop is None:
            self._store.shelf.keep_initial()
        trainer_state.restore(self._parts, self._loop, state)

    def _use_callbacks(self) -> None:
        self._parts.events.use([*self._callbacks, *self._visitors, *self._clip])

    def _running(self, verb: str) -> Loop:
        if self._loop is None:
            raise SettingError(f"`{verb}` is for use during a fit, from a callback or in steps().")
        return self._loop

    def _settle(self, action: str) -> None:
        """Make sure that no fit is in progress, ending a `steps()` that was left unfinished."""
        if self._paused is not None and (generator := self._paused()) is not None:
            generator.close()
        if self._loop is not None:
            raise SettingError(f"{action} is not possible during a fit. Do it between fits.")


def _place_modules(task: Task, model: nn.Module, device: torch.device) -> None:
    """Move the task's modules to the device, unless they were put on another accelerator."""
    for module in TaskModules(task, model).roots.values():
        if all(tensor.is_cpu for tensor in (*module.parameters(), *module.buffers())):
            module.to(device)
