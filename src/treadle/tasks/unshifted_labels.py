"""Refuse a cross-entropy that would teach a causal language model to copy its input.

It takes two checks on a real batch: the labels are the input ids, and the scores at a position
depend on that position's token and earlier ones, but on no later one. An autoencoder or a masked
model sees later tokens, and a decoder that shifts its own input does not see the present one.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from treadle.errors import ModelError
from treadle.nested import leaves, map_leaves
from treadle.undo import Undo
from treadle.weighting.rule_finder import norm_layers_in_eval

# A change below this fraction of the effect on later positions is rounding, as in MoE routing.
ROUNDING = 1e-3


def check_shifted(
    model: nn.Module, inputs: Any, labels: Any, run: Callable[[Any], object], held: list[Any]
) -> None:
    """Raise if `model` is causal, and a cross-entropy scores each position on its own token.

    Args:
        run: Calls the model on some inputs, and then the loss.
        held: Whatever else `run` may change.
    """
    if not isinstance(labels, Tensor) or labels.ndim != 2 or labels.is_floating_point():
        return
    alike = (t for t in leaves(inputs) if t.shape == labels.shape and not t.is_floating_point())
    ids = next((t for t in alike if ((labels == t) | (labels < 0)).all()), None)
    if ids is None or not isinstance(model, nn.Module):
        return
    # A labelled token that differs from the one before is not in a run of padding.
    places = ((ids[:, 1:-2] != ids[:, :-3]) & (labels[:, 1:-2] >= 0)).nonzero()
    # Under FSDP no rank may call the model by itself.
    if not len(places) or any(type(p.data) is not Tensor for p in model.parameters()):
        return
    row, place = int(places[0][0]), int(places[0][1]) + 1
    with torch.no_grad(), norm_layers_in_eval(model, everything=True):
        undo = Undo([model, inputs, *held], ids.device)
        if not undo.complete:
            return

        def scores(tokens: Tensor) -> list[Tensor]:
            with undo.trial():
                changed = map_leaves(lambda t: tokens if t is ids else t, inputs)
                return [each[row].clone() for each in _own_scores(run, changed, labels)]

        before = scores(ids)
        causal = set(range(len(before)))
        for at in (place, place + 1):  # One alone may be the start of a patch.
            tokens = ids.clone()
            tokens[row, at] = ids[row][ids[row] != ids[row, at]][0]
            pairs = enumerate(zip(before, scores(tokens) if causal else (), strict=False))
            causal &= {layout for layout, pair in pairs if _is_causal(*pair, at)}
    if causal:
        raise ModelError(
            "The labels are the model's own input ids and the model is causal, so this loss would "
            "teach it to copy each token, and not to predict the next. Pass task=td.CausalLM() in "
            "place of the loss, or shift the labels. If copying is meant, compute the loss in a "
            "task(model, batch)."
        )


def _is_causal(before: Tensor, after: Tensor, at: int) -> bool:
    change = (after - before).nan_to_num(0).abs().amax(1)
    least = ROUNDING * change[at + 1 :].max()
    return bool(least > 0 and change[at] > least and change[:at].max() <= least)


def _own_scores(run: Callable[[Any], object], inputs: Any, labels: Tensor) -> list[Tensor]:
    """Return what a cross-entropy compares with `labels`, in each `(B, T, C)` layout that fits."""
    try:
        with _UntilCrossEntropy():
            run(inputs)
    except _Reached as reached:
        scores, target = reached.args
        if scores.ndim in (2, 3) and target.flatten().equal(labels.flatten().to(target.dtype)):
            layouts = [scores.movedim(1, -1)]
            layouts += [scores] * (scores.ndim == 3 and scores.shape[1] == scores.shape[2])
            return [each.reshape(*labels.shape, -1) for each in layouts]
    except Exception:  # The real call raises it again.
        return []
    return []


class _Reached(Exception):
    """Carries the scores and the target of a cross-entropy."""


class _UntilCrossEntropy(TorchFunctionMode):
    """Stops at the first cross-entropy, so that no loss is computed for changed tokens."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (F.cross_entropy, F.nll_loss):
            raise _Reached(*args[:2])
        return func(*args, **kwargs or {})
