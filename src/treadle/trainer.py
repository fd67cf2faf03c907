"""The verbs."""

import weakref
from collections.abc import Collection, Generator, Iterable, Iterator, Mapping
from contextlib import closing, contextmanager
from numbers import Integral
from typing import Any, Literal

import torch
from torch import nn

from treadle.callbacks.progress import Progress
from treadle.engine import evaluation, snapshot
from treadle.engine.events import Events, checked_callbacks
from treadle.engine.loop import FitSettings, Loop
from treadle.engine.modes import Modes
from treadle.engine.parts import Parts
from treadle.engine.precision import Precision, choose_device, floating_type
from treadle.engine.tiers import CompileSetting
from treadle.errors import DataError, SettingError
from treadle.history import History
from treadle.optim import (
    OneCycle,
    OptimizerSpec,
    ScheduleSpec,
    build_optimizer,
    needs_closure,
    set_base_rate,
)
from treadle.protocols import Callback, Plan, State, Task, Transform
from treadle.randomness import RandomStream, derive_seed
from treadle.tasks.losses import LossFunction
from treadle.tasks.prediction import Predictor
from treadle.tasks.supervised import Supervised
from treadle.transforms.clipping import ClipNorm

BatchSize = int | Literal["auto"] | None
Callbacks = Callback | Iterable[Callback]
UNCHANGED: Any = object()


class Trainer:
    """Trains a model in place.

    Args:
        model: Any `nn.Module`.
        loss: A function or module of `(prediction, target)`. Leave it out for a model whose
            result carries its loss, or with a `task`.
        task: `task(model, batch)` gives the loss, or a `td.Output`.
        optimizer: A name from `torch.optim`, a class, a factory `params -> Optimizer`, a
            `td.Optimizer` recipe or a built optimizer.
        lr: The rate; by default the optimizer's own.
        metrics: Names, torchmetrics objects or functions `(prediction, target)`.
        callbacks: Callbacks and transforms, for every call.
        accumulate: Batches in each update.
        clip: A limit on the global gradient norm, or a transform such as `td.ClipValue`.
        precision: `"fp32"`, `"bf16"` or `"fp16"`.
        compile: `True` for the fastest tier that is right for the model, `False` for eager,
            `"auto"` to compile where the planned work repays it.
        device: Where to train. `"auto"` takes an accelerator if there is one.
        seed: Drives shuffling and every random draw. `None` draws one from torch's generator.

    >>> x = torch.linspace(-1, 1, 64)[:, None]
    >>> trainer = Trainer(nn.Linear(1, 1), nn.MSELoss(), optimizer="sgd", lr=0.5, seed=0)
    >>> history = trainer.fit((x, 3 * x + 1), epochs=50, progress=False)
    >>> trainer.predict(torch.tensor([[2.0]])).round(3)
    array([[7.]], dtype=float32)
    """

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
        seed: int | None = None,
    ) -> None:
        _check_arguments(model, accumulate, compile, seed)
        place = choose_device(device, model)
        model.to(place)
        seed = int(torch.randint(2**31, (), device="cpu") if seed is None else seed)
        self._callbacks = checked_callbacks(callbacks)
        self._visitors: list[Callback] = []  # They serve one call.
        self._clip = _clipping(clip)
        self._parts = Parts(
            model=model,
            task=_task(loss, task, model, place),
            optimizer=build_optimizer(optimizer, model, lr),
            metrics=list(metrics) if isinstance(metrics, Iterator) else metrics,
            accumulate=int(accumulate),
            precision=Precision(precision, model, place),
            compile=compile,
            device=place,
            seed=seed,
            events=Events(self),
            modes=Modes(model),
            random=RandomStream(derive_seed(seed, "training"), place),
        )
        self._check_optimizer(self.optimizer)
        self._parts.metric_set(self._parts.metrics)  # Refuses unknown names now.
        self._loop: Loop | None = None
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

    def fit(
        self,
        train: Any,
        valid: Any = None,
        *,
        epochs: int | None = None,
        steps: int | None = None,
        batch_size: BatchSize = "auto",
        shuffle: bool = True,
        lr: float | None = None,
        schedule: ScheduleSpec = None,
        valid_every: int | None = None,
        callbacks: Callbacks = (),
        progress: bool = True,
        train_metrics: bool = False,
        model_kwargs: Mapping[str, Any] | None = None,
    ) -> History:
        """Train, going on from the present weights, optimizer state and counters.

        Args:
            train: `(inputs, target)` of arrays or DataFrames, a Dataset, a DataLoader, or any
                iterable of batches.
            valid: Data to score after each epoch, in the same forms.
            epochs: Passes over `train`; 1 if `steps` is not given either.
            steps: Updates to make, cycling through `train`.
            batch_size: `"auto"` is 64 and `None` the whole set. Leave it out for batched data.
            shuffle: Whether data that treadle batches takes a new order in each epoch.
            lr: The rate (a schedule's peak) for this call only.
            schedule: A schedule for the rate, or a dict of schedules.
            valid_every: Validate, and add a row to the history, every so many updates in place
                of after each epoch.
            callbacks: Callbacks and transforms for this call only.
            progress: Whether to show a bar and a table.
            train_metrics: Whether to work out the metrics on the training batches too.
            model_kwargs: Keyword arguments for every call of the model (or of your own task).
        """
        settings = FitSettings(
            train, valid, epochs, steps, batch_size, shuffle, lr, schedule, valid_every,
            train_metrics, model_kwargs,
        )  # fmt: skip
        with self._fitting(settings, callbacks, progress) as updates, torch.enable_grad():
            for _ in updates:
                pass
        return self.history

    def steps(
        self,
        train: Any,
        valid: Any = None,
        *,
        epochs: int | None = None,
        steps: int | None = None,
        batch_size: BatchSize = "auto",
        shuffle: bool = True,
        lr: float | None = None,
        schedule: ScheduleSpec = None,
        valid_every: int | None = None,
        callbacks: Callbacks = (),
        progress: bool = True,
        train_metrics: bool = False,
        model_kwargs: Mapping[str, Any] | None = None,
    ) -> Generator[State, None, None]:
        """Train as `fit` does, yielding the state after each update. `break` ends the fit.

        >>> trainer = Trainer(nn.Linear(1, 1), nn.MSELoss())
        >>> data = torch.ones(8, 1), torch.ones(8)
        >>> [state.step for state in trainer.steps(data, steps=3, progress=False)]
        [1, 2, 3]
        """
        settings = FitSettings(
            train, valid, epochs, steps, batch_size, shuffle, lr, schedule, valid_every,
            train_metrics, model_kwargs,
        )  # fmt: skip

        def states() -> Generator[State, None, None]:
            with self._fitting(settings, callbacks, progress) as updates:
                while torch.enable_grad()(next)(updates, False) is None:
                    # The body of the caller's loop has the caller's random generators.
                    self._parts.random.swap()
                    self._paused = reference
                    try:
                        yield self.state
                    finally:
                        self._paused = None
                        self._parts.random.swap()
                    self._running("steps").disturb()

        generator = states()
        reference = weakref.ref(generator)  # A strong one would keep `break` from closing it.
        return generator

    def fit_one_cycle(
        self, train: Any, valid: Any = None, *, pct_start: float = 0.3, **arguments: Any
    ) -> History:
        """Run `fit` under `td.OneCycle(pct_start=pct_start)`, peaking at `lr`."""
        if "schedule" in arguments:
            raise SettingError("fit_one_cycle brings its own schedule. To pass one, call fit.")
        return self.fit(train, valid, schedule=OneCycle(pct_start=pct_start), **arguments)

    def evaluate(
        self,
        data: Any,
        *,
        batch_size: BatchSize = "auto",
        metrics: Any = None,
        model_kwargs: Mapping[str, Any] | None = None,
    ) -> dict[str, float]:
        """Give the loss and the metrics on all of `data`. `metrics` replaces the trainer's."""
        parts = self._parts
        chosen = parts.metric_set(parts.metrics if metrics is None else metrics)
        source = parts.open(data, "data", batch_size)
        return evaluation.evaluate(parts, parts.forward(model_kwargs), source, chosen, "evaluate")

    def predict(
        self,
        data: Any,
        *,
        batch_size: BatchSize = "auto",
        with_targets: bool = False,
        model_kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        """Give the model's output for every sample, in order, as NumPy arrays.

        A tuple is all inputs, while the batches of a Dataset or a loader are split as in `fit`.
        `with_targets` splits a tuple too, and gives `(predictions, targets)`.
        """
        parts = self._parts
        source = parts.open(data, "data", batch_size)
        if source.shuffled and not with_targets:
            raise DataError(
                "`data` is a loader that shuffles, so nobody could tell which prediction is whose. "
                "Pass one with shuffle=False, or its dataset, or ask for with_targets=True."
            )
        forward = parts.forward(model_kwargs)
        predictor = Predictor(forward, isinstance(data, tuple) and not with_targets, with_targets)
        self._predictions += 1  # A model that samples gives new draws in each call.
        seed = derive_seed(parts.seed, "predict", self._predictions)
        predictions, targets = evaluation.predict(parts, forward, source, predictor, seed)
        if with_targets and targets is None:
            raise DataError("with_targets=True, but `data` has no target. Pass (inputs, target).")
        return (predictions, targets) if with_targets else predictions

    def explain(self) -> str:
        """Say which tier the latest fit ran in, and why."""
        return self._explanation if self._loop is None else self._loop.explain()

    def stop(self, reason: str = "stop() was called") -> None:
        """End the fit before its next update. What was trained so far is validated."""
        self._running("stop")
        self._parts.status.stop_reason = str(reason)

    def end_epoch(self) -> None:
        """Pass over the rest of this epoch's batches."""
        self._running("end_epoch").position.ending = True

    def skip_step(self) -> None:
        """In `before_step` or `on_non_finite`: drop this update and go on to the next batch."""
        self._running("skip_step").skipping = True

    def log(self, name: str, value: Any) -> None:
        """Send a value to every callback that has `on_log`."""
        self._parts.events.emit("on_log", name, value)

    def set_lr(self, lr: float) -> None:
        """Set the rate of the next update. The rest of a schedule is scaled to match."""
        if self._loop is None:
            set_base_rate(self.optimizer, lr)
        else:
            self._loop.tuner.set_rate(lr)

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
            new_task = _task(loss, task, self.model, self.device)
        new_clip = self._clip if clip is UNCHANGED else _clipping(clip)
        if optimizer is not UNCHANGED:
            parts.optimizer = self._check_optimizer(build_optimizer(optimizer, self.model, lr))
        elif lr is not None:
            self.set_lr(lr)
        parts.task, self._clip = new_task, new_clip
        self._use_callbacks()

    def reset_optimizer(self) -> None:
        """Between fits, clear the optimizer's state, such as its momenta."""
        self._settle("reset_optimizer")
        self.optimizer.state.clear()
        if isinstance(self.optimizer, torch.optim.Adagrad):  # It makes its state when it is built.
            groups = self.optimizer.param_groups
            self.optimizer.state.update(
                torch.optim.Adagrad(groups, **self.optimizer.defaults).state
            )

    def add_callback(self, callback: Callback) -> None:
        """Add a callback or a transform. During a fit, a callback gets its `before_fit` at once."""
        if isinstance(callback, Transform):
            self._settle("Adding a transform")
        new = callback not in self.callbacks
        self._callbacks += checked_callbacks([callback])
        self._use_callbacks()
        if self._loop is not None and new:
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

        The parts are `model`, `task`, `optimizer`, `transforms`, `precision`, `modes`, `status`,
        `random`, `history`, `callbacks` and, during a fit, `fit`.
        """
        return snapshot.collect(self._parts, self._loop, parts)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Load whichever parts `state` has."""
        snapshot.restore(self._parts, self._loop, state)

    @contextmanager
    def _fitting(
        self, settings: FitSettings, callbacks: Callbacks, progress: bool
    ) -> Iterator[Generator[None, None, None]]:
        self._settle("Another fit")
        visitors = checked_callbacks(callbacks) + ([Progress()] if progress else [])
        loop = self._loop = Loop(self._parts, settings, self)
        self._visitors = visitors
        try:
            self._use_callbacks()
            with closing(loop.run()) as updates:
                yield updates
        finally:
            self._explanation = loop.explain()
            self._loop, self._visitors = None, []
            self._use_callbacks()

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

    def _check_optimizer(self, optimizer: torch.optim.Optimizer) -> torch.optim.Optimizer:
        if needs_closure(optimizer) and self._parts.precision.scale is not None:
            raise SettingError(
                f"{type(optimizer).__name__} cannot work with precision='fp16': its line search "
                "cannot pass over an overflow. Use 'fp32' or 'bf16'."
            )
        return optimizer


def _check_arguments(model: Any, accumulate: Any, compile: Any, seed: Any) -> None:
    if not isinstance(model, nn.Module):
        raise SettingError(f"model must be an instance of nn.Module, but is {model!r:.80}.")
    if isinstance(accumulate, bool) or not isinstance(accumulate, Integral) or int(accumulate) < 1:
        raise SettingError(f"accumulate={accumulate!r} must be a whole number, 1 or more.")
    if not isinstance(compile, bool) and compile != "auto":
        raise SettingError(f"compile={compile!r} is unknown. Pass True, False or 'auto'.")
    if seed is not None and not isinstance(seed, Integral):
        raise SettingError(f"seed={seed!r} must be a whole number, or None.")


def _task(loss: Any, task: Task | None, model: nn.Module, device: torch.device) -> Task:
    if loss is not None and task is not None:
        raise SettingError("Both loss and task are given. A task works out its own loss: pass one.")
    if task is None:
        task = loss if isinstance(loss, Supervised) else Supervised(loss)
    if isinstance(task, type) or not callable(task):
        raise SettingError(f"task={task!r} must be a function or object: task(model, batch).")
    if isinstance(task, Supervised):
        task.to(device, floating_type(model))
    elif isinstance(task, nn.Module):
        task.to(device)
    return task


def _clipping(clip: float | Transform | None) -> list[Transform]:
    if clip is None:
        return []
    return [clip if isinstance(clip, Transform) else ClipNorm(clip)]
