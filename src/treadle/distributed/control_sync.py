"""Synchronise control flow: a stop, skip, checkpoint or signal on one rank acts on all."""

import math
import os
import signal
import time
from typing import Any, NamedTuple

from treadle.engine.control import TICK_SECONDS, Control
from treadle.engine.events import Events
from treadle.engine.signals import DEFAULTS, Signals
from treadle.engine.status import Position, Status
from treadle.errors import NonFiniteError
from treadle.process_group import Group


class Requests(NamedTuple):
    """What one rank asks for, and at which steps its callbacks could ask for more."""

    stop: str | None
    end_epoch: bool
    skip: bool
    leave: bool
    signal: int | None
    checkpoints: list[str]
    tick: bool
    now: float
    before: int
    after: int


class SyncedControl(Control):
    """Control flow for one of many ranks. A request takes effect at the next `sync`.

    The ranks sync wherever a callback has run on any of them. An update with no callback needs no
    collective of its own: its all-reduce carries the `flags` for a tick and a pending request.
    """

    def __init__(self, status: Status, position: Position, events: Events, group: Group) -> None:
        super().__init__(status, position, events)
        self._events, self._group = events, group
        self.signals: _DeferredSignals = _DeferredSignals(events)
        self.sync_due = True
        self._stop: str | None = None
        self._end_epoch = self._tick = False
        self._before = self._after = 0
        self._now = group.broadcast(time.monotonic)

    def stop(self, reason: str) -> None:
        self._stop = reason

    def end_epoch(self) -> None:
        self._end_epoch = True

    def sync(self, leaving: bool = False) -> None:
        listeners, status = self._events.listeners, self._status
        after = [c.every for c in listeners["after_step"]]
        after += [c.log_every or 0 for c in listeners["on_log"]]
        stop, self._stop, end_epoch, self._end_epoch = self._stop, None, self._end_epoch, False
        own = Requests(
            stop, end_epoch, self.skipping, leaving, self.signals.pending, self.checkpoint_names,
            self.flags()[0], time.monotonic(),
            math.gcd(*(c.every for c in listeners["before_step"])), math.gcd(*after),
        )  # fmt: skip
        columns = zip(*self._group.all_gather(own), strict=True)
        every = dict(zip(Requests._fields, columns, strict=True))
        status.stop_reason = next((s for s in every["stop"] if s is not None), status.stop_reason)
        self._position.ending |= any(every["end_epoch"])
        self.skipping, self._tick = any(every["skip"]), any(every["tick"])
        self.left |= any(every["leave"])
        self.signals.received = next(filter(None, every["signal"]), None)
        self.checkpoint_names[:] = dict.fromkeys(n for names in every["checkpoints"] for n in names)
        self.checkpoint_due |= bool(self.checkpoint_names)
        self._before, self._after = math.gcd(*every["before"]), math.gcd(*every["after"])
        self._now, self.sync_due = every["now"][0], False

    def before_step(self) -> None:
        if self._before and (self._status.step + 1) % self._before == 0:
            self.sync()

    def tick(self) -> bool:
        tick, self._tick = self._tick, False
        self.sync_due |= tick or bool(self._after and self._status.step % self._after == 0)
        if tick:
            self.next_tick = time.perf_counter() + TICK_SECONDS
        return tick

    def now(self) -> float:
        return self._now

    def choose_error(self, error: NonFiniteError) -> NonFiniteError:
        found = self._group.all_gather(error)
        return next((each for each in found if each.origin != "unknown"), found[0])

    def flags(self) -> list[bool]:
        """Return whether this rank's clock has ticked, and whether it has a request."""
        waiting = self._stop is not None or self._end_epoch or self.signals.pending is not None
        return [time.perf_counter() >= self.next_tick, waiting]

    def receive(self, tick: bool, requests: bool) -> None:
        """Take in whether each of the `flags` was set on any rank."""
        self._tick = tick
        self.sync_due |= requests


class _DeferredSignals(Signals):
    """Defers a signal until all ranks know of it, even during a validation."""

    pending: int | None = None

    def __exit__(self, *error: Any) -> None:
        self.received = self.received or self.pending
        super().__exit__(*error)

    def _handle(self, number: int, frame: object) -> None:
        if os.getpid() != self._process or number not in DEFAULTS or self._over.is_set():
            super()._handle(number, frame)
        elif self.pending is None:
            self.pending = number
            self._spare_workers()
        elif number == signal.SIGINT:
            self.received, self.forced = number, True
            raise self.exit()
