"""The verbs."""

import weakref
from collections.abc import Collection, Generator, Iterable, Iterator, Mapping
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, Literal, Self

import torch
from torch import nn

from treadle.arguments import (
    build_task,
    check_arguments,
    check_optimizer,
    check_order,
    checked_visitors,
    clipping,
)
from treadle.callbacks.progress import Progress
from treadle.engine import evaluation, snapshot
from treadle.engine.combined import optimizer_for
from treadle.engine.events import Events, checked_callbacks
from treadle.engine.fit import FitSettings
from treadle.engine.loop import Loop
from treadle.engine.modes import Modes
from treadle.engine.parts import Parts
from treadle.engine.precision import Precision, choose_device
from treadle.engine.tiers import CompileSetting
from treadle.errors import DataError, SettingError
from treadle.history import History
from treadle.optim import (
    OneCycle,
    OptimizerSpec,
    ScheduleSpec,
    set_base_rate,
)
from treadle.optim.groups import Layers
from treadle.protocols import Callback, Plan, State, Task, Transform
from treadle.randomness import RandomStream, derive_seed
from treadle.runs.files import PathLike
from treadle.runs.run import Run
from treadle.runs.stored import StoredRun
from treadle.runs.weights import LoadReport
from treadle.saving import files
from treadle.saving.keeper import RunKeeper
from treadle.saving.rebuilding import stored_arguments
from treadle.saving.store import Place, Store
from treadle.tasks.losses import LossFunction
from treadle.tasks.prediction import Predictor
from treadle.transfer import freezing, stages
from treadle.transfer.names import Patterns
from treadle.transfer.reuse import FEATURE_MEMORY, FeatureReuse, ReuseSetting, reuse_for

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
        run: A folder, or a `td.Run`, for history and checkpoints. Without it nothing is written.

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
        run: Run | PathLike | None = None,
    ) -> None:
        check_arguments(model, accumulate, compile, seed)
        keeper = None if run is None else RunKeeper(run)
        place = choose_device(device, model)
        model.to(place)
        if seed is None:
            # A resume draws too, so that the script's later draws are as they first were.
            drawn = int(torch.randint(2**31, (), device="cpu"))
            seed = drawn if keeper is None or keeper.seed is None else keeper.seed
        seed = int(seed)
        self._callbacks = checked_callbacks(callbacks)
        self._visitors: list[Callback] = []  # They serve one call.
        self._clip = clipping(clip)
        task = build_task(loss, task, model, place)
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
            events=Events(self),
            modes=Modes(model),
            random=RandomStream(derive_seed(seed, "training"), place),
        )
        check_optimizer(self.optimizer, self._parts.precision)
        self._parts.metric_set(self._parts.metrics)  # Refuses unknown names now.
        self._store = Store(self._parts, keeper)
        self._loop: Loop | None = None
        self._reuse: FeatureReuse | None = None
        self._paused: weakref.ref[Generator[State, None, None]] | None = None
        self._explanation = f"no fit has run yet (compile={compile!r})"
        self._predictions = 0
        self._use_callbacks()

    @classmethod
    def from_run(
        cls,
        run: StoredRun | PathLike,
        model: nn.Module,
        loss: LossFunction | None = None,
        *,
        at: str | int = "newest",
        **arguments: Any,
    ) -> Self:
        """Rebuild a trainer from a run's checkpoint, with its history. The run is only read.

        Settings that are torch's or treadle's own come from the run. Pass any others, such as a
        loss of your own or callbacks. The run's checkpoints can be used by name in `at` and `load`.
        """
        stored = run if isinstance(run, StoredRun) else StoredRun(run)
        checkpoint = stored.checkpoint(at)
        trainer = cls(model, **stored_arguments(stored, checkpoint, arguments | {"loss": loss}))
        trainer._store.folder = trainer._store.folder or stored.path
        trainer.load(checkpoint)
        return trainer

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

    @property
    def snapshots(self) -> list[str]:
        """The names of the snapshots, oldest first."""
        return list(self._store.shelf.named)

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
        reuse_features: ReuseSetting = "auto",
        feature_memory: int = FEATURE_MEMORY,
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
            reuse_features: Whether a frozen backbone's features are computed only once. `"auto"`
                does so where the result is the same; `explain()` tells.
            feature_memory: The most bytes that those features may take.
        """
        settings = FitSettings(
            train, valid, epochs, steps, batch_size, shuffle, lr, schedule, valid_every,
            train_metrics, model_kwargs,
        )  # fmt: skip
        fitting = self._fitting(settings, callbacks, progress, reuse_features, feature_memory)
        with fitting as updates, torch.enable_grad():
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
        reuse_features: ReuseSetting = "auto",
        feature_memory: int = FEATURE_MEMORY,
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
            fitting = self._fitting(settings, callbacks, progress, reuse_features, feature_memory)
            with fitting as updates:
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

    def freeze(self, *names: str, except_: Patterns | None = None, eval_mode: bool = True) -> None:
        """Stop parts of the model from training: by default, all but its head.

        Args:
            *names: Modules or parameters, by name or pattern. Without any, everything.
            except_: What is to train. `"head"`, the default where no names are given, is the
                model's `head`, `fc` or `classifier`.
            eval_mode: Whether the frozen modules stay in eval mode during a fit.

        >>> model = nn.ModuleDict({"body": nn.Linear(4, 8), "fc": nn.Linear(8, 2)})
        >>> Trainer(model).freeze()
        >>> [name for name, parameter in model.named_parameters() if parameter.requires_grad]
        ['fc.weight', 'fc.bias']
        """
        freezing.freeze(self.model, self._parts.modes, names, except_, eval_mode)
        self._follow_freezing()

    def unfreeze(self, *names: str) -> None:
        """Let parts of the model train again, by name or pattern: by default, all of it."""
        freezing.unfreeze(self.model, self._parts.modes, names)
        self._follow_freezing()

    def linear_probe(
        self, train: Any, valid: Any = None, *, head: Patterns = "head", **arguments: Any
    ) -> History:
        """Freeze all but `head`, and run `fit_one_cycle`. The rest of the model stays frozen."""
        self._settle("linear_probe")
        self.freeze(except_=head)
        return self.fit_one_cycle(train, valid, **arguments)

    def fine_tune(
        self,
        train: Any,
        valid: Any = None,
        *,
        freeze_epochs: int = 1,
        head: Patterns = "head",
        gradual: int = 0,
        layer_decay: float | None = None,
        layers: Layers | None = None,
        **arguments: Any,
    ) -> History:
        """Run one cycle on the head at `lr`, then one on everything at `lr / 2`. All ends thawed.

        Args:
            freeze_epochs: Epochs on the head alone.
            head: Its name or names, if it has none of the usual ones.
            gradual: Between the two, thaw a layer at a time, with a cycle of so many epochs each.
            layer_decay: Each layer's rate is this multiple of the next layer's.
            layers: For those two: a pattern or a list of patterns for each layer, from input to
                output. By default the layers are found in the model.
            **arguments: Those of `fit_one_cycle`. `epochs` or `steps` is for the last stage.
        """
        self._settle("fine_tune")
        stages.fine_tune(
            self._parts, partial(self.fit_one_cycle, train, valid), arguments, head=head,
            freeze_epochs=freeze_epochs, gradual=gradual, layer_decay=layer_decay, layers=layers,
        )  # fmt: skip
        return self.history

    def evaluate(
        self,
        data: Any,
        *,
        batch_size: BatchSize = "auto",
        metrics: Any = None,
        model_kwargs: Mapping[str, Any] | None = None,
        at: Place | None = None,
        stage: Literal["evaluate", "test"] = "evaluate",
        per_sample: bool = False,
    ) -> dict[str, Any]:
        """Give the loss and the metrics on all of `data`. `metrics` replaces the trainer's.

        `at` uses other weights, and leaves the model's own alone: a snapshot's name, `"initial"`,
        the run's `"best"`, `"newest"` or named checkpoint or its step, a checkpoint, or a path.

        `stage="test"` runs the task's `test` if it has one, and sends the results to the run folder
        and the loggers. `per_sample` adds `"losses"`, an array in input order.
        """
        if stage not in ("evaluate", "test"):
            raise SettingError(f"stage={stage!r} is unknown. Pass 'test', or leave it out.")
        parts = self._parts
        chosen = parts.metric_set(parts.metrics if metrics is None else metrics)
        source = parts.open(data, "data", batch_size)
        if per_sample:
            check_order(source, "loss", "")
        forward = parts.forward(model_kwargs, stage)
        forward.per_sample = per_sample
        with self._store.standing_at(at):
            results = evaluation.evaluate(parts, forward, source, chosen, stage)
        if stage == "test" and self._store.keeper is not None:
            self._store.keeper.record_test(parts, at, results)
        return results

    def predict(
        self,
        data: Any,
        *,
        batch_size: BatchSize = "auto",
        with_targets: bool = False,
        model_kwargs: Mapping[str, Any] | None = None,
        at: Place | None = None,
    ) -> Any:
        """Give the model's output for every sample, in order, as NumPy arrays.

        A tuple is all inputs, while the batches of a Dataset or a loader are split as in `fit`.
        `with_targets` splits a tuple too, and gives `(predictions, targets)`. `at` is as in
        `evaluate`.
        """
        parts = self._parts
        source = parts.open(data, "data", batch_size)
        if not with_targets:
            check_order(source, "prediction", ", or ask for with_targets=True")
        forward = parts.forward(model_kwargs)
        predictor = Predictor(forward, isinstance(data, tuple) and not with_targets, with_targets)
        self._predictions += 1  # A model that samples gives new draws in each call.
        seed = derive_seed(parts.seed, "predict", self._predictions)
        with self._store.standing_at(at):
            predictions, targets = evaluation.predict(parts, forward, source, predictor, seed)
        if with_targets and targets is None:
            raise DataError("with_targets=True, but `data` has no target. Pass (inputs, target).")
        return (predictions, targets) if with_targets else predictions

    def explain(self) -> str:
        """Say which tier the latest fit ran in and why, and if it reused frozen features."""
        if self._loop is None:
            return self._explanation
        return "\n".join(part.explain() for part in (self._loop, self._reuse) if part)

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
            new_task = build_task(loss, task, self.model, self.device)
        new_clip = self._clip if clip is UNCHANGED else clipping(clip)
        if optimizer is not UNCHANGED:
            built = optimizer_for(new_task, optimizer, self.model, lr)
            check_optimizer(built, parts.precision)
            parts.optimizer = built
        elif lr is not None:
            self.set_lr(lr)
        parts.task, self._clip = new_task, new_clip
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

    def snapshot(self, name: str | None = None) -> str:
        """Copy the whole state into memory, and give the copy's name: by default `"step-N"`.

        >>> trainer = Trainer(nn.Linear(1, 1), nn.MSELoss())
        >>> data = torch.ones(8, 1), torch.ones(8)
        >>> _ = trainer.fit(data, steps=2, progress=False), trainer.snapshot("early")
        >>> _ = trainer.fit(data, steps=3, progress=False), trainer.reset("early")
        >>> trainer.state.step
        2
        """
        name = f"step-{self.state.step}" if name is None else name
        self._store.shelf.add(name, self._loop)
        return name

    def drop_snapshot(self, name: str) -> None:
        """Free a snapshot's memory."""
        self._store.shelf.get(name)
        self._store.shelf.named.pop(name, None)

    def reset(self, to: str = "initial", *, keep_snapshots: bool = True) -> None:
        """Go back to a snapshot, or to before the first fit: callbacks and history too."""
        self._settle("reset")
        self._store.reset(to, keep_snapshots)

    @contextmanager
    def trial(self, *, callbacks: bool = True) -> Iterator[None]:
        """Undo, on leaving, all training done inside. Nothing of it reaches the run folder.

        With `callbacks=False` the trainer's callbacks sit it out, while its transforms stay.
        """
        self._settle("trial")
        own, explanation, predictions = self._callbacks, self._explanation, self._predictions
        with self._store.trial():
            self._callbacks = [item for item in own if callbacks or isinstance(item, Transform)]
            self._use_callbacks()
            try:
                yield
            finally:
                self._settle("Leaving a trial")
                self._callbacks, self._explanation = own, explanation
                self._predictions = predictions
                self._use_callbacks()

    def checkpoint(self, name: str) -> None:
        """Add a checkpoint to the run, which stays until its name is given to another."""
        if self._store.keeper is None:
            raise SettingError("checkpoint needs a run folder. Pass run=..., or call save(path).")
        self._store.keeper.save(self._parts, name)
        if self._loop is not None:
            self._loop.request_visit()

    def save(self, path: PathLike, *, optimizer: bool = True) -> Path:
        """Write the whole state as a checkpoint folder, or as one file if `path` ends in `.pt`.

        A path that ends in `.safetensors` gets the weights alone.
        """
        return files.save(self._parts, self._loop, path, optimizer)

    def load(self, path: Place, *, optimizer: bool = True, strict: bool = True) -> LoadReport:
        """Load what `save` wrote, a checkpoint, a run or a weights file: all of it, or nothing.

        Another loop's `.pt` file gives its optimizer state and epoch too. Where no optimizer state
        is loaded, the present one is cleared. With `strict=False`, a file from a model that differs
        gives the weights that match, and nothing else.
        """
        self._settle("load")
        return self._store.load(path, optimizer, strict)

    def state_dict(self, parts: Collection[str] | None = None) -> dict[str, Any]:
        """Give the whole state, or some parts of it. Tensors are live: copy them to keep them.

        The parts are `model`, `task`, `optimizer`, `transforms`, `precision`, `modes`, `status`,
        `random`, `history`, `callbacks` and, during a fit, `fit`.
        """
        return snapshot.collect(self._parts, self._loop, parts)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Load whichever parts `state` has."""
        if self._loop is None:
            self._store.shelf.keep_initial()
        snapshot.restore(self._parts, self._loop, state)

    @contextmanager
    def _fitting(
        self,
        settings: FitSettings,
        callbacks: Callbacks,
        progress: bool,
        reuse_features: ReuseSetting,
        feature_memory: int,
    ) -> Iterator[Generator[None, None, None]]:
        self._settle("Another fit")
        visitors = checked_visitors(callbacks, self._callbacks) + ([Progress()] if progress else [])
        loop = Loop(self._parts, settings, self, self._store.attendant())
        self._reuse = reuse = reuse_for(loop, reuse_features, feature_memory)
        self._loop, self._visitors = loop, visitors + ([reuse] if reuse else [])
        try:
            self._use_callbacks()
            with closing(loop.run()) as updates:
                yield updates
        finally:
            self._explanation = self.explain()
            self._loop, self._reuse, self._visitors = None, None, []
            self._use_callbacks()

    def _follow_freezing(self) -> None:
        if self._loop is not None and self.model.training:
            self._parts.modes.apply()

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
