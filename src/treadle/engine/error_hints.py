"""Turn an error inside torch into one that names the batch and the likely remedy."""

import re
import traceback
from collections.abc import Iterable
from typing import Any, NoReturn

from torch import Tensor

from treadle.engine.forward import Forward
from treadle.errors import ModelError
from treadle.nested import leaves, map_leaves
from treadle.protocols import Stage

_CALL_FAILURE = re.compile(r"\(\) .*(positional|keyword)(-only)? argument")
_CALLERS = (
    "torch.",
    "treadle.tasks.",
    "treadle.predict.predictor",
    "treadle.engine.forward",
    "treadle.weighting",
)
# What torch raises for an input that does not fit. A subclass, such as for memory, is no such.
MISFITS = (RuntimeError, IndexError, NotImplementedError, ValueError, TypeError, AssertionError)
LONE_SAMPLE = "more than 1 value per channel"
SPENT_GRAPH = "through the graph a second time"
HINTS = {
    "index out of range in self": "An embedding takes indices below num_embeddings: enlarge it.",
    "argument #1 'indices'": "An embedding takes integers: pass them as an array of their own.",
    LONE_SAMPLE: "BatchNorm cannot train on one sample: use larger batches, or drop_last=True.",
    "input should be between 0 and 1": "For raw scores, use F.binary_cross_entropy_with_logits.",
    "expected target dtype": "Convert the class indices to integers.",
    SPENT_GRAPH: "Leave backward() to treadle, and detach what is kept, in the data too.",
}


def explain_error(
    error: Exception,
    forward: Forward,
    batches: Iterable[Any],
    first: bool,
    stage: Stage | None = "train",
) -> NoReturn:
    """Raise `error`, or in its place one that names a cause in the data.

    If the `first` batch fails inside torch, the data and the model most likely do not fit.
    """
    if type(error) not in MISFITS:
        raise error
    if stage != "train" and "does not require grad" in str(error):
        raise ModelError(
            "Evaluation runs without gradients, but the model or task needs them: "
            f"{str(error).rstrip('.')}. Put that code under `with torch.enable_grad():`."
        ) from error
    for batch in batches:
        if stage != "predict":  # There the last item of a batch need not be a target.
            forward.check(batch)
    if type(error) is TypeError and "'Scalar'" in str(error):
        error.add_note("A td.Scalar's number is its `tensor`, as in beta.tensor * kl.")
    *_, (frame, _line) = traceback.walk_tb(error.__traceback__)
    module = frame.f_globals.get("__name__", "")
    miscalled = type(error) is TypeError and _CALL_FAILURE.search(str(error)) is not None
    callers = _CALLERS if miscalled else "torch."
    explained = first or LONE_SAMPLE in str(error) or SPENT_GRAPH in str(error)
    if not explained or not module.startswith(callers):
        raise error
    layout = str(map_leaves(_describe, batch)).replace("'", "")
    which = "The first batch" if first else "A batch"
    place = " of `valid`" if stage == "valid" else ""
    hint = _calling_hint(forward, stage) if miscalled else _data_hint(error, batch)
    raise ModelError(
        f"{which}{place}, {layout:.300}, failed: {str(error).rstrip('.')}. {hint}"
    ) from error


def holds_non_finite(batch: Any) -> bool:
    """Return whether any tensor in `batch` holds a NaN or an infinity."""
    values = (t.coalesce().values() if t.is_sparse else t for t in leaves(batch))
    return any(tensor.is_floating_point() and not tensor.isfinite().all() for tensor in values)


def _calling_hint(forward: Forward, stage: Stage | None) -> str:
    if stage == "predict":
        return (
            "predict passes every item of a tuple, and every key of a dict, to the model. Pass "
            "the inputs alone, or ask for with_targets=True."
        )
    if not hasattr(forward.task, "n_inputs"):
        return "A task is called as task(model, batch, **model_kwargs), with the batch unsplit."
    if getattr(forward.task, "loss", None) is None:
        return (
            "No loss was given, so the model gets the whole batch. Pass one, as in "
            "td.Trainer(model, F.cross_entropy)."
        )
    return (
        "The model gets all items but the last (a dict's as keywords), and the loss gets its "
        "output and the last. Pass (inputs, target), or td.Supervised(loss, n_inputs=...)."
    )


def _data_hint(error: Exception, batch: Any) -> str:
    for symptom, hint in HINTS.items():
        if symptom in str(error):
            return hint
    if "type" in str(error) and not all(tensor.is_floating_point() for tensor in leaves(batch)):
        return "Integer data stays integer, for embeddings: convert it to floats if it is not."
    return "Check the data's shapes and types against the model's first layer and the loss."


def _describe(tensor: Tensor) -> str:
    return f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}"
