"""The target of a MixUp or CutMix batch."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor


class Mixed(NamedTuple):
    """Two targets that cannot be interpolated, so their losses are interpolated instead.

    Attributes:
        own: The target of the dominant sample of each mix.
        other: A permutation of `own`: the targets of the samples mixed in.
        share: The mixing coefficient (lambda) of `own`, from 0.5 to 1.
    """

    own: Any
    other: Any
    share: Tensor

    def score(self, loss: Callable[[Any, Any], Any], prediction: Any) -> tuple[Tensor, Any, Any]:
        """Interpolate a `loss` that returns its value, its weight and the target it used."""
        # A permutation of the targets has the same total weight, even with class weights.
        value, weight, target = loss(prediction, self.own)
        other_value = loss(prediction, self.other)[0]
        return self.share * value + (1 - self.share) * other_value, weight, target
