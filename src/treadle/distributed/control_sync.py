"""Keep the loops of many processes on one path, whichever of them is asked to leave it."""

import math
import os
import signal
import time
from typing import TYPE_CHECKING, Any, NamedTuple, cast

from treadle.compile.tiers import CompiledRunner
from treadle.distributed.gradient_sync import Exchange
from treadle.distributed.sharding import ShardedSource
from treadle.engine.signals import DEFAULTS, Signals
from treadle.engine.step import Step
from treadle.errors import NonFiniteError

if TYPE_CHECKING:
    from treadle.engine.loop import Loop


class Agreement:
    """The decisions of a loop that runs alone, where each wish is granted as it is made.

    Attributes:
        due: Whether the user's code may have run since the processes last agreed.
        left: Whether some process has left a `steps()` loop.
    """

    due = left = False

    def __init__(self, loop: "Loop") -> None:
        self._loop = loop
        self.signals = Signals(loop.parts.events)

    def tiers_for(self, step: Step) -> CompiledRunner:
        """Give what runs a step's updates."""
        return self._loop.parts.tiers_for(step)

    def explain(self) -> str:
        """Give a line, with its line break, on the processes; nothing for one alone."""
        return ""

    def stop(self, reason: str) -> None:
        """Ask for the fit to end."""
        self._loop.parts.status.stop_reason = reason

    def end_epoch(self) -> None:
        """Ask for the epoch to end."""
        self._loop.position.ending = True

    def settle(self, leaving: bool = False) -> None:
        """Grant in every process what any has asked for. All must be at the same point."""

    def goes_on(self) -> bool:
        """Settle if that is due, and tell whether all processes are still in the loop."""
        if self.due:
            self.settle()
        return not self.left

    def before_step(self) -> None:
        """Settle what `before_step` may have asked for."""

    def after_step(self, tick: bool) -> bool:
        """Note that an update was tried, and tell whether the clock has ticked."""
        return tick

    def now(self) -> float:
        """Give a time that is the same in every process."""
        return time.monotonic()

    def best_of(self, error: NonFiniteError) -> NonFiniteError:
        """Give the error of the process that found the fault."""
        return error


class Wishes(NamedTuple):
    """What one process asks for, and at which steps its callbacks could ask for more."""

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


class Consensus(Agreement):
    """The decisions of one of many loops. A wish waits until all of them have heard it.

    They confer wherever a callback has run in any of them. An update with no callback takes no
    exchange but that of the gradients, which carries word of a tick or of a waiting wish.
    """

    def __init__(self, loop: "Loop") -> None:
        self._loop, self._group = loop, loop.parts.layout.group
        self.signals: _HeldSignals = _HeldSignals(loop.parts.events)
        self.due, self._size = True, self._group.world_size
        self._stop: str | None = None
        self._end_epoch = self._tick = False
        self._before = self._after = 0
        self._now = self._group.broadcast(time.monotonic)

    def tiers_for(self, step: Step) -> CompiledRunner:
        loop = self._loop
        metrics = bool(loop.train_metrics)
        return Exchange(step, loop.parts, loop.source, metrics, self._flags, self._hear).tiers

    def explain(self) -> str:
        method = "FSDP" if self._loop.parts.layout.sharded else "DDP"
        return f"\n{self._size} processes ({method}): {cast(ShardedSource, self._loop.source).explain()}"

    def stop(self, reason: str) -> None:
        self._stop = reason

    def end_epoch(self) -> None:
        self._end_epoch = True

    def settle(self, leaving: bool = False) -> None:
        loop, listeners = self._loop, self._loop.parts.events.listeners
        after = [c.every for c in listeners["after_step"]]
        after += [c.log_every or 0 for c in listeners["on_log"]]
        stop, self._stop, end_epoch, self._end_epoch = self._stop, None, self._end_epoch, False
        own = Wishes(
            stop, end_epoch, loop.skipping, leaving, self.signals.pending, loop.checkpointer.names,
            self._flags()[0], time.monotonic(),
            math.gcd(*(c.every for c in listeners["before_step"])), math.gcd(*after),
        )  # fmt: skip
        every = dict(
            zip(Wishes._fields, zip(*self._group.all_gather(own), strict=True), strict=True)
        )
        status = loop.parts.status
        status.stop_reason = next((s for s in every["stop"] if s is not None), status.stop_reason)
        loop.position.ending |= any(every["end_epoch"])
        loop.skipping, self._tick = any(every["skip"]), any(every["tick"])
        self.left |= any(every["leave"])
        self.signals.received = next(filter(None, every["signal"]), None)
        loop.checkpointer.names[:] = dict.fromkeys(
            n for names in every["checkpoints"] for n in names
        )
        if loop.checkpointer.names:
            loop.request_visit()
        self._before, self._after = math.gcd(*every["before"]), math.gcd(*every["after"])
        self._now, self.due = every["now"][0], False

    def before_step(self) -> None:
        if self._before and (self._loop.parts.status.step + 1) % self._before == 0:
            self.settle()

    def after_step(self, tick: bool) -> bool:
        tick, self._tick = self._tick, False
        step = self._loop.parts.status.step
        self.due |= tick or bool(self._after and step % self._after == 0)
        return tick

    def now(self) -> float:
        return self._now

    def best_of(self, error: NonFiniteError) -> NonFiniteError:
        found = self._group.all_gather(error)
        return next((each for each in found if each.origin != "unknown"), found[0])

    def _flags(self) -> list[bool]:
        wishes = self._stop is not None or self._end_epoch or self.signals.pending is not None
        return [time.perf_counter() >= self._loop.next_tick, wishes]

    def _hear(self, flags: list[float]) -> None:
        self._tick = bool(flags[0])
        self.due |= bool(flags[1])


class _HeldSignals(Signals):
    """Keeps a signal back until all processes have heard of it, through a validation too."""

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
