"""The three ways to extend treadle (task, transform, callback), and what each of them sees."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from treadle.history import History

Direction = Literal["min", "max"]
Stage = Literal["train", "valid", "evaluate", "test", "predict"]


class Stateful:
    """Something that checkpoints and snapshots carry.

    A state is dicts, lists and tuples of tensors, NumPy arrays, numbers, strings, bytes and
    `None`. It may share memory with the object: whoever keeps it makes the copy.
    """

    def state_dict(self) -> dict[str, Any]:
        """Give whatever is needed to go on from here."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go on from a state that `state_dict` gave."""


@dataclass
class Output:
    """What a task makes of one batch.

    Attributes:
        loss: A scalar tensor.
        weight: How many things (samples, tokens, patches) `loss` is a mean over. With `None`,
            treadle finds it by arithmetic; in a transform, `None` stands for the batch's samples.
        reduction: `"sum"` if `loss` is a sum, which is then never divided.
        prediction: What metrics and callbacks receive, with `target`.
        target: The truth to compare `prediction` with.
        logs: Scalars, histograms (a `td.Histogram`, or a tensor of several elements), and dicts
            of them, whose names are joined with `/`.
        losses: The loss of each sample, for `evaluate(per_sample=True)`.
    """

    loss: Tensor
    weight: Tensor | float | None = None
    reduction: Literal["mean", "sum"] = "mean"
    prediction: Any = None
    target: Any = None
    logs: dict[str, Any] = field(default_factory=dict)
    losses: Tensor | None = None


class Task(Protocol):
    """What is optimised. It runs inside the step, and never calls `backward`.

    Any `model_kwargs` of the call reach it as keyword arguments. A keyword-only parameter `step`
    gets the number of updates done, as a tensor. An object may also have any of these:

    - `prepare(model, batches)`: a pass over the training data, before a trainer's first update.
    - `validate(model, batch)` and `test(model, batch)`: what evaluation runs in place of the task.
    - `start_evaluation(model)`, and `finish_evaluation(model, results)`, which gives more metrics.
    - `metric_directions` and `log_directions`: `"min"` or `"max"` for names that can be monitored.
    - `scores`: `"logits"`, `"probabilities"` or `"values"`, for classification metrics.
    - `class_axis`: 1 or -1, for scores in which either axis could hold the classes.
    - `predict(model, batch)`, `check(batch)`, and `state_dict` with `load_state_dict`.
    """

    def __call__(self, model: Any, batch: Any, /) -> Tensor | Output: ...


class State(NamedTuple):
    """Where training stands, at the moment that `trainer.state` is read.

    Attributes:
        step: Updates done, over all fits.
        epoch: Epochs done, over all fits.
        loss: The loss of the latest update; NaN before the first.
        lr: The rate of the latest update, or in `before_step` of the next.
        metrics: The latest `train_loss`, `valid_loss`, `valid_<metric>` and so on.
        stage: What is running. `"valid"` is an evaluation that `fit` started.
        batch: The latest batch.
        output: The latest `Output` (in `predict`, the prediction). During training it is there
            only if a callback has `needs_output`.
        stop_reason: What was passed to `stop` in the latest fit.
        error: The exception that is ending the fit, for `after_fit` to read.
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


@dataclass(frozen=True)
class Plan:
    """What one fit sets out to do. A length is `None` where it is not known beforehand.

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
    """The trainer, as a callback sees it."""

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

    def stop(self, reason: str = ...) -> None: ...
    def end_epoch(self) -> None: ...
    def skip_step(self) -> None: ...
    def set_lr(self, lr: float) -> None: ...
    def log(self, name: str, value: Any) -> None: ...
    def state_dict(self, parts: Collection[str] | None = None) -> dict[str, Any]: ...
    def load_state_dict(self, state: dict[str, Any]) -> None: ...


class Callback(Stateful):
    """Code that runs between steps. Override the events that you need; the others cost nothing.

    Attributes:
        order: Callbacks run from the lowest order to the highest, then as listed.
        every: `before_step` and `after_step` come only for every Nth update.
        needs_output: Whether `trainer.state.output` must be filled in during training.
        log_every: `on_log` gets the task's logs every Nth update, besides at each history row.
        main_process_only: Whether, of many processes, only the first runs it: for printing and
            writing. What it asks of the trainer, such as `evaluate`, that process does alone.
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
        """An update is next; `trainer.skip_step()` drops it."""

    def after_step(self, trainer: TrainerView) -> None:
        """An update was applied."""

    def on_non_finite(self, trainer: TrainerView) -> None:
        """An update was not finite, and was dropped. Unless `skip_step` is called, fit raises."""

    def on_log(self, trainer: TrainerView, name: str, value: Any) -> None:
        """A row, a test or a task's logs brought a value, or someone called `trainer.log`."""

    def on_tick(self, trainer: TrainerView) -> None:
        """Between updates, at most ten times a second: for whatever goes by the clock."""

    def before_evaluate(self, trainer: TrainerView) -> None:
        """A validation or `evaluate` begins; `trainer.state.stage` tells which."""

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
        takes_float64: Whether float64 data must reach it unrounded. It then narrows the batch.
    """

    essential: bool = False
    takes_float64: bool = False

    def attach(self, model: nn.Module, task: Task) -> None:
        """Learn what it serves, before the first batch of each fit, evaluation and prediction."""

    def prepare(self, batches: Iterable[Any]) -> None:
        """Look at the training data, after `before_fit` and before any update of a fit.

        `batches` can be read again and again, and has been through the transforms before this
        one, with `training` false. It is not called when a fit is resumed, so `state_dict` and
        `load_state_dict` must work before it has run.
        """

    def on_batch(self, batch: Any, training: bool) -> Any:
        """Give the batch that the task will see."""
        return batch

    def on_output(self, output: Output, training: bool) -> Output:
        """Give the output that will be differentiated and scored."""
        return output

    def on_prediction(self, prediction: Any) -> Any:
        """Give what `predict` will return. Transforms undo their work here, the last one first."""
        return prediction

    def on_gradients(self, gradients: dict[str, Tensor], norm: Tensor) -> dict[str, Tensor]:
        """Give the gradients to go on with, by parameter name. `norm` is their global norm.

        They are those of the whole update: accumulated and unscaled.
        """
        return gradients

    def after_update(self, model: nn.Module) -> None:
        """Read or change the weights that the optimizer has just written."""

    def evaluation_weights(self) -> dict[str, Tensor]:
        """Give tensors, by name, that stand in for the model's own outside training."""
        return {}
