"""`SkipNonFinite`: skip updates whose loss or gradients are NaN or infinite."""

from typing import Any

from treadle.errors import NonFiniteError
from treadle.optim import checks
from treadle.protocols import Callback, TrainerView


class SkipNonFinite(Callback):
    """Skip an update that is NaN or infinite, instead of raising, and continue with the next batch.

    Weights, buffers and optimizer state stay as they were. The history's `skipped` column counts.

    Args:
        limit: How many consecutive updates may be skipped. One more raises `NonFiniteError`.

    `train_loss` is the mean of the other updates. Under accumulation, one bad batch drops its whole
    update.

    >>> import torch
    >>> import treadle as td
    >>> x = torch.tensor([[1.0], [torch.nan], [3.0]])
    >>> trainer = td.Trainer(torch.nn.Linear(1, 1), torch.nn.MSELoss(), callbacks=[SkipNonFinite()])
    >>> row = trainer.fit((x, torch.zeros(3)), batch_size=1, progress=False).rows[-1]
    >>> row["step"], row["skipped"]
    (2, 1)
    """

    def __init__(self, limit: int = 10) -> None:
        self.limit = checks.count("limit", limit, low=1)
        self._step = -1  # The step of the streak: a skipped update does not advance it.
        self._streak = 0

    def before_fit(self, trainer: TrainerView) -> None:
        self._step, self._streak = -1, 0

    def on_non_finite(self, trainer: TrainerView) -> None:
        step = trainer.state.step
        self._streak = self._streak + 1 if step == self._step else 1
        self._step = step
        if self._streak > self.limit:
            raise NonFiniteError(
                f"{self._streak} updates in a row were NaN or infinite after step {step}, and "
                f"{self!r} allows {self.limit}. None was applied. Lower the learning rate, set "
                "clip, look for such values in the data, or raise the limit."
            )
        trainer.skip_step()

    def state_dict(self) -> dict[str, Any]:
        return {"step": self._step, "streak": self._streak}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._step, self._streak = state["step"], state["streak"]

    def __repr__(self) -> str:
        return f"SkipNonFinite(limit={self.limit})"
