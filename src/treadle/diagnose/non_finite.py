"""Build the error for a non-finite update, which says where the NaN or infinity arose."""

import logging
import math
from functools import partial
from itertools import compress
from typing import NamedTuple

from torch import Tensor, nn

from treadle.diagnose.replay import Fault, Outcome, Replay, is_finite
from treadle.engine.error_hints import holds_non_finite
from treadle.engine.loop import Failure
from treadle.errors import NonFiniteError
from treadle.nested import leaves, map_leaves
from treadle.optim.overflow import overflow_risk

SHOWN_ROWS = 10
REMEDIES = {
    "input": "Fill or drop those rows",
    "target": "Fill or drop those rows",
    "gradient": "Look for a root, a logarithm or a division at zero, try a lower lr",
    "transform": "Check the transforms",
    "optimizer": "Change the optimizer's settings",
}
log = logging.getLogger("treadle")


class _Found(NamedTuple):
    fault: Fault
    cause: str
    rows: list[int] | None = None


def non_finite_error(failure: Failure, refusal: NonFiniteError | None = None) -> NonFiniteError:
    """Return the error for a skipped update. `refusal` is a callback's, at its limit of skips."""
    try:
        fault, cause, rows = _search(failure)
    except Exception as error:  # Such as a lack of memory, which must not hide the real fault.
        fault, cause, rows = _unknown(failure, f"raised {type(error).__name__} ({error!s:.200})")
    step = failure.fit.parts.status.step + 1
    cause = cause if fault.phase is None else f"in the phase {fault.phase!r}, {cause}"
    if refusal is None:
        remedy = REMEDIES.get(fault.origin, "Try a lower lr or scaled inputs")
        described = NonFiniteError(
            f"Step {step} was not applied: {cause}. The weights are those from before it. "
            f"{remedy}, or add td.SkipNonFinite() to the callbacks to skip such steps."
        )
    else:
        described, refusal.args = refusal, (f"{refusal} In the last of them, {cause}.",)
    described.step, described.rows = step, rows
    described.origin, described.name, described.phase = fault
    return described


def _search(failure: Failure) -> _Found:
    if not failure.fit.parts.strategy.whole_model:
        return _unknown(failure, "needs the whole model, which is sharded")
    window, clean = failure.window, not holds_non_finite(failure.window)
    replay = Replay(failure, clean)
    outcome = replay.run(window)
    if not clean and outcome.fault and (found := _in_data(failure, outcome.fault, replay)):
        return found
    # Compiled code draws other dropout masks than eager code, and rounds differently.
    if failure.fit.runner.tier != "eager" and (replay.torch_drew or not _agrees(outcome, failure)):
        log.warning("treadle: an update was not finite; compiling a replay of it to find out why")
        outcome = replay.run(window, compiled=True)
    if outcome.fault is None or not _agrees(outcome, failure):
        why = "did not fail in that way" if outcome.exact else "could not recover its random draws"
        return _unknown(failure, why)
    caveat = "" if outcome.exact else " (in a replay with other draws)"
    return _Found(outcome.fault, _cause(outcome.fault, failure) + caveat)


def _agrees(outcome: Outcome, failure: Failure) -> bool:
    return outcome.fault is not None and math.isfinite(outcome.loss) == math.isfinite(failure.loss)


def _in_data(failure: Failure, fault: Fault, replay: Replay) -> _Found | None:
    """Find the tensor whose filling changes the fault: not a mask, nor a gap the model fills."""
    filled: set[int] = set()

    def fill(value: float, tensor: Tensor) -> Tensor:
        if id(tensor) not in filled:
            return tensor
        dense = tensor.to_dense().nan_to_num(value, value, value)
        return dense.to_sparse() if tensor.is_sparse else dense

    for index in range(max(len(leaves(batch)) for batch in failure.window)):
        tensors = [leaves(batch)[index : index + 1] for batch in failure.window]
        if bad := {at: each[0] for at, each in enumerate(tensors) if holds_non_finite(each)}:
            filled |= set(map(id, bad.values()))
            # A half suits a logarithm or a probability, and zero a class index.
            windows = (map_leaves(partial(fill, value), failure.window) for value in (0.5, 0.0))
            if any(replay.run(window).fault != fault for window in windows):
                return _describe_data(failure, bad)
    return None


def _describe_data(failure: Failure, bad: dict[int, Tensor]) -> _Found:
    fit = failure.fit
    first, epoch = fit.position.batches - len(failure.window), fit.parts.status.passes - 1
    rows: list[int] = []
    for at, tensor in bad.items():
        known = fit.source.rows(epoch, first + at)
        if known is not None and tensor.shape[:1] == (len(known),):
            rows += compress(known, map(holds_non_finite, tensor))
    rows.sort()
    at, tensor = next(iter(bad.items()))
    place = f"batch {first + at + 1} of the epoch"
    if rows:
        more = f" and {len(rows) - SHOWN_ROWS} more" if len(rows) > SHOWN_ROWS else ""
        listed = ", ".join(map(str, rows[:SHOWN_ROWS]))
        place = f"row{'s' * (len(rows) > 1)} {listed}{more} of the training data (counted from 0)"
    split = getattr(fit.forward.task, "split", None)
    targets = leaves(split(failure.window[at])[1]) if callable(split) else []
    fault = Fault("target" if any(each is tensor for each in targets) else "input")
    cause = f"the {fault.origin} holds NaN or infinite values in {place}"
    return _Found(fault, cause, rows or None)


def _cause(fault: Fault, failure: Failure) -> str:
    if fault.origin == "module":
        module: nn.Module = failure.fit.parts.model.get_submodule(fault.name or "")
        which = f"the module {fault.name!r}" if fault.name else "the model's own forward"
        cause = f"the first NaN or infinite output was that of {which} ({type(module).__name__})"
        bad = [name for name, p in module.named_parameters() if not is_finite(p)]
        return f"{cause}, whose {bad[0]!r} is itself not finite" if bad else cause
    if fault.origin == "loss":
        return f"the loss is {failure.loss}, and no module's output is at fault"
    if fault.origin == "gradient":
        which = "the gradient norm" if fault.name is None else f"the gradient of {fault.name!r}"
        return f"the loss is finite, but {which} is NaN or too large"
    if fault.origin == "buffer":
        return f"the buffer {fault.name!r} became NaN or infinite"
    if fault.origin == "optimizer":
        risk = overflow_risk(failure.fit.parts.optimizer) or "try a lower lr, or a line search"
        return f"the gradient is finite, but the optimizer made NaN or infinite weights ({risk})"
    return "a transform made NaN or infinite values in the batch, the gradients or its own state"


def _unknown(failure: Failure, why: str) -> _Found:
    cause = "a buffer of the model, or a transformed gradient, is NaN or infinite"
    if not math.isfinite(failure.loss):
        cause = f"the loss is {failure.loss}"
    elif not math.isfinite(failure.norm):
        cause = f"the gradient norm is {failure.norm}"
    if holds_non_finite(failure.window):
        cause += ", and its batch holds NaN or infinite values"
    return _Found(Fault("unknown"), f"{cause}. The origin is unknown, as a replay {why}")
