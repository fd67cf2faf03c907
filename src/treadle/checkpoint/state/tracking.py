"""What the loop asks of whatever saves and resumes it."""

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any, Literal

from treadle.checkpoint.state.attributes import Attributes

if TYPE_CHECKING:
    from treadle.engine.loop import Loop

Ending = Literal["finished", "left", "interrupted"]


class Checkpointer:
    """Saves a fit and resumes it. This one, for a trainer without a run, does neither.

    Attributes:
        every_step: Whether `visit` must follow each update, and not only ticks and rows.
        names: Those of the checkpoints that were asked for since the latest visit.
    """

    every_step = False

    def __init__(self) -> None:
        self.names: list[str] = []

    def attend(self, loop: "Loop") -> AbstractContextManager[None]:
        """Return the context of the whole fit. Entering it may move the plan's start, or refuse."""
        return nullcontext()

    def watch(self, loop: "Loop") -> AbstractContextManager[None]:
        """Return the context within which a change to an attribute makes it part of the state."""
        schedule = loop.settings.schedule
        scheduled = schedule if isinstance(schedule, Mapping) else ()
        return Attributes(loop.parts).watching(scheduled, _inputs(loop))

    def start(self, loop: "Loop") -> bool:
        """Load any state, now that all `before_fit` have run. Return whether to train."""
        Attributes(loop.parts).look(_inputs(loop))
        return True

    def visit(self) -> None:
        """The loop is at a point from which it can be entered again."""

    def end(self, loop: "Loop", ending: Ending) -> None:
        """The fit ends at such a point, and `after_fit` is next."""


def _inputs(loop: "Loop") -> dict[str, Any]:
    return {"model_kwargs": loop.settings.model_kwargs, "train": loop.settings.train}
