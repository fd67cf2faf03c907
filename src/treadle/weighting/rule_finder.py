"""Choose the trials that can show how a task's batches add up, and draw its rule from them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from treadle.data.mixed import Mixed
from treadle.data.rows import detached, differentiable, size_in_bytes
from treadle.internals import is_norm_layer
from treadle.model.weights import floating_type
from treadle.nested import leaves, map_leaves
from treadle.undo import Undo
from treadle.weighting import rules
from treadle.weighting.rules import Rule
from treadle.weighting.trials import Trials

# A relative difference that is more than rounding, or an epsilon in a divisor, would explain.
TOLERANCE, TF32_TOLERANCE, HALF_TOLERANCE = 1e-4, 2e-3, 3e-2
# Only so many bytes of outputs are tried, and of weights have their gradients compared.
TRIED_BYTES = 2**26
# After so many batches in which just one part had anything to score, a rule that fits is taken.
MOST_VAGUE_TRIALS = 8


class Observation(NamedTuple):
    """One real call.

    Attributes:
        rule: What that call shows by itself.
        outputs: What the loss took, if it can be called by itself.
        reads_activations: Whether the model's forward pass left something that the loss holds.
    """

    rule: Rule
    batch: Any
    samples: int | None
    outputs: Any
    reads_activations: bool


class RuleFinder:
    """Finds one task's rule.

    Args:
        held: The task, and whatever else it is called with.
        of_outputs: Returns the loss of `(prediction, target)`.
        of_batch: These return the loss of a batch: without autocast, then with it if it is on.
    """

    def __init__(
        self, model: nn.Module, held: list[Any], of_outputs: Callable[[Any], Tensor],
        of_batch: list[Callable[[Any], Tensor]],
    ) -> None:  # fmt: skip
        self._model, self._held = model, held
        self._of_outputs, self._of_batch = of_outputs, of_batch
        self._vague = 0

    @property
    def device(self) -> torch.device:
        """Where the model is."""
        return next(self._model.parameters(), torch.empty(0)).device

    def learn(self, known: Rule, observation: Observation, reruns: bool, gradients: bool) -> Rule:
        """Return the rule that holds after this call.

        Args:
            reruns: Whether the model may be called again.
            gradients: Whether there is room to compare its gradients too.
        """
        if not observation.rule.settled:
            return known if known.settled else observation.rule
        own = None if observation.outputs is None else self._loss_trials(observation)
        rule, draws = None, False
        for trials, *tolerances in self._trials(known, observation, own, reruns, gradients):
            draws |= trials.drew_apart
            if (rule := rules.by_arithmetic(trials, known, *tolerances)) is not None:
                break
        # With other draws in each call, the large batch is no one number either.
        rule = rule or (observation.rule._replace(assumed=False) if draws else observation.rule)
        by_position = own is not None and own.by_position()
        # What cannot be cut because it pairs samples by their places may well couple them.
        rule = rule._replace(assumed=rule.assumed or (by_position is True and not rule.checked))
        self._vague += rule.checked and not rule.settled
        rule = rule._replace(
            settled=rule.settled or (rule.checked and self._vague >= MOST_VAGUE_TRIALS),
            reads_activations=observation.reads_activations,
            by_position=known.by_position or by_position is not False,
        )
        replaces = not known.settled or (rule.checked and rule.settled and known.splits)
        return rule if replaces else known

    def _trials(
        self,
        known: Rule,
        observation: Observation,
        own: Trials | None,
        reruns: bool,
        gradients: bool,
    ) -> Iterator[tuple[Trials, float, float]]:
        """Yield trials with their tolerances for losses and gradients, the most telling first."""
        tolerance = TOLERANCE if self.device.type == "cpu" else TF32_TOLERANCE
        alone = [] if own is None else [(own, tolerance, 10 * tolerance)]
        # An auxiliary loss or an activation would pass for a constant among the outputs' parts.
        summary = own is not None and any(t.numel() == 1 for t in leaves(observation.outputs[0]))
        if not (summary or observation.reads_activations):
            yield from alone
        if reruns and observation.samples:
            if floating_type(self._model).itemsize < 4:
                tolerance = HALF_TOLERANCE
            elif known.checked:  # Among many checks, rounding will flip a ReLU or a route.
                tolerance *= 10
            for function, values in zip(self._of_batch, (tolerance, HALF_TOLERANCE), strict=False):
                for trials in self._model_trials(
                    function, observation.batch, observation.samples, gradients
                ):
                    yield trials, values, min(100 * values, 0.5)
        if summary or observation.reads_activations:
            yield from alone

    def _loss_trials(self, observation: Observation) -> Trials | None:
        # Mixup's partners have the same targets, but only in the whole batch.
        prediction, target = detached(
            map_leaves(lambda mixed: mixed.own, observation.outputs, Mixed)
        )
        with torch.inference_mode(False):
            tried = map_leaves(lambda t: differentiable(t.clone()), prediction), target
        # Outputs may have a row for each token or node.
        rows = {len(tensor) for tensor in leaves(tried) if tensor.ndim}
        count, undo = (
            rows.pop() if len(rows) == 1 else observation.samples,
            Undo(self._held, self.device),
        )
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
        # Not every kernel's dropout can be repeated sample by sample, so eval mode comes second.
        for everything in (False, True) if self._model.training else (False,):
            for inputs, forgets in [(weights, False)] * bool(weights) + [([], True), ([], False)]:
                with norm_layers_in_eval(self._model, everything):
                    undo = Undo([self._model, *self._held, batch], self.device)
                    if not undo.complete:
                        return
                    trials = Trials(function, batch, samples, samples, undo, inputs, forgets)
                trials.pure = False  # Only a call of the loss by itself can show that.
                yield trials
                if trials.made:
                    break


@contextmanager
def norm_layers_in_eval(model: nn.Module, everything: bool = False) -> Iterator[None]:
    """Keep normalisation layers, or all, from acting as in training. No `train` method runs."""
    modules = [m for m in model.modules() if m.training and (everything or is_norm_layer(m))]
    for module in modules:
        module.training = False
    try:
        yield
    finally:
        for module in modules:
            module.training = True
