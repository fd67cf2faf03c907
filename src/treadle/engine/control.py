"""Requests to stop, skip or checkpoint, and the clock that paces periodic work."""

import time

from treadle.engine.events import Events
from treadle.engine.signals import Signals
from treadle.engine.status import Position, Status
from treadle.errors import NonFiniteError

TICK_SECONDS = 0.1


class Control:
    """Control flow for a single process: requests take effect at once.

    On many ranks a request waits for the next `sync`, so that all ranks take the same branch.

    Attributes:
        skipping: Whether the present update is to be skipped.
        checkpoint_due: Whether the checkpointer is to be asked before the next update.
        checkpoint_names: The named checkpoints that have been requested since it last was.
        sync_due: Whether the user's code may have run since the last `sync`.
        left: Whether some rank has left a `steps()` loop.
    """

    def __init__(self, status: Status, position: Position, events: Events) -> None:
        self._status, self._position = status, position
        self.signals = Signals(events)
        self.skipping = self.checkpoint_due = self.sync_due = self.left = False
        self.checkpoint_names: list[str] = []
        self.next_tick = 0.0

    def stop(self, reason: str) -> None:
        """Request the end of the fit."""
        self._status.stop_reason = reason

    def end_epoch(self) -> None:
        """Request the end of the epoch."""
        self._position.ending = True

    def sync(self, leaving: bool = False) -> None:
        """Apply every rank's requests on all ranks. All must call it at the same point."""

    def should_continue(self) -> bool:
        """Return whether all ranks are still in the loop."""
        if self.sync_due:
            self.sync()
        return not self.left

    def before_step(self) -> None:
        """Sync whatever a `before_step` callback has requested."""

    def tick(self) -> bool:
        """After an update, return whether `on_tick` is due."""
        if (now := time.perf_counter()) < self.next_tick:
            return False
        self.next_tick = now + TICK_SECONDS
        return True

    def now(self) -> float:
        """Return a time that is the same on all ranks."""
        return time.monotonic()

    def choose_error(self, error: NonFiniteError) -> NonFiniteError:
        """Return the error of the rank that found the origin of a non-finite value."""
        return error
