"""Verification: compare compiled or vectorized code with eager mode, from the same state.

Two results agree if they are as close as eager code comes to itself when its inputs move by a few
ulps. That follows the model's conditioning and its precision, which no fixed tolerance does.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from treadle.compile.effects import Changes, Effect, Effects, Trials, finite_norm
from treadle.compile.errors import CannotCompile, Mismatch

# A relative difference below this needs no measurement of eager's rounding.
NEGLIGIBLE = 2**-11
# Otherwise it may be this many times the largest that one of so many pairs of eager runs shows.
MARGIN, PAIRS = 4, 6
# A result that is all rounding, as the gradient of a bias before BatchNorm is, gets this much more.
ALL_ROUNDING = 100
# Such rounding may be a steady bias. In float32, most runs then still move it by this share.
UNSTEADY = 1e-3
# How far the inputs of those runs move, in ulps of float32 or float64. A 16-bit type moves by one.
ULPS = 8
# A norm below this is lost to underflow, as is that of the square of a gradient that is rounding.
UNDERFLOW = torch.finfo(torch.float32).tiny ** 0.5
_ZERO = torch.zeros((), device="cpu")


def verify(
    reference: Callable[[], Any],
    candidate: Callable[[], Any],
    roots: Sequence[Any],
    inputs: Sequence[Tensor],
    device: torch.device,
    perturbed: Sequence[Tensor] = (),
    coarsest: torch.dtype = torch.float32,
    changes: Changes = (),
) -> bool:
    """Run both functions and undo them. Return whether the comparison was conclusive.

    Args:
        roots: What reaches all the state that they change. Modules and optimizers name it.
        inputs: The tensors that they read. The weights among them are perturbed.
        perturbed: Other inputs to perturb: the batch.
        coarsest: The least precise floating type that they compute in.
        changes: The Python state that they are known to change; see `Trials`.

    Raises:
        Mismatch: They differ in a result, a tensor or a Python value by more than rounding.
    """
    trials = Trials(roots, inputs, device, changes)
    if changes and not trials.complete:
        raise CannotCompile("it changes Python state that cannot be put back after a verification")

    def eager() -> Any:
        with trials.recording():
            return reference()

    wanted, found = trials.run(eager), trials.run(candidate)
    # Fused float16 arithmetic overflows later, which only lets the loss scale stay higher.
    if coarsest is torch.float16 and _overflows(wanted) > _overflows(found):
        return False
    failed = _has_nan(wanted) and _has_nan(found)  # Where a NaN spreads to is no fault.
    # An accelerator may multiply float32 as TF32, which has the digits of float16.
    ulp = max(torch.finfo(coarsest).eps, 0 if device.type == "cpu" else 2**-10)
    doubts = {}
    for key in wanted | found:
        error = _distance(wanted.get(key), found.get(key), failed)
        size = finite_norm(wanted[key].change) if key in wanted else 0.0
        allowed = max(NEGLIGIBLE, 2 * ulp) * size + 2 * (wanted.get(key) or found[key]).rounding
        if error > max(allowed, UNDERFLOW):
            doubts[key] = error, size, allowed
    del found

    noise, unsteady = dict.fromkeys(doubts, 0.0), dict.fromkeys(doubts, 0)
    for run in range(2 * PAIRS):
        if not doubts:
            break
        try:
            again = trials.run(eager, _moved(inputs, perturbed, ulp, run))
        except (RuntimeError, ValueError, IndexError):  # The moved inputs left a function's domain.
            continue
        for key, (error, size, allowed) in list(doubts.items()):
            distance = _distance(wanted.get(key), again.get(key), True)
            noise[key] = max(noise[key], MARGIN * distance if distance < math.inf else 0)
            unsteady[key] += ulp < 1e-4 and distance > UNSTEADY * size
            all_rounding = size < noise[key] or unsteady[key] > PAIRS
            if error <= allowed + noise[key] * (ALL_ROUNDING if all_rounding else 1):
                del doubts[key]
    if doubts:
        worst = max(doubts, key=lambda key: doubts[key][0] / (doubts[key][1] or 1e-30))
        error, size, _ = doubts[worst]
        amount = f"by {error / size:.2%}" if size and error < math.inf else "altogether"
        raise Mismatch(f"in verification, {worst[1]} differed from eager's {amount}")
    return not failed


def _distance(one: Effect | None, other: Effect | None, finite_only: bool) -> float:
    changes = [effect.change for effect in (one, other) if effect is not None]
    first, second = changes if len(changes) == 2 else (sum(changes, _ZERO), _ZERO)
    if second is not _ZERO and first.shape != second.shape:
        return math.inf
    difference = first - second
    if finite_only or difference.sum().isfinite():
        return finite_norm(difference)
    alike = (difference.isfinite() | (first == second)).all()  # As masks of -inf are.
    return finite_norm(difference) if alike else math.inf


def _has_nan(effects: Effects) -> bool:
    return any(e.change.sum().isnan() and e.change.isnan().any() for e in effects.values())


def _overflows(effects: Effects) -> int:
    return sum(not effect.change.isfinite().all() for effect in effects.values())


def _moved(
    inputs: Sequence[Tensor], batch: Sequence[Tensor], ulp: float, run: int
) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield the weights and the batch, each with a value nearby.

    The two runs of a pair move opposite ways, so that one of them crosses any kink close by.
    """
    generator, given = torch.Generator().manual_seed(run // 2), set(map(id, batch))
    for tensor in inputs:
        weight = tensor.requires_grad or isinstance(tensor, nn.Parameter)
        plain = tensor.is_floating_point() and tensor.layout == torch.strided
        if not (plain and (weight or id(tensor) in given)) or 0 in tensor.stride():
            continue
        if tensor.is_inference() and not torch.is_inference_mode_enabled():
            continue
        value = tensor.detach()
        shift = torch.rand(value.shape, generator=generator, dtype=torch.float32, device="cpu")
        shift = 1 - shift if run % 2 else shift
        # Data only shrinks, and whole numbers stay: they may be probabilities, masks or labels.
        shift = (2 * shift - 1 if weight else shift).to(value.device)
        shift *= ulp if ulp > 1e-4 else ULPS * ulp
        yield tensor, torch.where(value == value.round(), value, value - value * shift)
