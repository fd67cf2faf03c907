"""Say what went wrong with a batch."""

import math
from collections.abc import Iterable
from typing import Any, NoReturn

from torch import Tensor

from treadle.engine.forward import Forward
from treadle.errors import ModelError, NonFiniteError
from treadle.nested import leaves, map_leaves


def explain_error(
    error: Exception, forward: Forward, batches: Iterable[Any], first: bool
) -> NoReturn:
    """Raise `error`, or in its place one that names a cause in the data.

    If the `first` batch fails inside torch, the data and the model most likely do not fit.
    """
    if type(error) not in (RuntimeError, IndexError, NotImplementedError):
        raise error
    for batch in batches:
        forward.check(batch)
    frames = error.__traceback__
    while frames is not None and frames.tb_next is not None:
        frames = frames.tb_next
    inside_torch = frames is not None and frames.tb_frame.f_globals["__name__"].startswith("torch.")
    if not first or not inside_torch:
        raise error
    layout = str(map_leaves(_describe, batch)).replace("'", "")
    hint = "Check the data's shapes and types against the model's first layer and the loss."
    if "type" in str(error) and not all(tensor.is_floating_point() for tensor in leaves(batch)):
        hint = "Integer data stays integer, for embeddings: convert it to floats if it is not."
    raise ModelError(f"The first batch, {layout:.300}, failed: {error}. {hint}") from error


def non_finite_error(step: int, loss: float, norm: float, window: list[Any]) -> NonFiniteError:
    """Describe an update that was dropped."""
    if any(t.is_floating_point() and not t.isfinite().all() for t in leaves(window)):
        cause, remedy = "its batch holds NaN or infinite values", "Fill or drop those rows"
    elif not math.isfinite(loss):
        cause, remedy = f"the loss is {loss}", "Try a lower lr or scaled inputs"
    elif not math.isfinite(norm):
        cause, remedy = f"the gradient norm is {norm}", "Try a lower lr or scaled inputs"
    else:
        cause = "a buffer of the model, or a transformed gradient, is NaN or infinite"
        remedy = "Try scaled inputs"
    return NonFiniteError(
        f"Step {step} was not applied: {cause}. The weights are those from before it. {remedy}, "
        "or add td.SkipNonFinite() to the callbacks to pass over such steps."
    )


def _describe(tensor: Tensor) -> str:
    return f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}"
