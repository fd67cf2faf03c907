"""The base class of metric state, and what the loss declares about the model's output."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, get_args

from torch import Tensor

from treadle.errors import DataError, SettingError
from treadle.nested import map_leaves
from treadle.protocols import Direction, Stateful

Chunk = tuple[Any, Any]  # A prediction and its target, for one or more batches.
# What a prediction is. "values" estimate the target itself, as under a squared error.
Scores = Literal["logits", "probabilities", "values"]


@dataclass(frozen=True)
class OutputSpec:
    """How to interpret predictions and targets.

    A field may be a function, since a task may only learn the value in the loss's first call.
    """

    scored: Scores | Callable[[], Scores | None] | None = None
    ignored: int | Callable[[], int | None] | None = None
    axis: int | Callable[[], int | None] | None = None

    @property
    def scores(self) -> Scores | None:
        """What the predictions are, if that is known."""
        scores = self.scored() if callable(self.scored) else self.scored
        if scores is not None and scores not in get_args(Scores):
            raise SettingError(f"scores is {scores!r:.60}. Choose from {list(get_args(Scores))}.")
        return scores

    @property
    def ignore_index(self) -> int:
        """The target value to leave out; by default torch's -100."""
        index = self.ignored() if callable(self.ignored) else self.ignored
        return -100 if index is None else index

    @property
    def class_axis(self) -> int | None:
        """The class axis, for scores in which both axis 1 and the last axis would fit."""
        axis = self.axis() if callable(self.axis) else self.axis
        if axis not in (None, 1, -1):
            raise SettingError(f"class_axis is {axis!r:.60}. Pass 1, or -1 for the last axis.")
        return axis

    def require_scores(self) -> Scores:
        """Return what the predictions are, or raise. Their range is never used to guess."""
        if self.scores is None:
            raise SettingError(
                "A classification metric must know whether the predictions are logits or "
                "probabilities, and the loss does not tell. Pass task=td.Supervised(loss, "
                "scores='logits') or scores='probabilities', or give your own task an attribute "
                "`scores`. A td.ModelMetric takes its own scores=."
            )
        return self.scores


class Accumulator(Stateful):
    """The running state of one or more metrics.

    The tensors in `state` are on the CPU, and are replaced rather than changed in place.
    """

    def __init__(self, spec: OutputSpec) -> None:
        self.spec = spec
        self.state: dict[str, Any] = {}

    def add(self, prediction: Any, target: Any) -> None:
        """Update the state with one chunk."""
        raise NotImplementedError

    def reset(self) -> None:
        self.state = {}

    def state_dict(self) -> dict[str, Any]:
        return dict(self.state)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.state = copy_to_cpu(state)


@dataclass(frozen=True)
class Metric:
    """A function `value` of an accumulator, which several metrics may share.

    Attributes:
        source: The function of the model and a batch that feeds it, if the task's output does not.
    """

    accumulator: Accumulator
    value: Callable[[Any], Any]
    direction: Direction | None
    source: Callable[[Any, Any], Any] | None = None


def copy_to_cpu(state: dict[str, Any]) -> dict[str, Any]:
    """Return a copy that shares no tensor or container with `state`."""
    return map_leaves(lambda tensor: tensor.to("cpu", copy=True), state)


def require_tensors(prediction: Any, target: Any) -> None:
    """Raise unless both are tensors. Only a user's own metric can take nested outputs."""
    if not (isinstance(prediction, Tensor) and isinstance(target, Tensor)):
        raise DataError(
            "Named and scikit-learn metrics compare one tensor with another, but the prediction "
            f"is a {type(prediction).__name__} and the target a {type(target).__name__}. Set "
            "`prediction` and `target` in the task's `Output`, or pass a function "
            "`(prediction, target)` that picks out what to compare."
        )
