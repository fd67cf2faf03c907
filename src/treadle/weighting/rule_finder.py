"""Decide which trials to run on a loss, and derive its `Rule` from them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from treadle.data.batch_ops import detached, differentiable, size_in_bytes
from treadle.data.mixed import Mixed
from treadle.internals import is_norm_layer
from treadle.model.weights import floating_type
from treadle.nested import leaves, map_leaves
from treadle.undo import Undo
from treadle.weighting import rules
from treadle.weighting.rules import Rule
from treadle.weighting.trials import Trials

# The relative differences that rounding, or an epsilon in a divisor, may explain.
TOLERANCE, TF32_TOLERANCE, HALF_TOLERANCE = 1e-4, 2e-3, 3e-2
# The most bytes of outputs in a trial, and of parameters whose gradients are compared.
TRIED_BYTES = 2**26
# After this many batches in which only one part had targets, any rule that fits is accepted.
MAX_INCONCLUSIVE_TRIALS = 8


class Observation(NamedTuple):
    """One real call of a task.

    Attributes:
        rule: The rule that this call alone suggests.
        outputs: The loss's arguments, if the loss can be called separately from the model.
        reads_activations: Whether the forward pass stored something that the loss can reach.
    """

    rule: Rule
    batch: Any
    samples: int | None
    outputs: Any
    reads_activations: bool


class RuleFinder:
    """Finds one task's rule, from trials of the loss alone or of the model and the loss.

    Args:
        held: The task and its other arguments, whose state each trial restores.
        of_outputs: Returns the loss of `(prediction, target)`.
        of_batch: Functions that return a batch's loss: without autocast, then with it if it is on.
    """

    def __init__(
        self, model: nn.Module, held: list[Any], of_outputs: Callable[[Any], Tensor],
        of_batch: list[Callable[[Any], Tensor]],
    ) -> None:  # fmt: skip
        self._model, self._held = model, held
        self._of_outputs, self._of_batch = of_outputs, of_batch
        self._inconclusive = 0

    @property
    def device(self) -> torch.device:
        """The model's device."""
        return next(self._model.parameters(), torch.empty(0)).device

    def learn(self, known: Rule, seen: Observation, reruns: bool, gradients: bool) -> Rule:
        """Return the rule that holds after this call.

        Args:
            reruns: Whether the model may be called again.
            gradients: Whether there is memory to compare its gradients too.
        """
        if not seen.rule.settled:
            return known if known.settled else seen.rule
        own = None if seen.outputs is None else self._loss_trials(seen)
        rule, draws = None, False
        for trials, *tolerances in self._trials(known, seen, own, reruns, gradients):
            draws |= trials.drew_apart
            if (rule := rules.from_trials(trials, known, *tolerances)) is not None:
                break
        # If each call draws different random numbers, the large batch has no exact loss either.
        rule = rule or (seen.rule._replace(assumed=False) if draws else seen.rule)
        by_position = own is not None and own.by_position()
        # A loss that cannot be tried, and depends on the samples' order, may well couple them.
        rule = rule._replace(assumed=rule.assumed or (by_position is True and not rule.checked))
        self._inconclusive += rule.checked and not rule.settled
        accepted = rule.checked and self._inconclusive >= MAX_INCONCLUSIVE_TRIALS
        rule = rule._replace(
            settled=rule.settled or accepted,
            reads_activations=seen.reads_activations,
            by_position=known.by_position or by_position is not False,
        )
        replaces = not known.settled or (rule.checked and rule.settled and known.splits)
        return rule if replaces else known

    def _trials(
        self, known: Rule, seen: Observation, own: Trials | None, reruns: bool, gradients: bool
    ) -> Iterator[tuple[Trials, float, float]]:
        """Yield trials with their loss and gradient tolerances, the most conclusive first."""
        tolerance = TOLERANCE if self.device.type == "cpu" else TF32_TOLERANCE
        alone = [] if own is None else [(own, tolerance, 10 * tolerance)]
        # Without the model, an auxiliary loss or a stored activation would look like a constant.
        has_scalar = own is not None and any(t.numel() == 1 for t in leaves(seen.outputs[0]))
        model_first = has_scalar or seen.reads_activations
        if not model_first:
            yield from alone
        if reruns and seen.samples:
            if floating_type(self._model).itemsize < 4:
                tolerance = HALF_TOLERANCE
            elif known.checked:  # Over many checks, rounding will flip a ReLU or an MoE route.
                tolerance *= 10
            for function, values in zip(self._of_batch, (tolerance, HALF_TOLERANCE), strict=False):
                for trials in self._model_trials(function, seen.batch, seen.samples, gradients):
                    yield trials, values, min(100 * values, 0.5)
        if model_first:
            yield from alone

    def _loss_trials(self, seen: Observation) -> Trials | None:
        # Mixup's partners have the same targets, but only in the whole batch.
        prediction, target = detached(map_leaves(lambda mixed: mixed.own, seen.outputs, Mixed))
        with torch.inference_mode(False):
            tried = map_leaves(lambda t: differentiable(t.clone()), prediction), target
        # Outputs may have a row for each token or node.
        rows = {len(tensor) for tensor in leaves(tried) if tensor.ndim}
        count = rows.pop() if len(rows) == 1 else seen.samples
        undo = Undo(self._held, self.device)
        if not count or not undo.complete:
            return None
        most = max(2, count * TRIED_BYTES // max(size_in_bytes(tried), 1))
        inputs = [tensor for tensor in leaves(tried[0]) if tensor.requires_grad]
        return Trials(self._of_outputs, tried, count, most, undo, inputs)

    def _model_trials(
        self, function: Callable[[Any], Tensor], batch: Any, samples: int, gradients: bool
    ) -> Iterator[Trials]:
        weights, room = [], TRIED_BYTES if gradients and samples > 1 else 0
        for weight in sorted(self._model.parameters(), key=torch.numel):
            if weight.requires_grad and (room := room - size_in_bytes(weight)) >= 0:
                weights.append(weight)
        # With gradients if possible; else without activations, unless the model itself needs them.
        attempts = [(weights, False)] * bool(weights) + [([], True), ([], False)]
        # Not every kernel's dropout can be replayed for each sample, so eval mode comes second.
        for everything in (False, True) if self._model.training else (False,):
            for inputs, drop in attempts:
                with norm_layers_in_eval(self._model, everything):
                    undo = Undo([self._model, *self._held, batch], self.device)
                    if not undo.complete:
                        return
                    trials = Trials(function, batch, samples, samples, undo, inputs, drop)
                trials.pure = False  # Only a call of the loss alone can show that.
                yield trials
                if trials.calls:
                    break


@contextmanager
def norm_layers_in_eval(model: nn.Module, everything: bool = False) -> Iterator[None]:
    """Put normalization layers, or all layers, in eval mode without calling `train()`."""
    modules = [m for m in model.modules() if m.training and (everything or is_norm_layer(m))]
    for module in modules:
        module.training = False
    try:
        yield
    finally:
        for module in modules:
            module.training = True
