"""The `Trainer`: thin verbs over the other packages."""

import threading
import weakref
from collections.abc import Callable, Collection, Generator, Iterable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from functools import partial, wraps
from pathlib import Path
from typing import Any, Literal, Self, TypeVar, cast

import torch
from torch import Tensor, nn

from treadle.callbacks.checks import checked_callbacks
from treadle.callbacks.progress import Progress
from treadle.checkpoint import save_load
from treadle.checkpoint.files import PathLike
from treadle.checkpoint.resume.checkpointer import RunCheckpointer
from treadle.checkpoint.resume.description import describe_fit
from treadle.checkpoint.resume.from_run import stored_arguments
from treadle.checkpoint.state import trainer_state
from treadle.checkpoint.state.attributes import Changes
from treadle.checkpoint.storage.reader import StoredRun
from treadle.checkpoint.storage.run import Run
from treadle.checkpoint.store import Place, Store
from treadle.checkpoint.weights import LoadReport
from treadle.compile.compiler import Compiler
from treadle.compile.queued import queued
from treadle.data.shard_marks import unmarked
from treadle.diagnose import checkups, inspection, lr_finder, probe_step
from treadle.diagnose.hooks import Choices
from treadle.diagnose.non_finite import non_finite_error
from treadle.distributed.options import ParallelSetting, options_for
from treadle.distributed.process_group import join
from treadle.distributed.strategies import make_strategy
from treadle.engine import evaluation
from treadle.engine.events import Events
from treadle.engine.fit import FitSettings
from treadle.engine.loop import Loop
from treadle.engine.parts import Parts
from treadle.engine.precision import Precision, choose_device
from treadle.engine.runner import CompileSetting, StepRunner
from treadle.errors import DataError, SettingError
from treadle.history import History
from treadle.loggers.logger import Logger
from treadle.model.modes import TURN, Modes
from treadle.model.sync_param_groups import sync_param_groups
from treadle.model.task_modules import TaskModules
from treadle.multi_optimizer.optimizer import optimizer_for
from treadle.multi_optimizer.runner import check_phases, runner_for
from treadle.optim import OneCycle, OptimizerSpec, ScheduleSpec, set_base_lr
from treadle.optim.groups import Layers
from treadle.optim.optimizers import clear_state
from treadle.predict.predict import predict
from treadle.predict.predictor import Predictor
from treadle.process_group import Group
from treadle.protocols import Callback, Plan, State, Task, Transform
from treadle.randomness import RandomStream, derive_seed
from treadle.tasks.any_loss import LossFunction
from treadle.trainer.arguments import (
    build_task,
    check_arguments,
    check_optimizer,
    checked_visitors,
    clipping,
    warn_of_unregistered,
)
from treadle.transfer import freezing, stages
from treadle.transfer.names import Patterns
from treadle.transfer.reuse import FEATURE_MEMORY, FeatureReuse, ReuseSetting, reuse_for

BatchSize = int | Literal["auto"] | None
Callbacks = Callback | Iterable[Callback]
UNCHANGED: Any = object()
Verb = TypeVar("Verb", bound=Callable[..., Any])


def exclusive(verb: Verb) -> Verb:
    """Have threads take turns at a trainer's method, and refuse it beside another one's fit."""

    @wraps(verb)
    def in_turn(self: "Trainer", *arguments: Any, **keywords: Any) -> Any:
        with TURN.lock:
            if self._parts.modes.fitting not in (None, threading.get_ident()) and not self._paused:
                raise SettingError(
                    f"`{verb.__name__}` would disturb the fit that another thread is running. Call "
                    "it from a callback, or use a second trainer with a copy of the model."
                )
            return verb(self, *arguments, **keywords)

    return cast(Verb, in_turn)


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
        parallel: How to use the processes of `torchrun` or `td.launch`: `"auto"` or `"ddp"`,
            `"fsdp"`, a `td.DDP` or a `td.FSDP`. With `False` this process trains alone.
        seed: Drives shuffling and every random draw. `None` draws one from torch's generator.
        run: A folder, or a `td.Run`, for history and checkpoints. Without it nothing is written.

    >>> import torch
    >>> from torch import nn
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
        strategy = make_strategy(model, options, group, place, task, optimizer)
        self._parts = Parts(
            model=model,
            task=task,
            optimizer=optimizer_for(task, optimizer, strategy, lr),
            metrics=list(metrics) if isinstance(metrics, Iterator) else metrics,
            accumulate=int(accumulate),
            precision=Precision(precision, model, place),
            seed=seed,
            events=Events(self, group),
            modes=Modes(model),
            random=RandomStream(group.rank_seed(derive_seed(seed, "training")), place),
            strategy=strategy,
            runners=strategy.runners(Compiler(compile)),
            changes=Changes(),
        )
        self._given_optimizer = isinstance(optimizer, torch.optim.Optimizer)
        self._parts.modes.follow(task, self.optimizer)
        strategy.check(task, self.optimizer)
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
        reuse_features: ReuseSetting = False,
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
                does so where checks show that the result is the same; `explain()` tells.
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
        reuse_features: ReuseSetting = False,
        feature_memory: int = FEATURE_MEMORY,
    ) -> Generator[State, None, None]:
        """Train as `fit` does, yielding the state after each update. `break` ends the fit.

        >>> import torch, treadle as td
        >>> trainer = td.Trainer(torch.nn.Linear(1, 1), torch.nn.MSELoss())
        >>> data = torch.ones(8, 1), torch.ones(8)
        >>> [state.step for state in trainer.steps(data, steps=3, progress=False)]
        [1, 2, 3]
        """
        settings = FitSettings(
            train, valid, epochs, steps, batch_size, shuffle, lr, schedule, valid_every,
            train_metrics, model_kwargs,
        )  # fmt: skip

        def states() -> Generator[State, None, None]:
            # The caller may change anything between updates, so no check can vouch for "auto".
            reuse = False if reuse_features == "auto" else reuse_features
            fitting = self._fitting(settings, callbacks, progress, reuse, feature_memory, True)
            with fitting as updates:
                loop, advance = self._running("steps"), torch.enable_grad()(next)
                thrown = None
                while advance(updates, False) is None:
                    # The body of the caller's loop has the caller's random generators.
                    self._parts.random.swap()
                    self._paused = reference
                    try:
                        yield self.state
                    except GeneratorExit:
                        raise
                    except BaseException as error:  # The caller's `throw` ends the fit unsaved.
                        thrown = error
                    finally:
                        self._paused = None
                        self._parts.random.swap()
                    if thrown is not None:
                        updates.throw(thrown)
                    loop.disturb()
                    loop.control.sync_due = True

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

    @exclusive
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
        with parts.group.together():
            source = parts.shard(data, "data", batch_size, scored=True)
        if per_sample:
            source.require_order("loss", "")
        forward = parts.forward(model_kwargs, stage)
        forward.per_sample = per_sample
        with self._store.weights_from(at):
            results = evaluation.evaluate(parts, forward, source, chosen, stage)
        if stage == "test" and self._store.checkpointer is not None:
            self._store.checkpointer.record_test(parts, at, results)
        return results

    @exclusive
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
        with parts.group.together():
            source = parts.shard(data, "data", batch_size, scored=with_targets)
        if not with_targets:
            source.require_order("prediction", ", or ask for with_targets=True")
        forward = parts.forward(model_kwargs)
        all_inputs = isinstance(unmarked(data), tuple) and not with_targets
        predictor = Predictor(forward, all_inputs, with_targets)
        self._predictions += 1  # A model that samples gives new draws in each call.
        seed = derive_seed(parts.seed, "predict", self._predictions)
        with self._store.weights_from(at):
            predictions, targets = predict(parts, forward, source, predictor, seed)
        if with_targets and targets is None:
            raise DataError("with_targets=True, but `data` has no target. Pass (inputs, target).")
        return (predictions, targets) if with_targets else predictions

    def freeze(self, *names: str, except_: Patterns | None = None, eval_mode: bool = True) -> None:
        """Stop parts of the model from training: by default, all but its head.

        Args:
            *names: Modules or parameters, by name or pattern. Without any, everything.
            except_: What is to train. `"head"`, the default where no names are given, is the
                model's `head`, `fc` or `classifier`.
            eval_mode: Whether the frozen modules stay in eval mode during a fit.

        >>> import treadle as td
        >>> from torch import nn
        >>> model = nn.ModuleDict({"body": nn.Linear(4, 8), "fc": nn.Linear(8, 2)})
        >>> td.Trainer(model).freeze()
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
        """Freeze all but `head`, and run `fit_one_cycle`. The rest of the model stays frozen.

        Here `reuse_features` is `"auto"` by default.
        """
        self._settle("linear_probe")
        self.freeze(except_=head)
        arguments.setdefault("reuse_features", "auto")
        return self.fit_one_cycle(train, valid, **arguments)

    def fine_tune(
        self,
        train: Any,
        valid: Any = None,
        *,
        freeze_epochs: int = 1,
        freeze_steps: int | None = None,
        head: Patterns = "head",
        gradual: int = 0,
        layer_decay: float | None = None,
        layers: Layers | None = None,
        **arguments: Any,
    ) -> History:
        """Run one cycle on the head at `lr`, then one on everything at `lr / 2`.

        All ends thawed, except the base of a model with adapters, which never trains.

        Args:
            freeze_epochs: Epochs on the head alone.
            freeze_steps: Updates on the head alone, in place of that. A stream needs it.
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
            freeze_epochs=freeze_epochs, freeze_steps=freeze_steps, gradual=gradual,
            layer_decay=layer_decay, layers=layers,
        )  # fmt: skip
        return self.history

    def find_lr(
        self,
        train: Any,
        *,
        start: float = 1e-7,
        end: float = 10.0,
        steps: int = 100,
        scale: lr_finder.Scale = "exponential",
        smoothing: float = lr_finder.SMOOTHING,
        divergence: float | None = 4.0,
        batch_size: BatchSize = "auto",
        shuffle: bool = True,
        model_kwargs: Mapping[str, Any] | None = None,
    ) -> lr_finder.RateSweep:
        """Train at rising rates, undo it, and give the losses with a `suggestion` and a `plot()`.

        Args:
            train: As in `fit`. Short data is cycled.
            start: The first rate.
            end: The last rate.
            steps: The updates to make.
            scale: Whether the rate rises by a factor (`"exponential"`) or by a sum (`"linear"`).
            smoothing: The decay of the moving average of the loss.
            divergence: The sweep ends once that average passes this multiple of its best.
        """
        self._settle("find_lr")
        return lr_finder.find_lr(
            self, self._parts, train, start, end, steps, scale, smoothing, divergence,
            batch_size=batch_size, shuffle=shuffle, model_kwargs=model_kwargs,
        )  # fmt: skip

    @exclusive
    def summary(
        self,
        data: Any = None,
        *,
        batch_size: BatchSize = "auto",
        model_kwargs: Mapping[str, Any] | None = None,
    ) -> inspection.Summary:
        """List the layers and what is frozen and, given data, the shapes that they put out."""
        if data is not None:
            self._parts.strategy.require_whole_model("summary with data")
        return inspection.summarise(self, self._parts, data, batch_size, model_kwargs)

    def debug_run(
        self, train: Any, valid: Any = None, *, batches: int = 3, **arguments: Any
    ) -> dict[str, float]:
        """Take a few batches through training, validation and saving, and give their results.

        `arguments` are those of the `fit` that is to be tried out.
        """
        self._settle("debug_run")
        return checkups.debug_run(self, self._parts, train, valid, batches, arguments)

    def profile(
        self, train: Any, valid: Any = None, *, trace: PathLike | None = None, **arguments: Any
    ) -> checkups.Profile:
        """Run `fit(train, valid, **arguments)`, undo it, and say where its time went.

        `trace` names a file for a `torch.profiler` trace, which Perfetto opens.
        """
        self._settle("profile")
        trace = None if self.rank else trace
        return checkups.profile(self, self._parts, train, valid, trace, arguments)

    @exclusive
    def layer_outputs(
        self,
        data: Any,
        layers: Choices = None,
        *,
        batch_size: BatchSize = "auto",
        model_kwargs: Mapping[str, Any] | None = None,
    ) -> dict[str, Any]:
        """Give what the chosen modules put out for every sample, by name, as `predict` would."""
        parts = self._parts
        source = parts.open(data, "data", batch_size)
        source.require_order("output", "")
        forward = parts.forward(model_kwargs)
        with self._store.weights_from(None):
            return inspection.layer_outputs(parts, forward, source, layers, isinstance(data, tuple))

    def probe_step(self) -> dict[str, Tensor]:
        """In `before_step` or `after_step`: run the batch eagerly, and give its gradients by name.

        Hooks on the model fire, whatever the tier. Training is not changed by it.
        """
        self._parts.strategy.require_whole_model("probe_step, which statistics of layers use,")
        return probe_step.probe(self._running("probe_step"))

    @classmethod
    def from_run(
        cls,
        run: PathLike,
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
        stored = StoredRun(run)
        checkpoint = stored.checkpoint(at)
        trainer = cls(model, **stored_arguments(stored, checkpoint, arguments | {"loss": loss}))
        trainer._store.folder = trainer._store.folder or stored.path
        trainer.load(checkpoint)
        return trainer

    @property
    def run_folder(self) -> Path | None:
        """The folder that the run is written to, if there is one."""
        return self._store.checkpointer.run.path if self._store.checkpointer else None

    @property
    def resumed(self) -> bool:
        """Whether the run folder held a run when this trainer was made."""
        return self._store.checkpointer is not None and self._store.checkpointer.seed is not None

    @property
    def settings(self) -> dict[str, Any]:
        """The settings of the fit in progress, in JSON's types. They say nothing of the data."""
        found = describe_fit(self._running("settings"))
        del found["data"]
        return found | {"model": type(self.model).__name__, "frozen": len(found["frozen"])}

    @property
    def snapshots(self) -> list[str]:
        """The names of the snapshots, oldest first."""
        return list(self._store.shelf.named)

    @exclusive
    def snapshot(self, name: str | None = None) -> str:
        """Copy the whole state into memory, and give the copy's name: by default `"step-N"`.

        >>> import torch, treadle as td
        >>> trainer = td.Trainer(torch.nn.Linear(1, 1), torch.nn.MSELoss())
        >>> data = torch.ones(8, 1), torch.ones(8)
        >>> _ = trainer.fit(data, steps=2, progress=False), trainer.snapshot("early")
        >>> _ = trainer.fit(data, steps=3, progress=False), trainer.reset("early")
        >>> trainer.state.step
        2
        """
        name = f"step-{self.state.step}" if name is None else name
        self._follow_model()
        self._store.shelf.add(name, self._loop)
        return name

    def drop_snapshot(self, name: str) -> None:
        """Free a snapshot's memory."""
        self._store.shelf.get(name)
        self._store.shelf.named.pop(name, None)

    @exclusive
    def reset(self, to: str = "initial", *, keep_snapshots: bool = True) -> None:
        """Go back to a snapshot, or to before the first fit: callbacks and history too."""
        self._settle("reset")
        self._follow_model()
        self._store.reset(to, keep_snapshots)

    @contextmanager
    def trial(self, *, callbacks: bool = True) -> Iterator[None]:
        """Undo, on leaving, all training done inside. Nothing of it reaches the run folder.

        With `callbacks=False` the trainer's callbacks sit it out, while its transforms stay.
        Its loggers always sit it out.
        """
        self._settle("trial")
        self._parts.sync_param_groups()
        own, explanation, predictions = self._callbacks, self._explanation, self._predictions
        with self._store.trial():
            heard = [item for item in own if not isinstance(item, Logger)]
            self._callbacks = [item for item in heard if callbacks or isinstance(item, Transform)]
            self._use_callbacks()
            try:
                yield
            finally:
                self._settle("Leaving a trial")
                self._callbacks, self._explanation = own, explanation
                self._predictions = predictions
                self._use_callbacks()

    @exclusive
    def checkpoint(self, name: str) -> None:
        """Add a checkpoint to the run, which stays until its name is given to another."""
        if self._store.checkpointer is None:
            raise SettingError("checkpoint needs a run folder. Pass run=..., or call save(path).")
        self._store.checkpointer.save(self._parts, name)
        if self._loop is not None:
            self._loop.control.checkpoint_due = True

    @exclusive
    def save(self, path: PathLike, *, optimizer: bool = True) -> Path:
        """Write the whole state as a checkpoint folder, or as one file if `path` ends in `.pt`.

        A path that ends in `.safetensors` gets the weights alone.
        """
        self._follow_model()
        return save_load.save(self._parts, self._loop, path, optimizer)

    @exclusive
    def load(self, path: Place, *, optimizer: bool = True, strict: bool = True) -> LoadReport:
        """Load what `save` wrote, a checkpoint, a run or a weights file: all of it, or nothing.

        Another loop's `.pt` file gives its optimizer state and epoch too. Where no optimizer state
        is loaded, the present one is cleared. With `strict=False`, a file from a model that differs
        gives the weights that match, and nothing else.
        """
        self._settle("load")
        self._follow_model()
        return self._store.load(path, optimizer, strict)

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
        return self._parts.group.rank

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
        self._running("stop").control.stop(str(reason))

    def end_epoch(self) -> None:
        """Pass over the rest of this epoch's batches."""
        self._running("end_epoch").control.end_epoch()

    def skip_step(self) -> None:
        """In `before_step` or `on_non_finite`: drop this update and go on to the next batch."""
        self._running("skip_step").control.skipping = True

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
            built = optimizer_for(new_task, optimizer, parts.strategy, lr)
            check_optimizer(built, parts.precision)
            parts.optimizer, parts.known = built, dict(self.model.named_parameters())
            self._given_optimizer = built is optimizer
        else:
            old, new = map(parts.strategy.task_parameters, (parts.task, new_task))
            if (old or new) and not self._given_optimizer:
                sync_param_groups(parts.optimizer, parts.known | old, parts.known | new)
            if lr is not None:
                self.set_lr(lr)
        parts.task, self._clip = new_task, new_clip
        parts.modes.follow(parts.task, parts.optimizer)
        self._use_callbacks()

    def reset_optimizer(self) -> None:
        """Between fits, clear the optimizer's state, such as its momenta."""
        self._settle("reset_optimizer")
        clear_state(self.optimizer)

    def add_callback(self, callback: Callback) -> None:
        """Add a callback or a transform. During a fit, a callback gets its `before_fit` at once."""
        if isinstance(callback, Transform):
            self._settle("Adding a transform")
        new = callback not in self.callbacks
        self._callbacks += checked_callbacks([callback])
        self._use_callbacks()
        if self._loop is not None and new and callback in self.callbacks:
            self._loop.start_callback(callback)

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

    @contextmanager
    def _fitting(
        self,
        settings: FitSettings,
        callbacks: Callbacks,
        progress: bool,
        reuse_features: ReuseSetting,
        feature_memory: int,
        every_result: bool = False,
    ) -> Iterator[Generator[None, None, None]]:
        self._settle("Another fit")
        if torch.is_inference_mode_enabled():
            raise SettingError("A fit cannot run under torch.inference_mode(). Call it outside.")
        with self._parts.group.together():
            self._parts.sync_model()
            check_phases(self._parts)
            visitors = checked_visitors(callbacks, self._callbacks) + (
                [Progress()] if progress else []
            )
            checkpointer = self._store.checkpointer_for_fit()
            build_runner = partial(self._build_runner, every_result=every_result)
            loop = Loop(self._parts, settings, checkpointer, build_runner, non_finite_error)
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

    def _build_runner(self, loop: Loop, every_result: bool) -> StepRunner:
        return queued(loop, runner_for(loop.parts, loop.forward, loop.make_runner), every_result)

    def _follow_freezing(self) -> None:
        if self._loop is not None and self.model.training:
            self._parts.modes.apply()

    def _follow_model(self) -> None:
        """Between fits, have the optimizer hold the layers that the model has now, if it can."""
        if self._loop is None and self._parts.strategy.whole_model:
            with suppress(SettingError):  # The next fit says so.
                self._parts.sync_param_groups()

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
