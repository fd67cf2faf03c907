"""What the loop asks of whatever saves and resumes it."""

from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    from treadle.engine.loop import Loop

Ending = Literal["finished", "left", "interrupted"]


class Keeper:
    """Saves a fit and resumes it. This one, for a trainer without a run, does neither.

    Attributes:
        every_step: Whether `visit` must follow each update, and not only ticks and rows.
        names: Those of the checkpoints that were asked for since the latest visit.
    """

    every_step = False

    def __init__(self) -> None:
        self.names: list[str] = []

    def attend(self, loop: "Loop") -> AbstractContextManager[None]:
        """Give the context of the whole fit. Entering it may move the plan's start, or refuse."""
        return nullcontext()

    def start(self, loop: "Loop") -> bool:
        """Load any state, now that all `before_fit` have run. Tells whether to train."""
        return True

    def visit(self) -> None:
        """The loop is at a point from which it can be entered again."""

    def end(self, loop: "Loop", ending: Ending) -> None:
        """The fit ends at such a point, and `after_fit` is next."""
