"""Go on past updates that are not finite."""

from typing import Any

from treadle.errors import NonFiniteError
from treadle.optim import checks
from treadle.protocols import Callback, TrainerView


class SkipNonFinite(Callback):
    """Drop an update that is NaN or infinite, and go on to the next batch.

    A dropped update leaves no trace but in the history's `skipped` column.

    Args:
        limit: How many may be dropped in a row. One more raises `NonFiniteError`.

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
        self._step = -1  # Where the streak is. Skips do not count as steps, so it stays there.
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
                f"{self!r} allows {self.limit}. None was applied. Lower the rate, set clip, look "
                "for such values in the data, or raise the limit."
            )
        trainer.skip_step()

    def state_dict(self) -> dict[str, Any]:
        return {"step": self._step, "streak": self._streak}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._step, self._streak = state["step"], state["streak"]

    def __repr__(self) -> str:
        return f"SkipNonFinite(limit={self.limit})"
