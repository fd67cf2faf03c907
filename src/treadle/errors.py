"""The exceptions and warnings that treadle raises."""

from typing import Literal

Origin = Literal[
    "input", "target", "module", "loss", "gradient", "buffer", "transform", "optimizer", "unknown"
]


class TreadleError(Exception):
    """The base of every error that treadle raises."""


class SettingError(TreadleError, ValueError):
    """An argument, or a combination of arguments, cannot work."""


class DataError(TreadleError, ValueError):
    """The data cannot be used as given."""


class ModelError(TreadleError, RuntimeError):
    """The model, the loss or the task cannot work on the data."""


class NonFiniteError(TreadleError, ArithmeticError):
    """A loss, gradient or buffer was NaN or infinite. That update was not applied.

    Attributes:
        step: The number of that update, from 1.
        origin: The kind of place where such a value first arose.
        name: Which module (`""` is the model itself), parameter or buffer that was.
        rows: For an input or a target, its rows in the data set, if treadle made the batches.
        phase: The phase that failed, if the task is a `td.Phases`.
    """

    step: int | None = None
    origin: Origin = "unknown"
    name: str | None = None
    rows: list[int] | None = None
    phase: str | None = None


class RunError(TreadleError):
    """A run folder, checkpoint or weights file cannot be read, written or resumed."""


class ParallelError(TreadleError, RuntimeError):
    """Another rank has failed, died or stopped answering."""


class TreadleWarning(UserWarning):
    """The base of every warning that treadle issues."""
