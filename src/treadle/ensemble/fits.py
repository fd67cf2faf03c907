"""Run the members' fits: one after another, or interleaved with vectorized updates."""

import sys
from collections.abc import Callable, Generator, Sequence
from contextlib import ExitStack, closing, suppress
from functools import partial
from typing import Any

from treadle.engine.events import Events
from treadle.engine.signals import Signals
from treadle.ensemble.member import Member, MemberRunner
from treadle.ensemble.member_state import SharedState
from treadle.ensemble.vmap_updates import VmapUpdates
from treadle.errors import NonFiniteError


class _SignalRelay(Signals):
    """Passes signals on to all members, whose own loops then install no handlers."""

    def __init__(self, member: Member, runners: list[MemberRunner]) -> None:
        super().__init__(Events(member))
        self._runners = runners

    def _receive(self, number: int) -> None:
        super()._receive(number)
        for runner in self._runners:
            runner.loop.control.signals.received = number


class Fits:
    """One call of `Trainer.fit` for each member. A member that diverges ends only its own.

    Attributes:
        failures: The errors of those that diverged, by index.
        explanation: How the members are trained, and why.
    """

    def __init__(
        self, members: Sequence[Member], calls: list[dict[str, Any]], bar: bool, shared: SharedState
    ) -> None:
        self.failures: dict[int, NonFiniteError] = {}
        self.explanation = "no update has been made yet"
        self._members, self._calls, self._shared = members, calls, shared
        self._shows_bar = bar and sys.stdout is not None
        self._runners: list[MemberRunner] = []
        self._signals = _SignalRelay(members[0], self._runners)
        self._paused: dict[int, Generator[Any, None, None]] = {}

    def run_sequentially(self, reason: str) -> None:
        """Run each fit to its end, one after another."""
        self.explanation = f"member by member: {reason}"
        with self._bar(len(self._members), "member") as bar:
            for at, member in enumerate(self._members):
                self._attempt(at, partial(member.fit, **self._calls[at]))
                bar.update()

    def run_vectorized(self) -> None:
        """Run each fit up to its next pause, make the updates that they wait for, and so on."""
        runners = self._runners
        with self._signals, ExitStack() as exits:
            for at, member in enumerate(self._members):
                member.member_runners = runners
                exits.callback(setattr, member, "member_runners", None)
                exits.push(partial(self._close, at))
                self._calls[at]["reuse_features"] = False
                self._paused[at] = member.steps(**self._calls[at])
                self._resume(at)
            updates = VmapUpdates(runners)
            exits.callback(lambda: setattr(self, "explanation", updates.explain()))
            total = sum(runner.loop.plan.steps or 0 for runner in runners)
            bar = exits.enter_context(self._bar(total, "update"))
            while self._paused and self._signals.received is None:
                paused = {at: runners[at] for at in self._paused}
                if self._shared.changed:
                    going = updates.fall_back(paused, "the fit changes a closure or a global")
                else:
                    going = updates.advance(paused)
                for at in going:
                    self._resume(at)
                done = sum(each.parts.status.step - each.loop.plan.first_step for each in runners)
                bar.update(done - bar.n)

    def _resume(self, at: int) -> None:
        fit = self._paused.pop(at)
        while self._attempt(at, partial(next, fit, None)) is not None:
            if self._runners[at].paused:
                self._paused[at] = fit
                return

    def _close(self, at: int, kind: object, error: BaseException | None, _: object) -> None:
        """End a paused fit: with a checkpoint after a signal, or else with the others' error."""
        if (fit := self._paused.pop(at, None)) is None:
            return
        runner, signals = self._runners[at], self._signals
        obeyed = error is None or isinstance(error, SystemExit | KeyboardInterrupt)
        with closing(fit), suppress(SystemExit, KeyboardInterrupt, type(error or SystemExit())):
            if signals.received is not None and obeyed and not signals.forced:
                runner.loop.control.signals.received = signals.received
                with self._shared.values_of(at):
                    next(fit, None)
            elif error is not None:  # It may have come in mid-update, so nothing is saved.
                fit.throw(error)

    def _attempt(self, at: int, work: Callable[[], Any]) -> Any:
        try:
            with self._shared.values_of(at):
                return work()
        except NonFiniteError as error:
            self.failures[at] = error.with_traceback(None)
            return None

    def _bar(self, total: int, unit: str) -> Any:
        from tqdm.auto import tqdm

        disable = None if self._shows_bar else True  # None: unless it is a terminal or notebook.
        return tqdm(total=total or None, unit=unit, file=sys.stdout, disable=disable)
