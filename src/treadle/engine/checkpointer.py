"""The interface behind which a fit is checkpointed and resumed."""

from contextlib import AbstractContextManager, nullcontext
from typing import Literal

from treadle.engine.fit import FitState

Ending = Literal["finished", "left", "interrupted"]


class Checkpointer:
    """Saves a fit and resumes it. This one does neither.

    Attributes:
        period: If saves go by steps, the number between two. `maybe_save` then follows every
            update, and not only ticks and validations.
    """

    period: int | None = None

    def open(self, fit: FitState) -> AbstractContextManager[None]:
        """Return the context of the whole fit. Entering it may move the plan's start, or refuse."""
        return nullcontext()

    def track(self, fit: FitState) -> AbstractContextManager[None]:
        """Return the context within which a change to an attribute makes it part of the state."""
        return nullcontext()

    def resume(self, fit: FitState) -> bool:
        """Load any state, now that all `before_fit` have run. Return whether to train."""
        return True

    def maybe_save(self) -> None:
        """Write a checkpoint if one is due. The loop is between two updates."""

    def finish(self, fit: FitState, ending: Ending) -> None:
        """Write the fit's last checkpoint, before `after_fit`."""
