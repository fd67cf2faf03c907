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
    """The data cannot be used as given.

    Examples are unequal lengths, text, a class out of range, and a table with other columns than
    those trained on.
    """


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

    The origin is one of:

    - `"input"` or `"target"`. With a task of your own, the whole batch is input. `rows` count from
      0; for a loader, `collate` or `batch_sampler` of your own, the message numbers the batch
      instead.
    - `"module"`, `"buffer"` or `"gradient"`, with a `name`. For a gradient, or its squared norm,
      that is the last affected parameter in the optimizer's order.
    - `"loss"`; `"transform"`, for its results or state; or `"optimizer"`, for weights made from a
      finite gradient.
    - `"unknown"`, if no replay reproduced the failure, and always under FSDP.

    Missing values that the model or a transform fills are not blamed, nor is a mask of `-inf`.

    The replay starts from the update's global RNG state, calls your hooks and `forward` a few more
    times, and is undone. After a compiled step it is compiled too, to get the same dropout masks,
    which can take longer than the first compile. Private generators and NumPy's cached normal draw
    are not restored for it, and the message says so if the draws differed. A TorchScript module
    takes no hooks, so the module around it is named.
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
