"""The three extension points (task, transform, callback), and the types that they see."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from treadle.history import History

Direction = Literal["min", "max"]
Stage = Literal["train", "valid", "evaluate", "test", "predict"]


class Stateful:
    """An object whose state is saved in checkpoints and snapshots.

    A state is dicts, lists and tuples of tensors, NumPy arrays, numbers, strings, bytes and
    `None`. It may share memory with the object: whoever keeps it makes the copy.
    """

    def state_dict(self) -> dict[str, Any]:
        """Return the state that a resume needs."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore a state that `state_dict` returned."""


@dataclass
class Output:
    """What a task returns for one batch: the loss, and values for metrics and loggers.

    Attributes:
        loss: A scalar tensor, or a dict of terms, which are summed and logged as `loss/<key>`. In
            evaluation it may be `None`.
        weight: How many things (samples, tokens, patches) `loss` is a mean over. With `None`,
            treadle finds it on a real batch; in a transform, `None` means the batch size.
        reduction: `"sum"` if `loss` is a sum, which is then never divided.
        prediction: What metrics and callbacks receive, with `target`.
        target: The ground truth to compare `prediction` with.
        logs: Scalars, histograms (a `td.Histogram`, or a tensor of several elements), and dicts
            of them, whose names are joined with `/`.
        losses: The loss of each sample, for `evaluate(per_sample=True)`.

    A scalar log (a number, or a tensor of shape `()` or `(1,)`) is a column of `history.steps`, and
    its mean is `train_<name>` or `valid_<name>` in `history.epochs`. Loggers get the means and the
    pooled histograms since their last write, which a checkpoint saves.

    In a dict of terms, a `"loss"` key is the total and the rest are logs. A total under a name such
    as `"total_loss"` is an error, since it would be added to its terms. Terms that are means over
    different things, as a detection model's are, have no exact large batch, so accumulation asks
    for a weight: `td.Supervised(weight=lambda _, targets: len(targets))` averages by images.

    >>> import torch, treadle as td
    >>> def reconstruct(model, x):
    ...     y = model(x)
    ...     return td.Output((y - x).square().mean(), prediction=y, target=x, logs={"sd": y.std()})
    >>> trainer = td.Trainer(torch.nn.Linear(2, 2), task=reconstruct, metrics=["mae"])
    >>> sorted(trainer.evaluate(torch.randn(8, 2)))
    ['loss', 'mae', 'sd']
    """

    loss: Tensor
    weight: Tensor | float | None = None
    reduction: Literal["mean", "sum"] = "mean"
    prediction: Any = None
    target: Any = None
    logs: dict[str, Any] = field(default_factory=dict)
    losses: Tensor | None = None


class Task(Protocol):
    """The forward pass and the loss: `task(model, batch)` returns a loss or a `td.Output`.

    It runs inside the step, and never calls `backward`. Any `model_kwargs` of the call reach it as
    keyword arguments. A keyword-only parameter `step` gets the number of updates done, as a tensor.
    A task that is an object may also have any of these:

    - `prepare(model, batches)`: a pass over the training data, before a trainer's first update.
    - `validate(model, batch)` and `test(model, batch)`: what evaluation runs instead of the task.
    - `start_evaluation(model)`, and `finish_evaluation(model, results)`, which returns metrics.
    - `metric_directions` and `log_directions`: `"min"` or `"max"` for names that can be monitored.
    - `scores`: `"logits"`, `"probabilities"` or `"values"`, for classification metrics.
    - `weight_unit`: what its outputs' `weight` counts. With `"tokens"`, throughput is in tokens.
    - `class_axis`: 1 or -1, for scores in which either axis could hold the classes.
    - `preprocess(model, batch)`: work that cannot be compiled. It runs before each compiled call,
      and returns the batch for that call and a context manager to make it in.
    - `summarize(results)`: returns more results, derived from those of many batches.
    - `explain()`: returns lines for `trainer.explain()`.
    - `predict(model, batch)`, `check(batch)`, and `state_dict` with `load_state_dict`.

    `test` defaults to `validate`. `start_evaluation` clears what the task accumulates, and the
    `results` of `finish_evaluation` hold the loss, the metrics and the means of the logs. Without
    `predict`, the model is called on the batch's inputs. `check` raises for values that the task
    cannot take: it sees in-memory data before the first update, with `None` for wide inputs, and
    any batch that fails. `preprocess` is skipped behind a batch transform and in eager calls, so
    the task must take both forms of batch. `step` causes no recompilation, unless the task branches
    on it.

    `prepare` runs without gradients. It does not run on a later fit, a resume or after `load`, but
    does after `reset`; what it stores belongs in `state_dict`. Weights from `td.transfer_weights`,
    `td.load_weights` or transformers' `from_pretrained`, those that another trainer trained, and
    those that `freeze` froze, are restored after it, with a warning.
    `batches` has been through the transforms with `training` false, and can be read many times
    without changing the fit's data order or RNG state. Reading a generator there is an error, and
    in a fit by `steps` a stream ends after the batches that the fit will use.

    Three more members concern the data. `split(batch)` returns `(inputs, target)` for the built-in
    transforms, which otherwise take a tuple's last item for the target. `batch_keys` lists the keys
    that the task reads itself, so that a Hugging Face dataset's unused columns are left out. With
    `takes_float64`, float64 data arrives unrounded.

    The parameters of a task or loss that is a module, or that has modules as attributes, join the
    optimizer at the base learning rate, with its default options. `groups`, `layer_decay` and
    weight averages cover only the model. A part of the model is trained and saved once. If the
    whole task arrives in eval mode it does not train, and a warning asks you to freeze it or call
    `train()`. Another warning names parameters that a built optimizer lacks.

    >>> import torch, treadle as td
    >>> def denoise(model, x):
    ...     return (model(x + 0.1 * torch.randn_like(x)) - x).square().mean()
    >>> trainer = td.Trainer(torch.nn.Linear(2, 2), task=denoise)
    >>> trainer.fit(torch.randn(8, 2), steps=3, progress=False).step_count
    3
    """

    def __call__(self, model: Any, batch: Any, /) -> Tensor | Output: ...


class State(NamedTuple):
    """Where training stands, at the moment that `trainer.state` is read.

    Attributes:
        step: Updates done, over all fits.
        epoch: Epochs done, over all fits.
        loss: The loss of the latest update; NaN before the first.
        lr: The learning rate of the latest update, or in `before_step` of the next.
        metrics: The latest `train_loss`, `valid_loss`, `valid_<metric>` and so on.
        stage: What is running. `"valid"` is an evaluation that `fit` started.
        batch: The latest batch.
        output: The latest `Output` (in `predict`, the prediction). During training it is there
            only if a callback has `needs_output`.
        stop_reason: What was passed to `stop` in the latest fit.
        error: The exception that is ending the fit, for `after_fit` to read.
        throughput: The figures of `history.throughput`, so far in this epoch.

    `stage` is `"train"`, `"valid"`, `"evaluate"`, `"test"`, `"predict"` or `None`. `evaluate` adds
    its results to `metrics` without a prefix, or for a test with `test_`.

    >>> import torch, treadle as td
    >>> trainer = td.Trainer(torch.nn.Linear(1, 1), torch.nn.MSELoss())
    >>> _ = trainer.fit((torch.ones(8, 1), torch.ones(8, 1)), batch_size=4, progress=False)
    >>> trainer.state.step, trainer.state.epoch
    (2, 1)
    """

    step: int
    epoch: int
    loss: float
    lr: float
    metrics: Mapping[str, float]
    stage: Stage | None
    batch: Any
    output: Any
    stop_reason: str | None
    error: BaseException | None
    throughput: Mapping[str, float] = {}


@dataclass(frozen=True)
class Plan:
    """`trainer.plan`: the length of the fit in progress. A length that is not known is `None`.

    Attributes:
        first_step: `state.step` when the fit began.
        first_epoch: `state.epoch` when the fit began.
        steps: Updates in this fit.
        epochs: Epochs in this fit, if it goes by epochs.
        steps_per_epoch: Updates in one pass over the data.
        monitors: The names that `state.metrics` will hold, each with its better direction.
        later_stage: Whether it follows an earlier stage of the same `fine_tune`.
    """

    first_step: int
    first_epoch: int
    steps: int | None
    epochs: int | None
    steps_per_epoch: int | None
    monitors: Mapping[str, Direction | None]
    later_stage: bool = False


class TrainerView(Protocol):
    """The type of a callback's `trainer` argument. Each member is documented on `td.Trainer`."""

    @property
    def model(self) -> nn.Module: ...
    @property
    def optimizer(self) -> torch.optim.Optimizer: ...
    @property
    def state(self) -> State: ...
    @property
    def history(self) -> History: ...
    @property
    def plan(self) -> Plan: ...
    @property
    def callbacks(self) -> tuple["Callback", ...]: ...
    @property
    def settings(self) -> dict[str, Any]: ...
    @property
    def run_folder(self) -> Path | None: ...
    @property
    def resumed(self) -> bool: ...

    def stop(self, reason: str = ...) -> None: ...
    def end_epoch(self) -> None: ...
    def skip_step(self) -> None: ...
    def set_lr(self, lr: float) -> None: ...
    def log(self, name: str, value: Any) -> None: ...
    def save(self, path: Path) -> Path: ...
    def state_dict(self, parts: Collection[str] | None = None) -> dict[str, Any]: ...
    def load_state_dict(self, state: dict[str, Any]) -> None: ...


class Callback(Stateful):
    """Code that runs between steps. Override the events that you need; the others cost nothing.

    One that has `log_directions = {"reward": "max"}` declares what it passes to `trainer.log`, so
    that those values enter the history and can be monitored.

    Attributes:
        order: Callbacks run from the lowest order to the highest, then as listed.
        every: `before_step` and `after_step` come only for every Nth update.
        needs_output: Whether `trainer.state.output` must be filled in during training.
        log_every: `on_log` gets the task's logs every Nth update, besides at each history row.
        main_process_only: Whether only rank 0 runs it, as for printing and writing. What it asks
            of the trainer, such as `evaluate`, rank 0 then does alone.

    At equal `order`, the trainer's callbacks run before the fit's. A resume restores the attributes
    that the fit changed after `before_fit`, unless `state_dict` and `load_state_dict` say what to
    save. `evaluate` and `predict` leave the fit unchanged but send their own events, so check
    `state.stage` before you call them from an evaluation event.

    >>> import torch, treadle as td
    >>> class Announce(td.Callback):
    ...     every = 2
    ...     def after_step(self, trainer):
    ...         print("step", trainer.state.step)
    >>> trainer = td.Trainer(torch.nn.Linear(1, 1), torch.nn.MSELoss(), callbacks=[Announce()])
    >>> _ = trainer.fit((torch.ones(8, 1), torch.ones(8, 1)), steps=4, progress=False)
    step 2
    step 4
    """

    order: int = 0
    every: int = 1
    needs_output: bool = False
    log_every: int | None = None
    main_process_only: bool = False

    def before_fit(self, trainer: TrainerView) -> None:
        """`trainer.plan` is ready and nothing has been trained. A resume loads states next."""

    def before_epoch(self, trainer: TrainerView) -> None:
        """A pass over the training data begins."""

    def before_step(self, trainer: TrainerView) -> None:
        """An update is next; `trainer.skip_step()` skips it."""

    def after_step(self, trainer: TrainerView) -> None:
        """An update was applied."""

    def on_non_finite(self, trainer: TrainerView) -> None:
        """An update was not finite, and was not applied. Without `skip_step()`, fit raises."""

    def on_log(self, trainer: TrainerView, name: str, value: Any) -> None:
        """A value is logged: by a history row, a test, a task's logs or `trainer.log`."""

    def on_tick(self, trainer: TrainerView) -> None:
        """Between updates, at most ten times a second: for work that is timed by the clock."""

    def before_evaluate(self, trainer: TrainerView) -> None:
        """A validation or `evaluate` begins; `trainer.state.stage` says which."""

    def after_batch(self, trainer: TrainerView) -> None:
        """A batch was evaluated or predicted."""

    def after_evaluate(self, trainer: TrainerView) -> None:
        """A validation or `evaluate` is over, and `trainer.state.metrics` holds its results."""

    def after_epoch(self, trainer: TrainerView) -> None:
        """A row was added to `history.epochs`: an epoch, or `valid_every` updates, ended."""

    def after_checkpoint(self, trainer: TrainerView) -> None:
        """A checkpoint was written."""

    def after_fit(self, trainer: TrainerView) -> None:
        """The fit is over, whatever ended it."""


class Transform(Callback):
    """Tensor code that runs inside the step, and is compiled with it.

    Keep state in tensors that `before_fit` makes, `state_dict` lists, and the hooks and
    `load_state_dict` change in place. A non-finite step then leaves that state as it was.

    Attributes:
        essential: Whether the model's results are wrong without it, as without a scaling. Its
            state then goes wherever the weights do.
        takes_float64: Whether float64 data must reach it unrounded. It then casts the batch.

    It is also a callback, and can listen to every event. In `predict`, `on_batch` gets `None` in
    place of a missing target.

    >>> import torch, treadle as td
    >>> class Jitter(td.Transform):
    ...     def on_batch(self, batch, training):
    ...         x, y = batch
    ...         return (x + 0.1 * torch.randn_like(x) if training else x), y
    >>> trainer = td.Trainer(torch.nn.Linear(1, 1), torch.nn.MSELoss(), callbacks=[Jitter()])
    >>> _ = trainer.fit((torch.ones(8, 1), torch.ones(8, 1)), progress=False)
    """

    essential: bool = False
    takes_float64: bool = False

    def attach(self, model: nn.Module, task: Task) -> None:
        """Receive the model and the task, before each fit, evaluation and prediction."""

    def prepare(self, batches: Iterable[Any]) -> None:
        """Look at the training data, after `before_fit` and before any update of a fit.

        `batches` can be read again and again, and has been through the transforms before this
        one, with `training` false. It is not called when a fit is resumed, so `state_dict` and
        `load_state_dict` must work before it has run.
        """

    def on_batch(self, batch: Any, training: bool) -> Any:
        """Return the batch that the task will see."""
        return batch

    def on_output(self, output: Output, training: bool) -> Output:
        """Return the output that will be differentiated and scored."""
        return output

    def on_prediction(self, prediction: Any) -> Any:
        """Return the prediction for `predict`. Transforms undo their work, the last one first."""
        return prediction

    def on_gradients(self, gradients: dict[str, Tensor], norm: Tensor) -> dict[str, Tensor]:
        """Return the gradients to apply, by parameter name. `norm` is their global norm.

        They are those of the whole update: accumulated and unscaled.
        """
        return gradients

    def after_update(self, model: nn.Module) -> None:
        """Read or change the weights that the optimizer has just written."""

    def evaluation_weights(self) -> dict[str, Tensor]:
        """Return tensors, by name, that replace the model's own in evaluation and prediction."""
        return {}
