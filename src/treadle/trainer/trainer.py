"""The `Trainer`: signatures and docstrings. The work is done in the modules that it calls."""

import threading
from collections.abc import Callable, Collection, Generator, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial, wraps
from pathlib import Path
from typing import Any, Literal, Self, TypeVar, cast

import torch
from torch import Tensor, nn

from treadle.callbacks.checks import checked_callbacks
from treadle.checkpoint import save_load
from treadle.checkpoint.export import FreeLengths
from treadle.checkpoint.files import PathLike
from treadle.checkpoint.resume.checkpointer import RunCheckpointer
from treadle.checkpoint.resume.description import describe_fit
from treadle.checkpoint.resume.from_run import stored_arguments
from treadle.checkpoint.state import trainer_state
from treadle.checkpoint.storage.reader import StoredRun
from treadle.checkpoint.storage.run import Run
from treadle.checkpoint.store import Place, Store
from treadle.checkpoint.weights import LoadReport
from treadle.compile.queued import queued
from treadle.diagnose import batch_size_finder, dry_runs, inspection, lr_finder, probe_step
from treadle.diagnose.hooks import Choices
from treadle.distributed.options import ParallelSetting
from treadle.engine.fit import FitSettings
from treadle.engine.loop import Loop
from treadle.engine.runner import CompileSetting, StepRunner
from treadle.errors import SettingError
from treadle.history import History
from treadle.loggers.images import store_images
from treadle.model.modes import TURN
from treadle.multi_optimizer.runner import runner_for
from treadle.optim import OneCycle, OptimizerSpec, ScheduleSpec, set_base_lr
from treadle.optim.groups import Layers
from treadle.optim.optimizers import clear_state
from treadle.protocols import Callback, Plan, State, Task, Transform
from treadle.randomness import derive_seed
from treadle.tasks.any_loss import LossFunction
from treadle.trainer import build, inference, serving
from treadle.trainer.callback_list import CallbackList, Callbacks, clipping
from treadle.trainer.fitting import FitRequest, Fitter
from treadle.transfer import freezing, stages
from treadle.transfer.names import Patterns
from treadle.transfer.reuse import FEATURE_MEMORY, ReuseSetting
from treadle.transfer.save_pretrained import save_pretrained

BatchSize = int | Literal["auto"] | None
UNCHANGED: Any = object()
Method = TypeVar("Method", bound=Callable[..., Any])


def exclusive(method: Method) -> Method:
    """Run a method under the process-wide lock. Raise if another thread is fitting the model."""

    @wraps(method)
    def locked(self: "Trainer", *arguments: Any, **keywords: Any) -> Any:
        with TURN.lock:
            fitting_thread = self._parts.modes.fitting
            if fitting_thread not in (None, threading.get_ident()) and not self._fitter.paused:
                raise SettingError(
                    f"`{method.__name__}` would disturb the fit that another thread is running. "
                    "Call it from a callback, or use a second trainer with a copy of the model."
                )
            return method(self, *arguments, **keywords)

    return cast(Method, locked)


class Trainer:
    """Trains a model in place.

    Args:
        model: Any `nn.Module`.
        loss: A function or module of `(prediction, target)`. Leave it out for a model whose
            output carries its loss, or with a `task`.
        task: Instead of `loss`: `task(model, batch)`, which returns the loss or a `td.Output`.
        optimizer: A name from `torch.optim`, a class, a factory `params -> Optimizer`, a
            `td.Optimizer` recipe or a built optimizer. A list is several optimizers on one loss.
        lr: The learning rate; by default the optimizer's own.
        metrics: Names such as `"accuracy"`, torchmetrics objects, functions of
            `(prediction, target)` or `td.ModelMetric`s.
        callbacks: Callbacks and transforms, for every call.
        accumulate: Gradient accumulation: the number of batches in each update.
        clip: Gradient clipping: a limit on the global norm, or a transform such as `td.ClipValue`.
        precision: `"fp32"`, or `"bf16"` or `"fp16"` for mixed precision.
        compile: `True` compiles as much of the update as can be verified, `False` runs eagerly,
            and `"auto"` compiles if the planned work repays the compile time.
        device: Where to train. `"auto"` takes an accelerator if there is one.
        parallel: How to use the ranks of `torchrun` or `td.launch`: `"auto"` or `"ddp"`, `"fsdp"`,
            a `td.DDP` or a `td.FSDP`. With `False` this process trains alone.
        seed: Seeds shuffling and every random draw in a call. `None` draws one from torch's RNG.
        run: A folder or a `td.Run`, for the history and checkpoints. Without it nothing is written.

    `device="auto"` is the accelerator that the model is on, else the machine's, else the CPU.
    Batches follow, however they are nested.

    Validation does not change what is trained, unless the model or loss changes its own state in
    eval mode. Each evaluation makes the same random draws, and each `predict` new ones. Your RNG
    state and grad mode are as you left them after each call, and in the body of a `steps()` loop.

    `predict`, `evaluate`, `save`, `load` and snapshots may be called from several threads, but not
    while another thread fits this trainer. They take turns across all trainers, since they swap
    weights, modes and RNG state: for parallel inference, call the model itself. Trainers that fit
    in different threads share the global RNGs. If a model or its data draws from them, seeds and
    resumes are not exact, and gradient caching raises an error.

    >>> import torch, treadle as td
    >>> x = torch.linspace(-1, 1, 64)[:, None]
    >>> trainer = td.Trainer(torch.nn.Linear(1, 1), torch.nn.MSELoss(), optimizer="sgd", lr=0.5)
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
        build.check_arguments(model, accumulate, compile, seed)
        checkpointer = None if run is None else RunCheckpointer(run)
        own_callbacks, clip_transforms = checked_callbacks(callbacks), clipping(clip)
        self._parts = build.build_parts(
            self,
            model,
            loss=loss,
            task=task,
            optimizer=optimizer,
            lr=lr,
            metrics=metrics,
            accumulate=accumulate,
            precision=precision,
            compile=compile,
            device=device,
            parallel=parallel,
            seed=seed,
            resumed_seed=checkpointer.seed if checkpointer else None,
        )
        self._store = Store(self._parts, checkpointer)
        self._callbacks = CallbackList(self._parts.events, own_callbacks, clip_transforms)
        self._fitter = Fitter(self._parts, self._store, self._callbacks, self._build_runner)
        self._world_size = self._parts.group.world_size
        self._given_optimizer = isinstance(optimizer, torch.optim.Optimizer)
        self._predict_calls = 0

    # Training, evaluation and prediction

    def fit(
        self,
        train: Any,
        valid: Any = None,
        *,
        epochs: int | None = None,
        steps: int | None = None,
        batch_size: BatchSize = "auto",
        shuffle: bool = True,
        drop_last: bool = False,
        lr: float | None = None,
        schedule: ScheduleSpec = None,
        valid_every: int | str | None = None,
        callbacks: Callbacks = (),
        progress: bool = True,
        train_metrics: bool = False,
        model_kwargs: Mapping[str, Any] | None = None,
        reuse_features: ReuseSetting = False,
        feature_memory: int = FEATURE_MEMORY,
    ) -> History:
        """Train, continuing from the present weights, optimizer state and counters.

        Args:
            train: `(inputs, target)` of tensors, arrays or DataFrames, a Dataset, a DataLoader, or
                any iterable of batches.
            valid: Validation data, in the same forms or as a `td.ValidationSet`. It is scored after
                each epoch. Several sets are a dict by name, or a list of loaders.
            epochs: The number of passes over `train`; 1 if `steps` is not given either.
            steps: Instead of `epochs`: the number of optimizer updates, cycling through `train`.
            batch_size: `"auto"` is 64 and `None` the whole set. Leave it out for batched data.
            shuffle: Whether data that treadle batches is reshuffled in each epoch.
            drop_last: Whether such training data leaves out an epoch's incomplete last batch.
            lr: The learning rate (a schedule's peak), for this call only.
            schedule: A learning rate schedule such as `td.Cosine()`, or a dict of schedules by
                hyperparameter. By default the learning rate is constant.
            valid_every: Validate, and add a row to the history, every so many updates, or as in
                `"2 epochs"`. By default after each epoch.
            callbacks: Callbacks and transforms, for this call only.
            progress: Whether to show a progress bar and a table.
            train_metrics: Whether to compute the metrics on the training batches too.
            model_kwargs: Keyword arguments for every call of the model, or of your own task.
            reuse_features: Whether a frozen backbone's features are computed only once. `"auto"`
                does so where checks show that the result is the same; see `explain()`.
            feature_memory: The most bytes that those features may take.

        Returns:
            The `td.History` of all fits so far, whose `epochs` and `steps` are DataFrames. The
            model is left in eval mode.

        Raises:
            NonFiniteError: A loss or gradient was NaN or infinite. That update was not applied.

        `batch_size` applies to `valid` too. A fit cannot check a stream or a stateful loader in
        advance, so a fault there shows when its batch arrives. A NaN in evaluation data that spoils
        the loss brings a warning.

        >>> import torch, treadle as td
        >>> x = torch.randn(100, 4)
        >>> train, valid = td.split((x, x.argmax(1)), 0.2)
        >>> model, loss = torch.nn.Linear(4, 4), torch.nn.CrossEntropyLoss()
        >>> trainer = td.Trainer(model, loss, lr=0.01, metrics=["accuracy"])
        >>> history = trainer.fit(train, valid, epochs=3, batch_size=16, progress=False)
        >>> history.epochs["step"].tolist(), len(history.epochs["valid_accuracy"])
        ([5, 10, 15], 3)
        """
        settings = FitSettings(
            train, valid, epochs, steps, batch_size, shuffle, lr, schedule, valid_every,
            train_metrics, model_kwargs, drop_last,
        )  # fmt: skip
        self._fitter.fit(FitRequest(settings, callbacks, progress, reuse_features, feature_memory))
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
        drop_last: bool = False,
        lr: float | None = None,
        schedule: ScheduleSpec = None,
        valid_every: int | str | None = None,
        callbacks: Callbacks = (),
        progress: bool = True,
        train_metrics: bool = False,
        model_kwargs: Mapping[str, Any] | None = None,
        reuse_features: ReuseSetting = False,
        feature_memory: int = FEATURE_MEMORY,
    ) -> Generator[State, None, None]:
        """Train as `fit` does, yielding a `td.State` after each update. `break` ends the fit.

        Args:
            train, valid, epochs, steps, batch_size, shuffle, drop_last, lr, schedule: As in `fit`.
            valid_every, callbacks, progress, train_metrics, model_kwargs: As in `fit`.
            reuse_features, feature_memory: As in `fit`, but `"auto"` reuses nothing.

        `after_fit` runs after a `break`. If you keep the generator in a variable, the fit ends when
        you close it or begin another.

        >>> import torch, treadle as td
        >>> trainer = td.Trainer(torch.nn.Linear(1, 1), torch.nn.MSELoss())
        >>> data = torch.ones(8, 1), torch.ones(8, 1)
        >>> [state.step for state in trainer.steps(data, steps=3, progress=False)]
        [1, 2, 3]
        """
        settings = FitSettings(
            train, valid, epochs, steps, batch_size, shuffle, lr, schedule, valid_every,
            train_metrics, model_kwargs, drop_last,
        )  # fmt: skip
        request = FitRequest(settings, callbacks, progress, reuse_features, feature_memory)
        return self._fitter.steps(request)

    def fit_one_cycle(
        self, train: Any, valid: Any = None, *, pct_start: float = 0.3, **arguments: Any
    ) -> History:
        """Run `fit` under the one-cycle schedule, which peaks at `lr`, and return the history.

        Args:
            train, valid, **arguments: As in `fit`, without `schedule`.
            pct_start: The fraction of the updates during which the learning rate rises.

        >>> import torch, treadle as td
        >>> trainer = td.Trainer(torch.nn.Linear(1, 1), torch.nn.MSELoss())
        >>> data = torch.ones(8, 1), torch.ones(8, 1)
        >>> history = trainer.fit_one_cycle(data, epochs=10, lr=0.1, progress=False)
        >>> history.steps["lr"].round(3).tolist()[:4]
        [0.004, 0.052, 0.1, 0.095]
        """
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
        """Return the loss and the metrics on all of `data`, by name. A matrix is an array.

        Args:
            data: Inputs and targets, in any form that `fit` takes, or several sets: a list of
                loaders or Datasets, a dict of `td.ValidationSet`s, or a dict with the names of sets
                that a fit validated on. Results are then named as in `news/loss`.
            batch_size, model_kwargs: As in `fit`.
            metrics: The metrics to compute instead of the trainer's.
            at: Other weights to use, leaving the model's own alone: a snapshot's name, `"initial"`,
                a checkpoint of the run (`"best"`, `"newest"`, its name or its step), or a path.
            stage: `"test"` runs the task's `test` method if it has one, and sends the results to
                the run folder and the loggers.
            per_sample: Whether to add `"losses"`, an array of each sample's loss in input order.

        `at` brings that moment's evaluation weights and `td.Standardize` statistics; other state is
        the present one. A resuming trainer that has not yet fitted uses the newest checkpoint, with
        a warning, unless `at="initial"`.

        Test results go to loggers as `test_<name>`, and to
        `td.Run.open(path).description["tests"]`. Under a torch loss, a sample's loss is the one
        that it would have as a batch of its own. Under any other, `per_sample` needs `batch_size=1`
        or a task that returns `losses`.

        Here, in validation and in `predict`, `batch_size="auto"` takes larger batches where only
        rounding can differ: for 4,096 or more rows in memory, an `nn.Sequential` of torch's linear,
        activation, dropout and normalization layers, and a torch loss, with no hook, batch
        transform or `after_batch` callback.

        >>> import torch, treadle as td
        >>> trainer = td.Trainer(torch.nn.Linear(1, 1), torch.nn.MSELoss())
        >>> sorted(trainer.evaluate((torch.ones(8, 1), torch.ones(8, 1)), metrics=["mae"]))
        ['loss', 'mae']
        """
        return inference.evaluate(
            self._parts, self._store, data, batch_size, metrics, model_kwargs, at, stage, per_sample
        )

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
        """Return the model's raw output for every sample, in input order, as NumPy arrays.

        Args:
            data: Inputs. A tuple is all inputs, while the batches of a Dataset or a DataLoader are
                split into inputs and target as in `fit`.
            batch_size, model_kwargs: As in `fit`.
            with_targets: Whether to split a tuple too, and return `(predictions, targets)`.
            at: Other weights to use, as in `evaluate`.

        Tuples, lists, dicts and dataclasses keep their structure, and half precision becomes
        float32. Tensors are joined along their batch axis, which in an RNN's state is not the
        first. Sequences that each batch pads to its own length become a list of arrays, padding
        included. Lists with an item for each sample are chained. Anything else comes once for each
        batch.

        If all batches have one size and several axes would fit it, the model is called once more,
        with one more sample, and its state is restored. If that call fails, so does `predict`,
        except that batches of one sample are joined along the first axis. Ready-made batches have
        their samples on the first axis.

        Without `with_targets`, a loader that shuffles, a sampler whose indices ever decrease and
        `in_order=False` are refused, as they are by `evaluate(per_sample=True)`. To choose another
        order, pass `batch_sampler=list(sampler)`.

        >>> import torch, treadle as td
        >>> td.Trainer(torch.nn.Linear(4, 2)).predict(torch.ones(100, 4)).shape
        (100, 2)
        """

        def next_seed() -> int:  # A model that samples makes new draws in each call.
            self._predict_calls += 1
            return derive_seed(self.seed, "predict", self._predict_calls)

        return inference.predict(
            self._parts, self._store, data, batch_size, with_targets, model_kwargs, at, next_seed
        )

    # Fine-tuning

    def freeze(self, *names: str, except_: Patterns | None = None, eval_mode: bool = True) -> None:
        """Stop parts of the model from training: by default, all but its head.

        Args:
            *names: Modules or parameters, by name or pattern. Without any, everything.
            except_: What is to train. `"head"`, the default where no names are given, is the
                model's `head`, `fc` or `classifier`.
            eval_mode: Whether the frozen modules stay in eval mode during a fit.

        Names are whole and start at the model, and one that matches nothing is an error. `"head"`
        is the first child that the model has of `head`, `heads`, `classifier` (with any
        `pre_classifier`), `lm_head`, `qa_outputs`, `score`, `cls` and `fc`; a wrapper with only one
        child that has parameters is looked into. What is not named stays as it is. Like `unfreeze`,
        this also works from a callback.

        A head that is tied to a frozen embedding brings a warning, or an error if it has nothing
        else to train. Name both in `except_` to train both.

        With adapters, a name selects the adapters in that part, or the part itself if it has none.
        The default head is its copy in peft's `modules_to_save`; without one, that is an error. The
        base is whatever is frozen and belongs to no adapter.

        >>> import treadle as td
        >>> from torch import nn
        >>> model = nn.ModuleDict({"body": nn.Linear(4, 8), "fc": nn.Linear(8, 2)})
        >>> td.Trainer(model).freeze()
        >>> [name for name, parameter in model.named_parameters() if parameter.requires_grad]
        ['fc.weight', 'fc.bias']
        """
        freezing.freeze(self.model, self._parts.modes, names, except_, eval_mode)
        self._reapply_modes()

    def unfreeze(self, *names: str) -> None:
        """Let the modules or parameters that match `names` train again: by default, all.

        The base beneath adapters stays frozen, unless a name matches nothing but that base.

        >>> import torch, treadle as td
        >>> model = torch.nn.Linear(1, 1)
        >>> trainer = td.Trainer(model)
        >>> trainer.freeze("weight", "bias")
        >>> trainer.unfreeze("bias")
        >>> model.weight.requires_grad, model.bias.requires_grad
        (False, True)
        """
        freezing.unfreeze(self.model, self._parts.modes, names)
        self._reapply_modes()

    def linear_probe(
        self, train: Any, valid: Any = None, *, head: Patterns = "head", **arguments: Any
    ) -> History:
        """Freeze all but the head, run `fit_one_cycle`, and return the history.

        The rest of the model stays frozen afterwards.

        Args:
            train, valid, **arguments: As in `fit_one_cycle`. `reuse_features` defaults to `"auto"`.
            head: Its name or names, if it is not the model's `head`, `fc` or `classifier`.

        >>> import torch, treadle as td
        >>> model = torch.nn.Sequential(torch.nn.Linear(1, 4), torch.nn.Linear(4, 1))
        >>> trainer = td.Trainer(model, torch.nn.MSELoss())
        >>> _ = trainer.linear_probe((torch.ones(8, 1), torch.ones(8, 1)), head="1", progress=False)
        >>> [layer.weight.requires_grad for layer in model]
        [False, True]
        """
        self._fitter.require_idle("linear_probe")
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
        keep_frozen: Patterns | None = None,
        **arguments: Any,
    ) -> History:
        """Run one cycle on the head at `lr`, then one on everything at `lr / 2`.

        Everything ends unfrozen, except `keep_frozen` and the base of a model with adapters.

        Args:
            train, valid, **arguments: As in `fit_one_cycle`. `epochs` or `steps` is the length of
                the last stage.
            freeze_epochs: Epochs on the head alone.
            freeze_steps: Instead of that: updates on the head alone. A stream needs it.
            head: Its name or names, if it is not the model's `head`, `fc` or `classifier`.
            gradual: Between the two stages, unfreeze a layer at a time, with a cycle of so many
                epochs for each.
            layer_decay: Each layer's learning rate is this multiple of the next layer's.
            layers: For those two: a pattern or a list of patterns for each layer, from input to
                output. By default the layers are found in the model.
            keep_frozen: The parts that never train. If the backbone is partly frozen other than by
                `freeze`, as by a fixed table of positions, you must give it. `[]` trains all.

        Returns:
            The history, with all stages.

        Either stage may have 0 epochs, and with `freeze_epochs=0` the model needs no head. A head
        in the base beneath adapters skips the first stage, unless you name it. Gradual stages go
        from the top, at `lr / 2`. `layer_decay` leaves the head unscaled, and applies to this call
        only. A built optimizer must hold the frozen parameters too, or a warning names them.

        Each stage is a fit of its own: the optimizer state and history continue, callbacks get
        `before_fit`, `stop` ends only that stage, and a run resumes in any of them. `KeepBest`
        spans the stages, while `EarlyStopping` monitors each. A stage that raises leaves the model
        frozen as it then was.

        >>> import torch, treadle as td
        >>> model = torch.nn.Sequential(torch.nn.Linear(1, 4), torch.nn.Linear(4, 1))
        >>> trainer = td.Trainer(model, torch.nn.MSELoss())
        >>> data = torch.ones(8, 1), torch.ones(8, 1)
        >>> len(trainer.fine_tune(data, head="1", epochs=2, progress=False).epochs)
        3
        """
        self._fitter.require_idle("fine_tune")
        stages.fine_tune(
            self._parts, partial(self.fit_one_cycle, train, valid), arguments, head=head,
            freeze_epochs=freeze_epochs, freeze_steps=freeze_steps, gradual=gradual,
            layer_decay=layer_decay, layers=layers, keep_frozen=keep_frozen,
        )  # fmt: skip
        return self.history

    # Diagnosis

    def explain(self) -> str:
        """Return how the latest fit ran: compiled or eager and why, and any reuse of features.

        >>> import torch, treadle as td
        >>> trainer = td.Trainer(torch.nn.Linear(1, 1), torch.nn.MSELoss(), compile=False)
        >>> _ = trainer.fit((torch.ones(8, 1), torch.ones(8, 1)), progress=False)
        >>> trainer.explain()
        'eager: compile=False'
        """
        return self._fitter.explain()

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
        drop_last: bool = False,
        model_kwargs: Mapping[str, Any] | None = None,
    ) -> lr_finder.RateSweep:
        """Run the learning rate finder: train at a rising learning rate, then undo the training.

        Args:
            train, batch_size, shuffle, drop_last, model_kwargs: As in `fit`. Short data is cycled.
            start: The first learning rate.
            end: The last learning rate.
            steps: The number of updates.
            scale: Whether it rises by a factor (`"exponential"`) or by a sum (`"linear"`).
            smoothing: The decay of the moving average of the loss.
            divergence: The sweep ends once that average exceeds this multiple of its best.

        Returns:
            A `td.RateSweep`, with the losses, a `suggestion` and a `plot()`.

        Like the other methods that undo their training, it leaves no trace in the run folder or the
        loggers, and refuses a one-shot iterator and lazy layers that have not run.

        >>> import torch, treadle as td
        >>> trainer = td.Trainer(torch.nn.Linear(1, 1), torch.nn.MSELoss())
        >>> data = torch.ones(8, 1), torch.ones(8, 1)
        >>> 1e-7 < trainer.find_lr(data).suggestion < 10, trainer.state.step
        (True, 0)
        """
        self._fitter.require_idle("find_lr")
        return lr_finder.find_lr(
            self, self._parts, train, start, end, steps, scale, smoothing, divergence,
            batch_size=batch_size, shuffle=shuffle, drop_last=drop_last, model_kwargs=model_kwargs,
        )  # fmt: skip

    def find_batch_size(
        self,
        train: Any,
        *,
        largest: int = 65536,
        memory: int | None = None,
        model_kwargs: Mapping[str, Any] | None = None,
    ) -> int:
        """Return the largest batch size that fits in memory. The trial updates are undone.

        Args:
            train, model_kwargs: As in `fit`, but the data must not be batched already.
            largest: The largest size to try. None above the number of samples is tried.
            memory: On a CPU: the bytes that training may take. By default half of those free.

        It doubles the size until one fails, and then bisects. Each trial is three eager updates
        without validation, so optimizer state, accumulation, precision and transforms count. An
        accelerator must raise no out-of-memory error. On a Linux CPU, `memory` is at most half of
        what is free within any cgroup limit, and a size is tried only if it would be safe were
        memory to grow with its cube. Call it in one process: for DDP, multiply by the world size,
        and leave room for the gradient buckets.

        >>> import torch, treadle as td
        >>> trainer = td.Trainer(torch.nn.Linear(1, 1), torch.nn.MSELoss())
        >>> trainer.find_batch_size((torch.ones(4, 1), torch.ones(4, 1)))
        4
        """
        self._fitter.require_idle("find_batch_size")
        return batch_size_finder.find_batch_size(
            self, self._parts, train, largest, memory, model_kwargs=model_kwargs
        )

    @exclusive
    def summary(
        self,
        data: Any = None,
        *,
        batch_size: BatchSize = "auto",
        model_kwargs: Mapping[str, Any] | None = None,
    ) -> inspection.Summary:
        """Return a table of the layers, their parameter counts and what is frozen.

        Args:
            data: If given, its first batch is run to find each layer's output shape.
            batch_size, model_kwargs: As in `fit`.

        >>> import torch, treadle as td
        >>> trainer = td.Trainer(torch.nn.Linear(1, 1), torch.nn.MSELoss())
        >>> data = torch.ones(8, 1), torch.ones(8, 1)
        >>> "Linear" in str(trainer.summary(data))
        True
        """
        if data is not None:
            self._parts.strategy.require_whole_model("summary with data")
        return inspection.summarise(self, self._parts, data, batch_size, model_kwargs)

    def debug_run(
        self, train: Any, valid: Any = None, *, batches: int = 3, **arguments: Any
    ) -> dict[str, float]:
        """Take a few batches through training, validation and saving, then undo the training.

        Args:
            train, valid, **arguments: Those of the `fit` that is to be tried out.
            batches: The number of updates, and of validation batches.

        Returns:
            The losses and metrics of those batches, by name.

        >>> import torch, treadle as td
        >>> trainer = td.Trainer(torch.nn.Linear(1, 1), torch.nn.MSELoss())
        >>> data = torch.ones(8, 1), torch.ones(8, 1)
        >>> sorted(trainer.debug_run(data, data, epochs=1000)), trainer.state.step
        (['train_loss', 'valid_loss'], 0)
        """
        self._fitter.require_idle("debug_run")
        return dry_runs.debug_run(self, self._parts, train, valid, batches, arguments)

    def profile(
        self, train: Any, valid: Any = None, *, trace: PathLike | None = None, **arguments: Any
    ) -> dry_runs.Profile:
        """Time a fit, then undo it.

        Args:
            train, valid, **arguments: As in `fit`.
            trace: A file for a `torch.profiler` trace, which Perfetto opens.

        Returns:
            The `seconds` spent on data, updates, evaluation and callbacks. It prints as a table.

        Compiling, and everything up to the end of the first update, is given apart as `startup`.

        >>> import torch, treadle as td
        >>> trainer = td.Trainer(torch.nn.Linear(1, 1), torch.nn.MSELoss())
        >>> data = torch.ones(8, 1), torch.ones(8, 1)
        >>> sorted(trainer.profile(data, steps=5).seconds)
        ['callbacks', 'data', 'evaluation', 'step']
        """
        self._fitter.require_idle("profile")
        trace = None if self.rank else trace
        return dry_runs.profile(self, self._parts, train, valid, trace, arguments)

    @exclusive
    def layer_outputs(
        self,
        data: Any,
        layers: Choices = None,
        *,
        batch_size: BatchSize = "auto",
        model_kwargs: Mapping[str, Any] | None = None,
    ) -> dict[str, Any]:
        """Return the outputs of chosen modules for every sample, by module name.

        Args:
            data, batch_size, model_kwargs: As in `predict`.
            layers: The modules, chosen as for `td.Activations`.

        It runs in eval mode, and returns NumPy arrays in input order. Packed sequences come padded.

        >>> import torch, treadle as td
        >>> model = torch.nn.Sequential(torch.nn.Linear(1, 4), torch.nn.Linear(4, 1))
        >>> td.Trainer(model).layer_outputs(torch.ones(8, 1), "0")["0"].shape
        (8, 4)
        """
        parts = self._parts
        source = parts.open(data, "data", batch_size)
        source.require_order("output", "")
        forward = parts.forward(model_kwargs)
        with self._store.weights_from(None):
            return inspection.layer_outputs(parts, forward, source, layers, isinstance(data, tuple))

    def probe_step(self) -> dict[str, Tensor]:
        """In `before_step` or `after_step`: run the batch eagerly, and return gradients by name.

        Hooks on the model fire, even if the update is compiled. Training is not changed by it.

        >>> import torch, treadle as td
        >>> trainer = td.Trainer(torch.nn.Linear(1, 1), torch.nn.MSELoss())
        >>> data = torch.ones(8, 1), torch.ones(8, 1)
        >>> class Probe(td.Callback):
        ...     def before_step(self, trainer):
        ...         print(sorted(trainer.probe_step()))
        >>> _ = trainer.fit(data, callbacks=[Probe()], progress=False)
        ['bias', 'weight']
        """
        self._parts.strategy.require_whole_model("probe_step, which statistics of layers use,")
        return probe_step.probe(self._fitter.running("probe_step"))

    # Saving, loading and going back

    @exclusive
    def save(self, path: PathLike, *, optimizer: bool = True) -> Any:
        """Write the training state, and return the `Path` written, or the URL as it was given.

        Args:
            path: A checkpoint folder, or one file if it ends in `.pt`. A path that ends in
                `.safetensors` gets the weights alone. It may be an fsspec URL.
            optimizer: Whether to include the optimizer state.

        A `.pt` file loads with `weights_only=True`. Under FSDP, it gathers the whole state on rank
        0, while the other two forms hold one whole tensor at a time. A URL is uploaded before this
        returns; if that fails, the error names the local copy, and a checkpoint that was at the URL
        still loads.

        >>> import tempfile, torch, treadle as td
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     td.Trainer(torch.nn.Linear(1, 1)).save(f"{folder}/model.safetensors").name
        'model.safetensors'
        """
        self._adopt_new_layers()
        return save_load.save(self._parts, self._fitter.loop, path, optimizer)

    @exclusive
    def save_pretrained(self, path: PathLike, *, at: Place | None = None) -> Path | str:
        """Write the weights that `evaluate` uses as a Hugging Face folder, and return its path.

        A peft model writes its adapter, for `PeftModel.from_pretrained`, and any other its config
        and weights, for `from_pretrained`. All ranks call it together.

        Args:
            path: The folder, or a URL. Its other files, such as a tokenizer's, stay.
            at: Other weights to write, as in `evaluate`.

        It is an error if a weight trains that the adapter would lack, or if a model and an adapter
        would share a folder. Rank 0 writes. Under FSDP it gathers what is written in host memory:
        for an adapter, only that and the embeddings.

        >>> import tempfile, transformers, treadle as td
        >>> model = transformers.GPT2Model(transformers.GPT2Config(n_layer=1, n_embd=4, n_head=1))
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     sorted(file.name for file in td.Trainer(model).save_pretrained(folder).iterdir())
        ['config.json', 'model.safetensors']
        """
        return save_pretrained(self._parts, self._store, path, at)

    @exclusive
    def export(
        self,
        example: Any,
        path: PathLike,
        *,
        at: Place | None = None,
        free_lengths: FreeLengths = "auto",
        model_kwargs: Mapping[str, Any] | None = None,
    ) -> Path | str:
        """Write a program that returns what `predict` does, and return its path.

        It holds the evaluation weights, such as an EMA, and transforms such as `td.Standardize`.

        Args:
            example: Inputs, as for `predict`. The program takes a batch of them as tensors: a
                tuple's as positional arguments, and a dict's as keyword arguments.
            path, free_lengths: As in `td.export`.
            at, model_kwargs: As in `predict`.

        The program takes floats in the model's dtype, but float64 stays float64 behind
        `td.Standardize`. Under FSDP, load the weights into a plain model first.

        >>> import tempfile, torch, treadle as td
        >>> trainer = td.Trainer(torch.nn.Linear(3, 2), device="cpu")
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     path = trainer.export(torch.ones(4, 3), f"{folder}/model.pt2")
        ...     torch.export.load(path).module()(torch.ones(9, 3)).shape
        torch.Size([9, 2])
        """
        parts, store = self._parts, self._store
        return serving.export(parts, store, example, path, free_lengths, model_kwargs, at)

    @exclusive
    def load(self, path: Place, *, optimizer: bool = True, strict: bool = True) -> LoadReport:
        """Load a saved state or weights. After an error nothing has changed.

        Args:
            path: What `save` wrote, a weights file, a run folder, or a checkpoint as in
                `evaluate(at=...)`. Another loop's `.pt` file brings its optimizer state and epoch.
            optimizer: Whether to load the optimizer state. If none is loaded, it is cleared.
            strict: With `False`, a file from a model that differs brings the weights that match,
                and nothing else.

        Returns:
            The keys that were `loaded`, `missing`, `unexpected` and `mismatched`.

        A checkpoint that was copied out of its run loads with an empty history, unless it needs the
        run's frozen weights. A trainer without the averaging transform gets the averaged weights as
        its model's.

        >>> import tempfile, torch, treadle as td
        >>> first, second = td.Trainer(torch.nn.Linear(1, 1)), td.Trainer(torch.nn.Linear(1, 1))
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     sorted(second.load(first.save(f"{folder}/state.pt")).loaded)
        ['bias', 'weight']
        """
        self._fitter.require_idle("load")
        self._adopt_new_layers()
        return self._store.load(path, optimizer, strict)

    @exclusive
    def checkpoint(self, name: str) -> None:
        """Add a checkpoint called `name` to the run. It is kept until that name is used again.

        During a fit, it is written after the present update.

        >>> import tempfile, torch, treadle as td
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     trainer = td.Trainer(torch.nn.Linear(1, 1), torch.nn.MSELoss(), run=folder)
        ...     _ = trainer.fit((torch.ones(8, 1), torch.ones(8, 1)), progress=False)
        ...     trainer.checkpoint("warm")
        ...     trainer.predict(torch.ones(2, 1), at="warm").shape
        (2, 1)
        """
        if self._store.checkpointer is None:
            raise SettingError("checkpoint needs a run folder. Pass run=..., or call save(path).")
        self._store.checkpointer.save(self._parts, name)
        if self._fitter.loop is not None:
            self._fitter.loop.control.checkpoint_due = True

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
        """Return a trainer rebuilt from a run's checkpoint, with its history. The run is only read.

        Args:
            run: The run's folder or URL. Its checkpoints can then be named in `at` and `load`.
            model: A model of the same architecture, which receives the weights.
            loss, **arguments: As for `Trainer`. Settings that are torch's or treadle's own come
                from the run. Pass any others, such as a loss of your own or callbacks.
            at: The checkpoint: `"newest"`, `"best"`, its name or its step.

        >>> import tempfile, torch, treadle as td
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     trainer = td.Trainer(torch.nn.Linear(1, 1), torch.nn.MSELoss(), run=folder)
        ...     _ = trainer.fit((torch.ones(8, 1), torch.ones(8, 1)), steps=3, progress=False)
        ...     td.Trainer.from_run(folder, torch.nn.Linear(1, 1)).state.step
        3
        """
        stored = StoredRun(run)
        checkpoint = stored.checkpoint(at)
        trainer = cls(model, **stored_arguments(stored, checkpoint, arguments | {"loss": loss}))
        trainer._store.run = trainer._store.run or stored
        trainer.load(checkpoint)
        return trainer

    @exclusive
    def snapshot(self, name: str | None = None) -> str:
        """Copy the training state into memory, and return its `name`: by default `"step-N"`.

        >>> import torch, treadle as td
        >>> trainer = td.Trainer(torch.nn.Linear(1, 1), torch.nn.MSELoss())
        >>> data = torch.ones(8, 1), torch.ones(8, 1)
        >>> _ = trainer.fit(data, steps=2, progress=False)
        >>> trainer.snapshot(), trainer.snapshots
        ('step-2', ['step-2'])
        """
        name = f"step-{self.state.step}" if name is None else name
        self._adopt_new_layers()
        self._store.shelf.add(name, self._fitter.loop)
        return name

    def drop_snapshot(self, name: str) -> None:
        """Free the memory of the snapshot called `name`."""
        self._store.shelf.get(name)  # Raises for an unknown name.
        self._store.shelf.named.pop(name, None)

    @exclusive
    def reset(self, to: str = "initial", *, keep_snapshots: bool = True) -> None:
        """Restore a snapshot: weights, optimizer state, counters, callbacks and history.

        Args:
            to: The snapshot's name. `"initial"` is the state before the first fit.
            keep_snapshots: With `False`, all other snapshots are dropped.

        An optimizer or loss that `configure` set stays. So does an attribute that you set by hand,
        unless a fit changed it as well.

        >>> import torch, treadle as td
        >>> trainer = td.Trainer(torch.nn.Linear(1, 1), torch.nn.MSELoss())
        >>> data = torch.ones(8, 1), torch.ones(8, 1)
        >>> _ = trainer.fit(data, steps=2, progress=False), trainer.snapshot("early")
        >>> _ = trainer.fit(data, steps=3, progress=False), trainer.reset("early")
        >>> trainer.state.step
        2
        """
        self._fitter.require_idle("reset")
        self._adopt_new_layers()
        self._store.reset(to, keep_snapshots)

    @contextmanager
    def trial(self, *, callbacks: bool = True) -> Iterator[None]:
        """Return a context that undoes all training done inside. Nothing reaches the run folder.

        Args:
            callbacks: Whether the trainer's callbacks run. Transforms always do, and loggers never.

        >>> import torch, treadle as td
        >>> trainer = td.Trainer(torch.nn.Linear(1, 1), torch.nn.MSELoss())
        >>> data = torch.ones(8, 1), torch.ones(8, 1)
        >>> with trainer.trial():
        ...     trainer.fit(data, steps=2, progress=False).step_count
        2
        >>> trainer.state.step
        0
        """
        self._fitter.require_idle("trial")
        self._parts.sync_param_groups()
        before = self._fitter.explanation, self._predict_calls
        with self._store.trial(), self._callbacks.trial(callbacks):
            try:
                yield
            finally:
                self._fitter.require_idle("Leaving a trial")
                self._fitter.explanation, self._predict_calls = before

    def state_dict(self, parts: Collection[str] | None = None) -> dict[str, Any]:
        """Return the training state, by part. Its tensors are live: copy them to keep them.

        Args:
            parts: By default all of `model`, `unlisted` (its non-persistent buffers and RNG state),
                `attributes` (Scalars and plain attributes that fits have changed), `task`,
                `optimizer`, `transforms`, `precision`, `modes`, `status`, `random`, `history`,
                `timing`, `callbacks` and, during a fit, `fit`.

        >>> import torch, treadle as td
        >>> list(td.Trainer(torch.nn.Linear(1, 1)).state_dict(["model"])["model"])
        ['weight', 'bias']
        """
        return trainer_state.collect(self._parts, self._fitter.loop, parts)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Load whichever parts `state` has, of those that `state_dict` returns."""
        if self._fitter.loop is None:
            self._store.shelf.keep_initial()
        trainer_state.restore(self._parts, self._fitter.loop, state)

    # Steering a fit, from a callback or the body of a `steps()` loop

    def stop(self, reason: str = "stop() was called") -> None:
        """End the fit before its next update. What was trained so far is validated.

        Args:
            reason: Becomes `state.stop_reason`, and is shown in the run's report.

        >>> import torch, treadle as td
        >>> trainer = td.Trainer(torch.nn.Linear(1, 1), torch.nn.MSELoss())
        >>> data = torch.ones(8, 1), torch.ones(8, 1)
        >>> for state in trainer.steps(data, steps=100, progress=False):
        ...     trainer.stop("good enough")
        >>> trainer.state.step, trainer.state.stop_reason
        (1, 'good enough')
        """
        self._fitter.running("stop").control.stop(str(reason))

    def end_epoch(self) -> None:
        """During a fit: skip the rest of this epoch's batches."""
        self._fitter.running("end_epoch").control.end_epoch()

    def skip_step(self) -> None:
        """In `before_step` or `on_non_finite`: skip this update, and go on to the next batch."""
        self._fitter.running("skip_step").control.skipping = True

    def set_lr(self, lr: float) -> None:
        """Set the learning rate of the next update to `lr`, and scale any schedule to match."""
        if self._fitter.loop is None:
            set_base_lr(self.optimizer, lr)
        else:
            self._fitter.loop.schedulers.set_lr(lr)

    def log(self, name: str, value: Any) -> None:
        """Send a value to the loggers, and to any other callback that has `on_log`.

        A number that is monitored, as by `td.KeepBest("reward", "max")`, also enters the history:
        each row has its mean since the row before, over all ranks.

        Args:
            name: What it is logged as, at the present step.
            value: A number, a string, an image, a matplotlib figure, an array (logged as a
                histogram), or a dict of them. An image is a PIL image, or an array with a channel
                axis and values in `uint8` or from 0 to 1; `td.to_image` converts any other. Images
                and figures also go to the run's report.
        """
        if (folder := self.run_folder) is not None and not self.rank:
            store_images(folder, self._parts.status.step, str(name), value)
        if self._fitter.loop is not None:
            self._fitter.loop.logged.add(name, value)
        self._parts.events.emit("on_log", name, value)

    # Changing the setup

    def configure(
        self,
        *,
        optimizer: OptimizerSpec = UNCHANGED,
        lr: float | None = None,
        loss: LossFunction | None = None,
        task: Task | None = None,
        clip: float | Transform | None = UNCHANGED,
    ) -> None:
        """Between fits, replace some of the trainer's arguments. Weights and history stay.

        Args:
            optimizer: As for `Trainer`. It starts with no state.
            lr: The learning rate. A new optimizer otherwise takes its own default.
            loss, task, clip: As for `Trainer`. `clip=None` turns gradient clipping off.

        >>> import torch, treadle as td
        >>> trainer = td.Trainer(torch.nn.Linear(1, 1), torch.nn.MSELoss())
        >>> trainer.configure(optimizer="sgd", lr=0.1, loss=torch.nn.L1Loss())
        >>> type(trainer.optimizer).__name__
        'SGD'
        """
        self._fitter.require_idle("configure")
        parts, new_task = self._parts, self._parts.task
        if loss is not None or task is not None:
            new_task = build.build_task(loss, task, self.model, self.device)
        new_clip = None if clip is UNCHANGED else clipping(clip)
        if optimizer is not UNCHANGED:
            build.replace_optimizer(parts, new_task, optimizer, lr)
            self._given_optimizer = parts.optimizer is optimizer
        else:
            if not self._given_optimizer:
                build.replace_task_parameters(parts, new_task)
            if lr is not None:
                self.set_lr(lr)
        parts.task = new_task
        parts.modes.follow(parts.task, parts.optimizer)
        if new_clip is not None:
            self._callbacks.set_clip(new_clip)

    def reset_optimizer(self) -> None:
        """Between fits, clear the optimizer's state, such as its momentum buffers."""
        self._fitter.require_idle("reset_optimizer")
        clear_state(self.optimizer)

    def add_callback(self, callback: Callback) -> None:
        """Add a `callback`, or between fits a transform. In a fit, `before_fit` runs at once."""
        if isinstance(callback, Transform):
            self._fitter.require_idle("Adding a transform")
        if self._callbacks.add(callback) and self._fitter.loop is not None:
            self._fitter.loop.start_callback(callback)

    def remove_callback(self, callback: Callback | type[Callback]) -> None:
        """Remove a `callback`, or all those of a class. Transforms can go only between fits."""
        found = self._callbacks.find(callback)
        if any(isinstance(item, Transform) for item in found):
            self._fitter.require_idle("Removing a transform")
        self._callbacks.remove(found)

    # Read-only attributes

    @property
    def model(self) -> nn.Module:
        """The model that was given."""
        return self._parts.model

    @property
    def optimizer(self) -> torch.optim.Optimizer:
        """The optimizer in use."""
        return self._parts.optimizer

    @property
    def callbacks(self) -> tuple[Callback, ...]:
        """The callbacks and transforms in force, in the order in which they run."""
        return tuple(self._parts.events.callbacks)

    @property
    def device(self) -> torch.device:
        """The device that the model is on."""
        return self._parts.device

    @property
    def rank(self) -> int:
        """The rank of this process. Rank 0 prints and logs."""
        return self._parts.group.rank

    @property
    def processes(self) -> int:
        """The world size: the number of processes that train the model."""
        return self._world_size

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
        """Where training stands now: the step, the epoch, the latest loss and so on."""
        return self._parts.status.view()

    @property
    def plan(self) -> Plan:
        """The length of the fit in progress, and the names that it will report."""
        return self._fitter.running("plan").plan

    @property
    def settings(self) -> dict[str, Any]:
        """The settings of the fit in progress, in JSON's types. They say nothing of the data."""
        found = describe_fit(self._fitter.running("settings"))
        del found["data"]
        if self._store.checkpointer and self._store.checkpointer.run.config:
            found["config"] = self._store.checkpointer.run.config
        return found | {"model": type(self.model).__name__, "frozen": len(found["frozen"])}

    @property
    def run_folder(self) -> Path | None:
        """The folder that the run is written to, if there is one. For a URL, its local cache."""
        return self._store.checkpointer.run.path if self._store.checkpointer else None

    @property
    def resumed(self) -> bool:
        """Whether the run folder held a run when this trainer was made."""
        return self._store.checkpointer is not None and self._store.checkpointer.seed is not None

    @property
    def snapshots(self) -> list[str]:
        """The names of the snapshots, oldest first."""
        return list(self._store.shelf.named)

    def _build_runner(self, loop: Loop, every_result: bool) -> StepRunner:
        """Return the runner of a fit's updates. An ensemble's members override this."""
        return queued(loop, runner_for(loop.parts, loop.forward, loop.make_runner), every_result)

    def _reapply_modes(self) -> None:
        """During a fit, update the train and eval modes after a change of what is frozen."""
        if self._fitter.loop is not None and self.model.training:
            self._parts.modes.apply()

    def _adopt_new_layers(self) -> None:
        """Between fits, have the optimizer hold the layers that the model has now, if it can."""
        if self._fitter.loop is None and self._parts.strategy.whole_model:
            with suppress(SettingError):  # The next fit raises it.
                self._parts.sync_param_groups()
