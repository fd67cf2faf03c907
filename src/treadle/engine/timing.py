"""Measure how much time goes to data, steps, evaluation, callbacks and start-up."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal

from treadle.internals.tracing import around_compiles
from treadle.protocols import Stateful

Activity = Literal["data", "step", "evaluation", "callbacks", "startup"]
ACTIVITIES: tuple[Activity, ...] = ("data", "step", "evaluation", "callbacks", "startup")


class Timing(Stateful):
    """A clock that runs for one activity at a time, so that no second is counted twice.

    What happens once (imports, starting workers, compiling) would drown a short fit's steady
    costs, or pass for one. So it is `"startup"`: each compile, and all up to a fit's first update.
    """

    def __init__(self) -> None:
        self._seconds = dict.fromkeys(ACTIVITIES, 0.0)
        self.activity: Activity | None = None
        self._since = 0.0
        self._starting = False

    @contextmanager
    def of_fit(self) -> Iterator[None]:
        """Within the block, count compiles and the first update as start-up."""
        interrupted: list[Activity | None] = []

        def start(_: Any) -> None:
            interrupted.append(self.switch(self.activity and "startup"))

        def end(_: Any) -> None:
            self.switch(interrupted.pop() if interrupted else self.activity)

        self._starting = True
        with around_compiles(start, end):
            yield

    def switch(self, activity: Activity | None) -> Activity | None:
        """Charge the time from now on to `activity`, or to nothing. Returns the one before."""
        now, before = time.perf_counter(), self.activity
        if self._starting and before is not None:
            self._seconds["startup"] += now - self._since
            self._starting = before != "step" or activity in ("step", "callbacks", "startup")
        elif before is not None:
            self._seconds[before] += now - self._since
        self.activity, self._since = activity, now
        return before

    def state_dict(self) -> dict[str, Any]:
        self.switch(self.activity)
        return {name: self._seconds[name] for name in ACTIVITIES}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._seconds = {name: state[name] for name in ACTIVITIES}
