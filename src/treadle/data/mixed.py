"""The target of a batch whose inputs are blends of two samples."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor


class Mixed(NamedTuple):
    """Targets that cannot be blended themselves, so that their losses are.

    Attributes:
        own: The targets of the samples that make up most of each blend.
        other: The same targets in another order: those of the samples blended in.
        share: The part of each blend that is its own sample, from a half to 1.
    """

    own: Any
    other: Any
    share: Tensor

    def score(self, loss: Callable[[Any, Any], Any], prediction: Any) -> tuple[Tensor, Any, Any]:
        """Blend a `loss` that gives its value, its weight and the target as used."""
        # Both orders hold the same targets, so they have one weight, whatever each counts for.
        value, weight, target = loss(prediction, self.own)
        other_value = loss(prediction, self.other)[0]
        return self.share * value + (1 - self.share) * other_value, weight, target
