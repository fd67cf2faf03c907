"""Turn a compiler's error into the user's own line of code, and what to change there."""

import logging
import re
import sysconfig
from pathlib import Path
from traceback import FrameSummary

import torch

from treadle.compile.errors import CannotCompile
from treadle.compile.internals import dynamo
from treadle.compile.internals.custom_functions import SKIPS_BACKWARD

# A pattern in Dynamo's message, and what to say instead. The first that matches is used.
_ADVICE = {
    r"autograd\.grad consumed returned": (
        "makes a tensor that the model keeps with its autograd graph, as a weight-normed recurrent "
        "layer does; detach what you keep"
    ),
    r"[Cc]ould not (guard on|extract).*data.dependent": (
        "depends on a tensor's value, through .item() or a size after a boolean mask; use "
        "torch.where, or multiply by the mask and keep the shape"
    ),
    r"Data.dependent (branching|assertion)": (
        "depends on a tensor's value or a random draw; use torch.where or a mask, or drop the test"
    ),
    r"builtin operator `print`|logging\.Logger|[Ll]ogger\.|_warnings\.warn": (
        "prints or logs; return the value in td.Output(loss, logs=...), or print from a callback"
    ),
    r"numpy\.random|RandomState|numpy.*Generator": (
        "draws from NumPy; use torch.rand, torch.randn or torch.randint"
    ),
    r"[Nn]um[Pp]y|ndarray": "calls NumPy; use torch's functions",
    r"Tensor\.tolist|Tensor\.item|[Dd]ata.dependent (operator|value)": (
        "takes a tensor's values into Python; keep them in a tensor"
    ),
    r"RecompileLimit|recompile limit": (
        "has needed too many graphs, as for a Python number that changes; hold it in a td.Scalar"
    ),
    SKIPS_BACKWARD: "calls an autograd.Function whose backward torch's compiler would skip",
    r"RNN, GRU,? or LSTM": "calls a recurrent layer that only torch's own kernel can run",
    r"requires_grad": "changes requires_grad; set it on `x.detach()`, or before the fit",
}
_UNTRACEABLE = "calls code that cannot be traced; move it to the data loader or to a callback"
_VALIDATES = "validates a distribution's arguments; pass validate_args=False"
_SEE_THE_LOG = 'for its error, set the "treadle" logger to DEBUG'
NOT_THE_USERS = str(Path(torch.__file__).parent), str(Path(__file__).parent.parent), "<nn."
_LIBRARIES = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})
log = logging.getLogger("treadle")


def explained(error: BaseException) -> CannotCompile:
    """Return the reason for a fallback, given what Dynamo raised."""
    cause = getattr(error, "inner_exception", error)
    if isinstance(cause, CannotCompile):
        return type(cause)(str(cause), cause.places)
    frames, text = dynamo.traced_frames(cause), f"{type(cause).__name__} {cause}"
    text = text.partition("from user code")[0]
    advice = next((said for pattern, said in _ADVICE.items() if re.search(pattern, text)), None)
    log.debug("treadle: torch's compiler raised an error", exc_info=error)
    if any(_is_validation(each) for each in frames):
        advice = _VALIDATES
    if (frame := _users(frames)) is None:
        reason = f"the step {advice}" if advice else f"torch's compiler failed; {_SEE_THE_LOG}"
    else:
        line = f" (`{frame.line[:80]}`)" if frame.line else ""
        reason = f"{Path(frame.filename).name}, line {frame.lineno}{line} {advice or _UNTRACEABLE}"
    return CannotCompile(reason, [(each.filename, each.lineno or 0) for each in frames])


def _is_validation(frame: FrameSummary) -> bool:
    in_base = Path(frame.filename).match("torch/distributions/distribution.py")
    return in_base and frame.name in ("__init__", "_validate_sample")


def _users(frames: list[FrameSummary]) -> FrameSummary | None:
    """Return the innermost frame of the user's own code, or else of the model's library."""
    frames = [each for each in frames if not each.filename.startswith(NOT_THE_USERS)]
    own = [each for each in frames if not each.filename.startswith(_LIBRARIES)]
    return (own or frames)[-1] if frames else None


def first_line(error: BaseException) -> str:
    """Return the start of an error's message."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    reason = lines[0] if lines else type(error).__name__
    if reason.endswith(":") and len(lines) > 1:
        reason += " " + lines[1]
    return reason[:200]
