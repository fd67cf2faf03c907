"""The Lookahead optimizer, as a transform that works with any optimizer."""

import torch
from torch import nn

from treadle.internals.tracing import is_tracing
from treadle.optim import checks
from treadle.protocols import TrainerView
from treadle.transforms.weight_tracker import WeightTracker


class Lookahead(WeightTracker):
    """Every `k` updates, move slow weights towards the model's, and continue training from them.

    The optimizer's state is left as it is (Zhang et al., 2019). Frozen parameters are not copied.

    Args:
        k: The number of updates between synchronisations.
        alpha: The fraction of the way that the slow weights move.

    The cycle carries over from one fit to the next, unless you replace the weights in between.

    >>> import treadle as td
    >>> model = nn.Linear(1, 1, bias=False)
    >>> _ = nn.init.zeros_(model.weight)
    >>> trainer = td.Trainer(model, nn.L1Loss(), optimizer="sgd", lr=1, callbacks=[Lookahead(3)])
    >>> data = torch.ones(2, 1), torch.full((2,), 9.0)
    >>> [model.weight.item() for _ in trainer.steps(data, steps=4, progress=False)]
    [1.0, 2.0, 1.5, 2.5]
    """

    order = 700  # Before the averages, which must see the weights that it leaves.

    def __init__(self, k: int = 5, alpha: float = 0.5) -> None:
        super().__init__()
        self.k = checks.count("k", k, low=1)
        self.alpha = checks.positive("alpha", alpha, high=1.0)

    def before_fit(self, trainer: TrainerView) -> None:
        if self._model is not None and self._model is not trainer.model:
            self.reset()
        super().before_fit(trainer)

    def after_update(self, model: nn.Module) -> None:
        due = self._count_update(model) % self.k == 0
        pairs = zip(self._shadows.values(), self._live, strict=True)
        if is_tracing():
            for slow, fast in pairs:
                if fast.requires_grad:
                    slow.copy_(torch.where(due, slow.lerp(fast.to(slow.dtype), self.alpha), slow))
                    fast.copy_(torch.where(due, slow, fast))
        elif due and self._live:
            self._lerp(self.alpha)
            for slow, fast in pairs:
                if fast.requires_grad:
                    fast.copy_(slow)

    def __repr__(self) -> str:
        return f"Lookahead(k={self.k}, alpha={self.alpha})"
