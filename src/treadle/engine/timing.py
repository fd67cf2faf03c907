"""Where the time of all fits so far has gone."""

from time import perf_counter
from typing import Any, Literal

from treadle.protocols import Stateful

Activity = Literal["data", "step", "evaluation", "callbacks"]
ACTIVITIES: tuple[Activity, ...] = ("data", "step", "evaluation", "callbacks")


class Timing(Stateful):
    """A clock that runs for one activity at a time, so that no second is counted twice."""

    def __init__(self) -> None:
        self._seconds = dict.fromkeys(ACTIVITIES, 0.0)
        self.activity: Activity | None = None
        self._since = 0.0

    def switch(self, activity: Activity | None) -> Activity | None:
        """Charge the time from now on to `activity`, or to nothing. Gives the one before."""
        now, before = perf_counter(), self.activity
        if before is not None:
            self._seconds[before] += now - self._since
        self.activity, self._since = activity, now
        return before

    def state_dict(self) -> dict[str, Any]:
        self.switch(self.activity)
        return {name: self._seconds[name] for name in ACTIVITIES}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._seconds = {name: state[name] for name in ACTIVITIES}
